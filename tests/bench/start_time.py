"""What it costs to start on a blend of 200 datasets, at two sizes and scaled up to 15T tokens.

The model is tiny, so that the data is all that counts. Each start of mrun trains one step.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from programs import BIN, DOCUMENT_TOKENS, output_of, write_sparse_dataset

DATASETS = 200
FULL_TOKENS = 15e12
CONFIG = """
model = {{layers = 1, hidden = 8, heads = 1, ffn_hidden = 8, vocab = 8, seq_length = 8192}}
train = {{tokens = {tokens}, global_batch = 1, eval_steps = 1, eval_interval = 1e9}}
data = {{paths = {paths}, weights = {weights}}}
checkpoint.dir = "{folder}/run"
"""


def evict(folder: Path) -> None:
    """So that a start reads from the disk, as on a fresh node."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(plan: Path, step: int) -> tuple[float, float]:
    """The seconds until mrun names its data, which is then open, and its most private MiB by then."""
    evict(plan.parent)
    log = plan.with_suffix(".log")
    began, peak = time.perf_counter(), 0
    command = [str(BIN / "mrun"), str(plan), "--device", "cpu", "--stop-after", str(step)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None and "train data: " not in log.read_text():
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.005)
        seconds = time.perf_counter() - began
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, peak / 1024


def measure(tokens: float, runs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [str(folder / f"data{place}") for place in range(DATASETS)]
        for place, path in enumerate(paths):
            # Sizes differ, since datasets that are the same would share their tables.
            write_sparse_dataset(Path(path), int(1.05 * tokens / DATASETS / DOCUMENT_TOKENS) + place)
        weights = [1 + place / 10_000 for place in range(DATASETS)]
        (folder / "run.toml").write_text(
            CONFIG.format(tokens=tokens, paths=paths, weights=weights, folder=folder)
        )
        output_of(BIN / "mplan", "compile", folder / "run.toml", "-o", folder / "plan.pb")
        first = start(folder / "plan.pb", 1)
        second = min(start(folder / "plan.pb", 2 + run) for run in range(runs))
        disk = sum(path.stat().st_size for path in (folder / "run/sample-order").iterdir())
        return [*first, *second, disk / 2**30]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=float, nargs=2, default=[1e11, 1e12], help="the two sizes")
    parser.add_argument("--runs", type=int, default=3, help="the least of so many second starts counts")
    options = parser.parse_args()
    small, large = (measure(tokens, options.runs) for tokens in options.tokens)
    factor = (FULL_TOKENS - options.tokens[0]) / (options.tokens[1] - options.tokens[0])
    # A slope below zero is noise.
    full = [max(low + (high - low) * factor, high) for low, high in zip(small, large, strict=True)]
    titles = ["tokens", "first s", "private MiB", "second s", "private MiB", "tables GiB"]
    print("".join(f"{title:>13}" for title in titles))
    for tokens, row in zip([*options.tokens, FULL_TOKENS], [small, large, full], strict=True):
        print(f"{tokens:>13.2g}" + "".join(f"{value:>13.2f}" for value in row))


if __name__ == "__main__":
    main()
