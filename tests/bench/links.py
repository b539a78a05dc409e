#!/usr/bin/env python3
"""Rehearses the first and the last rank of large runs with --links, and compares each with its prediction.

It calibrates the GPU first. The folder gets the profile and the times, so that --replay can try a changed
cost model without the GPU. The status is 1 if an error with links misses the target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from calibration import Run, explain, start
from programs import BIN, read_metrics

TARGET = 0.04
STEPS = 3


def shortened(config: str, settings: str, profile: Path, micro_batches: int) -> Run:
    """A calibration on one GPU knows nothing of the nodes."""
    report = json.loads(subprocess.check_output([BIN / "mplan", "explain", "--json", config]))
    run = Run(config, config, f"cluster.gpus_per_node={report['config']['cluster']['gpus_per_node']}")
    run.settings += f" cluster.gpu_memory_gib={report['config']['cluster']['gpu_memory_gib']} {settings}"
    report = explain(run, profile)
    batch = micro_batches * report["data_parallel"] * report["config"]["train"]["micro_batch"]
    return replace(run, settings=f"{run.settings} train.global_batch={batch}")


def rehearse(run: Run, profile: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        start(run, profile, "cuda", STEPS, "--metrics", metrics, *options)
        return float([record["step_seconds"] for record in read_metrics(metrics) if "loss" in record][-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the measurements; a profile in it is used again")
    parser.add_argument("runs", nargs="+", metavar="'CONFIG [KEY=VALUE]...'")
    parser.add_argument("--micro-batches", type=int, default=16, help="in a step (default: %(default)s)")
    parser.add_argument("--first-only", action="store_true", help="leave the last rank out")
    parser.add_argument("--without-links", action="store_true", help="also rehearse without them")
    parser.add_argument("--replay", action="store_true", help="only compare, with what the folder holds")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    profile, store = args.folder.resolve() / "profile.toml", args.folder / "links.json"
    if not profile.exists():
        subprocess.run([BIN / "mrun", "--device", "cuda", "--calibrate", profile], check=True)
    measured: dict[str, float] = json.loads(store.read_text()) if store.exists() else {}

    passes = True
    for text in args.runs:
        config, _, settings = text.partition(" ")
        run = shortened(config, settings, profile, args.micro_batches)
        stages = explain(run, profile)["stages"]
        for stage in sorted({0} if args.first_only else {0, len(stages) - 1}):
            for links in (False, True) if args.without_links else (True,):
                name = f"{Path(config).stem} {settings}, stage {stage}, {'with' if links else 'no'} links"
                try:
                    if not args.replay:
                        measured[name] = rehearse(replace(run, stage=stage), profile, *["--links"] * links)
                        store.write_text(json.dumps(measured))
                    predicted = stages[stage][
                        "rehearsal_with_links_seconds" if links else "rehearsal_seconds"
                    ]
                    error = predicted / measured[name] - 1
                except (subprocess.CalledProcessError, KeyError):
                    print(f"{name}: failed", flush=True)
                    passes = False
                    continue
                print(
                    f"{name}: {measured[name]:.3f} s, predicted {predicted:.3f} s ({error:+.1%})", flush=True
                )
                passes &= abs(error) < TARGET or not links
    sys.exit(0 if passes else 1)


if __name__ == "__main__":
    main()
