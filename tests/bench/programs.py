"""How the benchmarks find, start and measure the programs."""

import json
import os
import random
import struct
import subprocess
import sys
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("MPLAN_BUILD_DIR", HERE.parents[1] / "build"))
BIN = BUILD / "bin"
WORKLOADS = {path.stem: path for path in sorted(HERE.glob("workloads/*.toml"))}
WARM_UP_STEPS = 2
# On synthetic tokens, a router that learns soon leaves experts idle, which changes the time of a step.
FROZEN_ROUTER = "optimizer.lr=1e-8"
DOCUMENT_TOKENS = 1000
# The lengths of packed documents, repeated to fill a sequence.
DOCUMENTS = (500, 1540, 250, 3080, 770, 130, 1922)

# A child's peak memory starts from its parent's, so a small process starts the one that is measured.
MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""

Record = dict[str, Any]


@dataclass
class Cost:
    wall_seconds: float
    processor_seconds: float
    peak_mib: float


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def cost_of(*command: object) -> Cost:
    return Cost(*map(float, output_of(sys.executable, "-S", "-c", MEASURE, *command).split()[-3:]))


def read_metrics(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_index(prefix: Path, sequences: int, tokens: int) -> None:
    """For 16-bit tokens, in sequences of one length."""
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, sequences, sequences + 1))
        (array("i", [tokens]) * sequences).tofile(index)
        array("q", range(0, 2 * tokens * sequences, 2 * tokens)).tofile(index)
        # Nothing reads the documents' bounds.
        index.truncate(index.tell() + 8 * (sequences + 1))


def write_sparse_dataset(prefix: Path, documents: int) -> None:
    """The tokens are a hole in their file."""
    write_index(prefix, documents, DOCUMENT_TOKENS)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * DOCUMENT_TOKENS * documents)


def write_packed_dataset(prefix: Path) -> None:
    """Random tokens in rounds of DOCUMENTS, each ended by the token 0. A sample holds whole rounds."""
    rounds, vocab, draw = 256, 16000, random.Random(0)
    write_index(prefix, rounds, sum(DOCUMENTS))
    with prefix.with_suffix(".bin").open("wb") as tokens:
        for length in DOCUMENTS * rounds:
            array("H", [*draw.choices(range(1, vocab), k=length - 1), 0]).tofile(tokens)


def packed_settings(folder: Path) -> list[str]:
    """Writes that dataset to the folder, and returns the settings that train on it."""
    write_packed_dataset(folder / "packed")
    return [f'data.paths=["{folder}/packed"]', f"data.cache_dir={folder}", "train.eval_steps=0"]
