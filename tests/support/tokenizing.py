"""What the tests of `mdata tokenize` share. They work in a scratch folder."""

import json
import random
import subprocess
import sys
from pathlib import Path

from support.product import BIN, run

WORDS = ["the", "river", "runs", "to", "sea", "Grüße", "世界", "🌍", "1234", "and\nthen"]

# A child's peak starts from its parent's, so a small process starts the one that is measured.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def some_texts(count, seed=0):
    draw = random.Random(seed)
    return [f"{number} " + " ".join(draw.choices(WORDS, k=draw.randint(1, 80))) for number in range(count)]


def write_jsonl(path, texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def dataset(prefix):
    return [Path(f"{prefix}.{ending}").read_bytes() for ending in ("bin", "idx", "mdata")]


def refusal(*arguments, **options):
    """The message of mdata, given that it left no file behind."""
    before = sorted(Path().rglob("*"))
    result = run("mdata", *arguments, status=1, **options)
    assert sorted(Path().rglob("*")) == before
    return result.stderr


def peak_mib(program, *arguments):
    command = [sys.executable, "-S", "-c", MEASURE, BIN / program, *map(str, arguments)]
    return float(subprocess.check_output(command, text=True).split()[-1])
