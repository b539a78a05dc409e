#!/usr/bin/env python3
"""Times a workload's step on a GPU with each kind of capture, against a plan that has no taps."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from programs import BIN, FROZEN_ROUTER, WARM_UP_STEPS, WORKLOADS, output_of, read_metrics

# More than a batch of rows. The runs without taps are as long, so that they warm the card as much.
SUMMARY_STEPS = 30
# By name: the plan's hooks, where their rows go, and the steps. A step's hidden states are 1.5 GiB.
CASES = {
    "router-summary": ("router-summary", "files", SUMMARY_STEPS),
    "hidden-states, not stored": ("hidden-states", "nowhere", 10),
    "hidden-states": ("hidden-states", "files", 4),
}
MOST_PERCENT = {"router-summary": 1.0}
# So little that the queues cannot hide the disk.
HOST_GIB = 0.5


def step_seconds(workload: str, steps: int, parent: str | None, hooks: str, sink: str | None) -> float:
    """The mean, since a step that waits for the disk counts too."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        plan, metrics = Path(folder, "plan.pb"), Path(folder, "metrics.jsonl")
        settings = [f"--set=train.steps={WARM_UP_STEPS + steps}", f"--set=capture.hooks={hooks}"]
        settings.append(f"--set={FROZEN_ROUTER}")
        if sink == "files":
            settings.append(f"--set=capture.host_gib={HOST_GIB}")
        output_of(BIN / "mplan", "compile", WORKLOADS[workload], *settings, "-o", plan)
        flags = ["--dmi-enable" if sink else "--dmi-enable=false", "--dmi-hook-selection", hooks]
        flags += ["--dmi-db-host", "", "--capture-dir", f"{folder}/rows" if sink == "files" else ""]
        output_of(BIN / "mrun", plan, "--device", "cuda", "--metrics", metrics, *flags)
        records = read_metrics(metrics)
    return statistics.fmean(record["step_seconds"] for record in records[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="moe-16e")
    parser.add_argument("--folder", help="where the rows go for a while; the default is the temporary folder")
    args = parser.parse_args()

    def measure(hooks: str, sink: str | None, steps: int = SUMMARY_STEPS) -> float:
        return step_seconds(args.workload, steps, args.folder, hooks, sink)

    # A card slows as it warms, so each case is compared with the runs on both sides of it.
    before = measure("none", None)
    too_slow = []
    for name, case in CASES.items():
        seconds = measure(*case)
        after = measure("none", None)
        percent = 100 * (seconds / statistics.fmean((before, after)) - 1)
        result = {
            "workload": args.workload,
            "capture": name,
            "step_seconds": round(seconds, 5),
            "step_seconds_without": [round(before, 5), round(after, 5)],
            "cost_percent": round(percent, 2),
        }
        print(json.dumps(result), flush=True)
        if percent >= MOST_PERCENT.get(name, float("inf")):
            too_slow.append(f"{name} costs {percent:.2f}%, and should stay under {MOST_PERCENT[name]:g}%")
        before = after
    if too_slow:
        sys.exit("\n".join(too_slow))


if __name__ == "__main__":
    main()
