#!/usr/bin/env python3
"""Trains each workload with mrun and with its peers, in turn on one GPU and at the same precision.

It prints a JSON line for each, and then a table. The status is 1 if a run failed.
"""

import argparse
import json
import math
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
    packed_settings,
    read_metrics,
)

GIB = 2**30
# With smaller micro-batches, Megatron waits for the host.
MICRO_BATCHES = {"qwen3-30b-4l": 16, "moe-16e": 32, "deepseek-v3-2l": 4, "gpt-oss-20b-2l": 8}
# PyTorch is fastest on these with CUDA graphs, and on the others without.
GRAPHED = ("llama-1b", "moe-16e")
WITHOUT_PEERS = ("qwen3.5-35b-4l",)
# The whole 7B needs an H200.
USUAL = [workload for workload in WORKLOADS if workload != "llama2-7b"]
WITH_EXPERTS = (*MICRO_BATCHES, *WITHOUT_PEERS)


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
            settings += [f"--set={setting}" for setting in packed_settings(Path(folder))]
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


def run_peer(workload: str, peer: str, precision: str, steps: int, micro_batch: int | None) -> Record:
    options = [f"--steps={steps}", *["--fp8"] * (precision == "fp8")]
    if micro_batch:
        options.append(f"--micro-batch={micro_batch}")
    if peer == "torch":
        options.append(f"--mode={'graph' if workload in GRAPHED else 'compile'}")
    command = [sys.executable, str(HERE / f"{peer}_baseline.py"), workload, *options]
    record: Record = json.loads(output_of(*command).splitlines()[-1])
    # A GPU is faster on NaNs.
    if not math.isfinite(record["loss"]):
        raise subprocess.CalledProcessError(1, command)
    return record


def attempt(run: Callable[..., Record], *arguments: object) -> list[Record]:
    """Nothing if it fails, which must not cost the other runs their figures."""
    try:
        return [run(*arguments)]
    except subprocess.CalledProcessError as error:
        print(error, file=sys.stderr)
        return []


def compare(workload: str, precision: str, args: argparse.Namespace) -> Record:
    # torchao leaves the experts in bf16.
    lacks = {"torch"} if precision == "fp8" and workload in WITH_EXPERTS else set()
    peers = [peer for peer in args.peers if peer not in lacks and workload not in WITHOUT_PEERS]
    size = (args.steps, args.micro_batch or MICRO_BATCHES.get(workload))
    settings = [f"train.precision={precision}", *args.set]
    # Before and after the peers, since a card slows as it warms. The slower run counts.
    ours = attempt(run_ours, workload, *size, settings)
    theirs = {
        peer: record for peer in peers for record in attempt(run_peer, workload, peer, precision, *size)
    }
    if ours and theirs:
        ours += attempt(run_ours, workload, *size, settings)
    is_whole = len(theirs) == len(peers) and len(ours) == (2 if peers else 1)
    result = {"workload": workload, "precision": precision, "mrun": ours, "peers": theirs, "whole": is_whole}
    print(json.dumps(result), flush=True)
    return result


def print_table(results: list[Record]) -> None:
    print(f"\n{'':<30}{'tokens/s':>10}{'GiB':>7}   over each peer, and its GiB")
    for result in results:
        print(f"{result['workload']:<25}{result['precision']:<5}", end="")
        if result["mrun"]:
            ours = min(result["mrun"], key=lambda record: int(record["tokens_per_s"]))
            print(f"{ours['tokens_per_s']:>10,}{ours['in_use_gib']:>7.1f}", end="")
            for peer, theirs in result["peers"].items():
                ratio = ours["tokens_per_s"] / theirs["tokens_per_s"]
                print(f"   {peer} {ratio:.3f}x {theirs['in_use_gib']:.1f}", end="")
        print("" if result["whole"] else "   a run failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(USUAL)}")
    peers, precisions = ["megatron", "torch"], ["bf16", "fp8"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="with none, mrun runs alone")
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--micro-batch", type=int, help="cut the same global batch differently, on all sides")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change mrun's config"
    )
    args = parser.parse_args()
    for workload in set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload `{workload}`")
    mib = output_of("nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    args.set.insert(0, f"cluster.gpu_memory_gib={int(mib) / 1024:.1f}")
    results = [
        compare(workload, precision, args)
        for workload in args.workloads or USUAL
        for precision in args.precisions
    ]
    print_table(results)
    sys.exit(0 if all(result["whole"] for result in results) else 1)


if __name__ == "__main__":
    main()
