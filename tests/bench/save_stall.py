#!/usr/bin/env python3
"""Compares the time that a save costs a run on a GPU with copying as many bytes to the host."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from programs import BIN, WARM_UP_STEPS, WORKLOADS, Record, output_of, read_metrics

SAVED_STEP = 8
STEPS = 15


def train(workload: str, folder: str) -> list[Record]:
    plan, metrics = Path(folder, "plan.pb"), Path(folder, "metrics.jsonl")
    settings = [f"train.steps={STEPS}", f"checkpoint.interval={SAVED_STEP}", f"checkpoint.dir={folder}/saves"]
    config = WORKLOADS[workload]
    output_of(BIN / "mplan", "compile", config, *(f"--set={setting}" for setting in settings), "-o", plan)
    output_of(BIN / "mrun", plan, "--device", "cuda", "--metrics", metrics)
    return read_metrics(metrics)


def copy_seconds(size: int) -> float:
    """The best of three single copies to pinned memory."""
    on_gpu = torch.zeros(size, dtype=torch.uint8, device="cuda")
    on_host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        on_host.copy_(on_gpu)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama-1b")
    parser.add_argument("--folder", help="where to save; the default is the temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        records = train(args.workload, folder)
    save = next(record for record in records if "checkpoint" in record)
    steps = [record["step_seconds"] for record in records if "loss" in record]
    copy = copy_seconds(save["bytes"])
    result = {
        "workload": args.workload,
        "bytes": save["bytes"],
        "stall_seconds": round(save["stall_seconds"], 4),
        "copy_seconds": round(copy, 4),
        "ratio": round(save["stall_seconds"] / copy, 3),
        "write_seconds": round(save["write_seconds"], 1),
        "step_seconds_before": round(statistics.mean(steps[WARM_UP_STEPS:SAVED_STEP]), 4),
        "step_seconds_while_writing": round(statistics.mean(steps[SAVED_STEP:]), 4),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
