"""The fuzzers' targets, without libFuzzer."""

import pytest
from fuzz.seeds import SEEDS, write_seeds

from support.product import BIN, ROOT, run


def replay(name, *paths):
    return run(BIN.parent / f"tests/bin/replay_{name}", *paths).stdout


def test_each_target_has_seeds():
    assert {path.stem for path in (ROOT / "tests/fuzz/targets").iterdir()} == SEEDS.keys()


@pytest.mark.parametrize("name", SEEDS)
def test_the_seeds_are_accepted(name, tmp_path):
    """From refused seeds, a fuzzer would see only the first check."""
    paths = write_seeds(name, tmp_path)
    assert replay(name, *paths).splitlines() == [f"{path}: accepted" for path in paths]
