#!/usr/bin/env python3
"""Trains each workload with mrun and with its peers, in turn on one GPU, and prints the ratios."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from programs import (
    BIN,
    HERE,
    WARM_UP_STEPS,
    WORKLOADS,
    Record,
    output_of,
    read_metrics,
    write_packed_dataset,
)

GIB = 2**30


def train(plan: Path, metrics: Path) -> float:
    """Returns the seconds from the launch to the first step's line."""
    start = time.perf_counter()
    command = [str(BIN / "mrun"), str(plan), "--device", "cuda", "--metrics", str(metrics)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(line, time.perf_counter() - start) for line in process.stdout or ()]
    print("".join(line for line, _ in lines), file=sys.stderr)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return next(seconds for line, seconds in lines if line.startswith("step 1/"))


def run_ours(workload: str, steps: int, micro_batch: int | None, overrides: list[str]) -> Record:
    settings = [f"--set={setting}" for setting in (f"train.steps={WARM_UP_STEPS + steps}", *overrides)]
    if micro_batch:
        settings += ["--set", f"train.micro_batch={micro_batch}"]
    with tempfile.TemporaryDirectory() as folder:
        plan, metrics = Path(folder, "plan.pb"), Path(folder, "metrics.jsonl")
        if workload.endswith("-packed"):
            write_packed_dataset(Path(folder, "packed"))
            settings += [
                f'--set=data.paths=["{folder}/packed"]',
                f"--set=data.cache_dir={folder}",
                "--set=train.eval_steps=0",
            ]
        output_of(BIN / "mplan", "compile", WORKLOADS[workload], *settings, "-o", plan)
        explained = json.loads(output_of(BIN / "mplan", "explain", plan, "--json"))
        first_step_seconds = train(plan, metrics)
        records = read_metrics(metrics)
    memory = explained["memory"]
    in_use = [record["device_bytes"] for record in records]
    return {
        "tokens_per_s": round(
            statistics.median(record["tokens_per_s"] for record in records[WARM_UP_STEPS:])
        ),
        "mfu": round(statistics.median(record.get("mfu", 0) for record in records[WARM_UP_STEPS:]), 3),
        "predicted_tokens_per_s": round(explained["tokens_per_s"]),
        "fallbacks": explained["fallbacks"],
        "losses": [round(records[at]["loss"], 3) for at in (0, -1)],
        "first_step_seconds": round(first_step_seconds, 1),
        "arena_gib": round(memory["arena_bytes"] / GIB, 2),
        "reserve_gib": round(memory["reserve_bytes"] / GIB, 2),
        "in_use_gib": round(max(in_use) / GIB, 2),
        "bytes_allocated_after_step_1": max(in_use) - in_use[0],
    }


def run_baseline(workload: str, mode: str, steps: int, micro_batch: int | None) -> Record:
    cut = ["--micro-batch", micro_batch] if micro_batch else []
    script = ["torch_baseline.py", "--mode", mode, "--steps", str(steps)]
    if mode == "megatron":
        script = ["megatron_baseline.py"]
    output = output_of(sys.executable, HERE / script[0], workload, *script[1:], *cut)
    return {**json.loads(output.splitlines()[-1]), "mode": mode}


def attempt(run: Callable[..., Record], *arguments: object) -> list[Record]:
    """Nothing if it fails, which must not cost the other runs their figures."""
    try:
        return [run(*arguments)]
    except subprocess.CalledProcessError as error:
        print(error, file=sys.stderr)
        return []


def compare(workload: str, args: argparse.Namespace) -> bool:
    """Prints a line for each variant, and returns whether every run succeeded."""
    variants = [args.set, *(args.set + variant.split() for variant in args.variant)]
    size = (args.steps, args.micro_batch)
    # Before and after the baseline, since a card slows as it warms. The slower run counts.
    runs = [attempt(run_ours, workload, *size, variant) for variant in variants]
    theirs = [record for mode in args.modes for record in attempt(run_baseline, workload, mode, *size)]
    for variant, ours in zip(variants, runs, strict=True):
        result: Record = {"workload": workload, "set": variant, "mrun": ours, "baseline": theirs}
        if ours and theirs:
            ours.extend(attempt(run_ours, workload, *size, variant))
        if len(ours) == 2 and len(theirs) == len(args.modes):
            slowest = min(record["tokens_per_s"] for record in ours)
            result["ratios"] = {
                record["mode"]: round(slowest / record["tokens_per_s"], 3) for record in theirs
            }
        print(json.dumps(result), flush=True)
    return len(theirs) == len(args.modes) and all(len(ours) == (2 if theirs else 1) for ours in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument(
        "--modes",
        nargs="*",
        choices=["eager", "compile", "graph", "megatron"],
        default=["compile", "graph"],
        help="the peers: PyTorch in one of its modes, or Megatron; with none, mrun runs alone",
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--micro-batch", type=int, help="cut the same global batch differently, on both sides"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change our side's config"
    )
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help="also run our side with these changes, against the same run of the baseline",
    )
    args = parser.parse_args()
    succeeded = [compare(workload, args) for workload in args.workloads]
    sys.exit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()
