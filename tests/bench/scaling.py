"""How time and memory grow at ten times the layers, the micro-batches and the dataset."""

import argparse
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from programs import BIN, DOCUMENT_TOKENS, cost_of, write_sparse_dataset

Command = list[str | Path]


def plan(command: str, key: str, usual: int, folder: Path, factor: int) -> Command:
    output: Command = ["-o", folder / "plan.pb"] if command == "compile" else []
    settings = [
        f"--set={key}={usual * factor}",
        "--set=cluster.gpu_memory_gib=4000",
        "--set=data.synthetic=true",
    ]
    return [BIN / "mplan", command, "llama2-70b", *settings, *output]


def open_dataset(folder: Path, factor: int) -> Command:
    """One epoch of a million documents times the factor. The tokens are a hole in their file."""
    count = 1_000_000 * factor
    write_sparse_dataset(folder / "data", count)
    settings = [f"data.paths={folder}/data", f"train.tokens={0.9 * DOCUMENT_TOKENS * count}"]
    settings.append(f"checkpoint.dir={folder}/run")
    command: Command = [BIN / "mplan", "compile", "gpt2-124m", "-o", folder / "plan.pb"]
    subprocess.run(command + [f"--set={each}" for each in settings], check=True, stdout=subprocess.DEVNULL)
    return [BIN / "mdata", "samples", folder / "plan.pb"]


CASES: dict[str, Callable[[Path, int], Command]] = {
    "compile, 80 layers": partial(plan, "compile", "model.layers", 80),
    "compile, 512 micro-batches": partial(plan, "compile", "train.global_batch", 2048),
    "explain, 80 layers": partial(plan, "explain", "model.layers", 80),
    "explain, 512 micro-batches": partial(plan, "explain", "train.global_batch", 2048),
    "order 10^6 documents": open_dataset,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=5, help="the least of so many counts (default: %(default)s)"
    )
    runs = parser.parse_args().runs
    print(f"{'case':<28}{'s':>7}{'at 10x':>8}{'ratio':>7}{'MiB':>8}{'at 10x':>8}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        for name, prepare in CASES.items():
            costs = []
            for factor in (1, 10):
                command = prepare(Path(folder), factor)
                samples = []
                for _ in range(runs):
                    shutil.rmtree(Path(folder, "run"), ignore_errors=True)
                    samples.append(cost_of(*command))
                costs.append(min((cost.processor_seconds, cost.peak_mib) for cost in samples))
            (seconds, size), (more_seconds, larger) = costs
            print(
                f"{name:<28}{seconds:>7.3f}{more_seconds:>8.3f}{more_seconds / seconds:>7.1f}"
                f"{size:>8.0f}{larger:>8.0f}{larger / size:>7.1f}"
            )


if __name__ == "__main__":
    main()
