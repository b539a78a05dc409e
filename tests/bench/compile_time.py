"""The wall time of `mplan compile`, which includes the proof, and the size of the plan."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from programs import BIN

# Each of the preset's 4 replicas has 512 samples, and so has each of these 1,024.
LARGE = ["cluster.nodes=2048", "train.global_batch=524288"]
INTERLEAVED = ["parallel.virtual_stages=5"]
RAMP_UP = [
    "train.steps=10000",
    "train.ramp_up.start=64",
    "train.ramp_up.increment=64",
    "train.ramp_up.samples=2000000",
]
CASES = {
    "llama2-70b": [],
    "16,384 GPUs": LARGE,
    "interleaved": INTERLEAVED,
    "zero-bubble, auto recomputation": [
        "parallel.schedule=zero-bubble",
        "train.recompute=auto",
        "train.micro_batch=2",
    ],
    "ramp-up of 32 sizes": RAMP_UP,
    "interleaved ramp-up": INTERLEAVED + RAMP_UP,
    "interleaved, 16,384 GPUs": INTERLEAVED + LARGE,
}


def compile_seconds(overrides: list[str], plan: Path) -> float:
    command = [str(BIN / "mplan"), "compile", "llama2-70b", "-o", str(plan)]
    start = time.perf_counter()
    subprocess.run(command + [f"--set={override}" for override in overrides], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9, help="of each case (default: %(default)s)")
    runs = parser.parse_args().runs
    print(f"{'case':<34}{'median s':>10}{'fastest s':>11}{'plan MB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan.pb"
        for name, overrides in CASES.items():
            seconds = [compile_seconds(overrides, plan) for _ in range(runs)]
            megabytes = plan.stat().st_size / 1e6
            print(f"{name:<34}{statistics.median(seconds):>10.3f}{min(seconds):>11.3f}{megabytes:>9.2f}")


if __name__ == "__main__":
    main()
