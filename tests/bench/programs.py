"""How the benchmarks find, start and measure the programs."""

import json
import os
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
# As torch_baseline.py has.
WARM_UP_STEPS = 2
# On synthetic tokens, a router that learns soon leaves experts idle, which changes the time of a step.
FROZEN_ROUTER = "optimizer.lr=1e-8"
DOCUMENT_TOKENS = 1000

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


def write_sparse_dataset(prefix: Path, documents: int) -> None:
    """The tokens are a hole in their file."""
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        (array("i", [DOCUMENT_TOKENS]) * documents).tofile(index)
        array("q", range(0, 2 * DOCUMENT_TOKENS * documents, 2 * DOCUMENT_TOKENS)).tofile(index)
        # Nothing reads the documents' bounds.
        index.truncate(index.tell() + 8 * (documents + 1))
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * DOCUMENT_TOKENS * documents)
