"""What each pass does to a one-layer model.

Each file in expected/ opens with the pass, the keys that it sets on tiny.toml, and a pattern for the
lines to keep. After a change that was meant, regenerate the rest and review the diff:

    MPLAN_UPDATE_EXPECTED=1 pytest tests/compiler/passes
"""

import os
import re
from pathlib import Path

import pytest

from support.product import run

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", sorted(path.stem for path in HERE.glob("expected/*.txt")))
def test_printed_ir(name):
    path = HERE / "expected" / f"{name}.txt"
    head, expected = path.read_text().split("\n\n", 1)
    header = dict(line.removeprefix("# ").split(": ", 1) for line in head.splitlines())
    overrides = [f"--set={setting}" for setting in header["set"].split()]
    printed = run("mplan", "dump", HERE.parent / "tiny.toml", "--after", header["after"], *overrides).stdout
    kept = "".join(line for line in printed.splitlines(keepends=True) if re.search(header["keep"], line))
    assert kept
    if os.environ.get("MPLAN_UPDATE_EXPECTED"):
        path.write_text(f"{head}\n\n{kept}")
    else:
        assert kept == expected
