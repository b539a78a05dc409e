#!/usr/bin/env python3
"""Calibrates a device, then compares the predicted step of runs and rehearsals with the measured one.

No run has the layers of a probe. The folder gets the profile, every step's time and each op's, so that
--replay can try a changed cost model without the device. The status is 1 if the errors miss the targets.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from programs import BIN, FROZEN_ROUTER, WORKLOADS, Record, output_of, packed_settings, read_metrics

MEAN_TARGET = 0.03
WORST_TARGET = 0.08
# Of each run. Its first half warms the card up, and the median of the second counts.
RUN_SECONDS = {"cuda": 3.0, "cpu": 1.0}
LEAST_STEPS = 6


@dataclass
class Run:
    name: str
    config: str
    settings: str = ""
    stage: int | None = None  # The pipeline rank to rehearse.


def workload(name: str) -> str:
    return str(WORKLOADS[name])


LLAMA_8L, LLAMA_1B, MOE = map(workload, ("llama2-7b-8l", "llama-1b", "moe-16e"))
FP8 = " train.precision=fp8"
FULL = " train.recompute=full"
SELECTIVE = " train.recompute=selective"
SMALL_MEMORY = (
    " optimizer.state_precision=bf16 optimizer.gradient_precision=bf16 optimizer.master_weights=false"
)
# The prediction assumes even loads.
BALANCED = f" model.moe.balance_loss=0.01 {FROZEN_ROUTER}"
NODES = "cluster.gpus_per_node=8 train.global_batch="
SMALL = "model.layers=3 model.hidden=96 model.heads=4 model.kv_heads=4 model.ffn_hidden=224 model.vocab=400"
SMALL += " model.seq_length=80 train.micro_batch=1 train.global_batch=4"
TINY = SMALL + " model.hidden=64 model.ffn_hidden=160 model.seq_length=48 train.global_batch=12"
EXPERTS = " model.moe.experts=4 model.ffn_hidden=128" + BALANCED


def shaped(**model: int) -> str:
    return "".join(f" model.{key}={value}" for key, value in model.items())


QWEN2_MEDIUM = shaped(layers=28, hidden=1536, heads=12, kv_heads=2, ffn_hidden=8960, vocab=151936)
OLMOE = shaped(layers=4, hidden=2048, heads=16, ffn_hidden=1024, vocab=50304)
OLMOE += " model.moe.experts=64 model.moe.top_k=8"

RUNS = {
    "cuda": [
        Run("llama2-7b-8l", LLAMA_8L),
        Run("llama2-7b-8l, fp8, full", LLAMA_8L, "train.global_batch=4" + FP8 + FULL),
        Run("llama3-8b-8l, fp8", workload("llama3-8b-8l"), FP8),
        Run("llama3-8b-8l-packed", workload("llama3-8b-8l-packed")),
        Run("qwen3-30b-4l", workload("qwen3-30b-4l")),
        Run("qwen3-30b-4l, fp8", workload("qwen3-30b-4l"), FP8),
        Run("deepseek-v3-2l", workload("deepseek-v3-2l"), "train.global_batch=8"),
        Run("deepseek-v3-2l, fp8", workload("deepseek-v3-2l"), "train.global_batch=8" + FP8),
        Run("gpt-oss-20b-2l", workload("gpt-oss-20b-2l")),
        Run("qwen3.5-35b-4l", workload("qwen3.5-35b-4l"), "train.global_batch=8"),
        Run("llama-1b", LLAMA_1B),
        Run(
            "llama-1b, 8, selective, small",
            LLAMA_1B,
            "train.micro_batch=8" + SELECTIVE + SMALL_MEMORY,
        ),
        Run("gpt2-124m", "gpt2-124m", "train.global_batch=128"),
        Run("moe-16e", MOE, BALANCED),
        Run("moe-16e, 8, fp8, full", MOE, "train.micro_batch=8" + BALANCED + FP8 + FULL),
        Run("llama2-70b, rehearsed", "llama2-70b", NODES + "16", stage=0),
        Run("llama2-70b, fp8, rehearsed", "llama2-70b", NODES + "16" + FP8 + SELECTIVE, stage=3),
        Run("mixtral-8x7b, rehearsed", "mixtral-8x7b", NODES + "32 optimizer.min_lr=0" + BALANCED, stage=0),
        Run("Qwen2 1.5B's shape, fp8", LLAMA_8L, "train.global_batch=4" + QWEN2_MEDIUM + FP8),
        Run("OLMoE's shape, 4 layers", LLAMA_8L, "train.micro_batch=2" + OLMOE + BALANCED),
    ],
    "cpu": [
        Run("small", LLAMA_8L, SMALL),
        Run("small, full", LLAMA_8L, SMALL + FULL),
        Run("small, fp8", LLAMA_8L, SMALL + FP8),
        Run("tiny", LLAMA_8L, TINY),
        Run("tiny, selective", LLAMA_8L, TINY + SELECTIVE),
        Run("small GPT", "gpt2-124m", SMALL),
        Run("experts", LLAMA_8L, SMALL + EXPERTS),
        Run(
            "small, rehearsed",
            LLAMA_8L,
            SMALL + " cluster.gpus_per_node=2 parallel.tensor=2",
            stage=0,
        ),
    ],
}


def config_of(run: Run, profile: Path, *more: str) -> list[str]:
    settings = [f"cluster.profile={json.dumps(str(profile))}", *run.settings.split(), *more]
    return [run.config, *(f"--set={setting}" for setting in settings)]


def explain(run: Run, profile: Path, *more: str) -> Record:
    report: Record = json.loads(
        output_of(BIN / "mplan", "explain", "--json", *config_of(run, profile, *more))
    )
    return report


def predicted_seconds(run: Run, report: Record) -> float:
    return float(
        report["step_seconds"] if run.stage is None else report["stages"][run.stage]["rehearsal_seconds"]
    )


def start(run: Run, profile: Path, device: str, steps: int, *options: object) -> None:
    rehearsal = (
        [] if run.stage is None else ["--rehearse", explain(run, profile)["groups"]["pp"][0][run.stage]]
    )
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.pb")
        data = (
            packed_settings(Path(folder)) if run.config.endswith("-packed.toml") else ["data.synthetic=true"]
        )
        output_of(BIN / "mplan", "compile", *config_of(run, profile, "train.steps=1000", *data), "-o", plan)
        output_of(BIN / "mrun", plan, "--device", device, "--stop-after", steps, *rehearsal, *options)


def time_steps(run: Run, profile: Path, device: str) -> Record:
    expected = predicted_seconds(run, explain(run, profile))
    steps = max(LEAST_STEPS, math.ceil(RUN_SECONDS[device] / expected))
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        start(run, profile, device, steps, "--metrics", metrics)
        records = read_metrics(metrics)
    return {
        "step_seconds": [record["step_seconds"] for record in records if "loss" in record],
        "expert_load_max": [record["expert_load_max"] for record in records if "expert_load_max" in record],
    }


def time_ops(run: Run, profile: Path, device: str) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        start(run, profile, device, 2, "--profile", "--trace", trace)
        spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    alike: dict[tuple[str, str, float, float], list[float]] = defaultdict(list)
    for span in spans:
        name = re.sub(r"\d+", "*", span["name"])
        alike[span["cat"], name, span["args"]["flops"], span["args"]["bytes"]].append(span["dur"])
    fields = ("kind", "name", "flops", "bytes", "calls", "microseconds")
    return [
        dict(zip(fields, (*op, len(each), statistics.mean(each)), strict=True)) for op, each in alike.items()
    ]


def measure(folder: Path, device: str, budget: float) -> None:
    """A run that fails does not cost the others their turn."""
    began = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    profile = folder / "profile.toml"
    subprocess.run([BIN / "mrun", "--device", device, "--calibrate", profile], check=True)
    print(f"calibration took {time.monotonic() - began:.0f} s", flush=True)
    results: Record = {"device": device, "runs": {}}
    for field, take in (("steps", time_steps), ("ops", time_ops)):
        for run in RUNS[device]:
            if field == "ops" and (run.name not in results["runs"] or time.monotonic() - began > budget):
                continue
            try:
                taken = take(run, profile, device)
                results["runs"].setdefault(run.name, {})[field] = taken
            except subprocess.CalledProcessError as error:
                print(f"{run.name}: {Path(error.cmd[0]).name} failed", flush=True)
            (folder / "measured.json").write_text(json.dumps(results))
    print(f"all of it took {time.monotonic() - began:.0f} s")


def compare(folder: Path) -> bool:
    results = json.loads((folder / "measured.json").read_text())
    runs = RUNS[results["device"]]
    errors: list[float] = []
    print(f"\n{'':<32}{'measured ms':>12}{'predicted':>11}{'error':>8}{'uncalibrated':>14}  busiest expert")
    for run in runs:
        steps = results["runs"].get(run.name, {}).get("steps")
        if steps is None:
            print(f"{run.name:<32}{'failed':>12}")
            continue
        measured = statistics.median(steps["step_seconds"][len(steps["step_seconds"]) // 2 :])
        predicted = predicted_seconds(run, explain(run, folder / "profile.toml"))
        plain = predicted_seconds(run, explain(run, folder / "profile.toml", "cluster.measured.kernels=[]"))
        errors.append(abs(predicted / measured - 1))
        load = f"{steps['expert_load_max'][-1]:>15.2f}x" if steps["expert_load_max"] else ""
        print(f"{run.name:<32}{1e3 * measured:>12.1f}{1e3 * predicted:>11.1f}", end="")
        print(f"{predicted / measured - 1:>+8.1%}{plain / measured - 1:>+14.1%}{load}")
    if not errors:
        return False
    mean, worst, wanted = statistics.mean(errors), max(errors), len(runs)
    print(f"{len(errors)} of {wanted} runs: mean error {mean:.1%} (target {MEAN_TARGET:.0%}), ", end="")
    print(f"worst {worst:.1%} (target {WORST_TARGET:.0%})")
    return len(errors) == wanted and mean < MEAN_TARGET and worst < WORST_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the measurements")
    parser.add_argument("--device", choices=RUNS, default="cuda")
    parser.add_argument("--replay", action="store_true", help="only compare, with what the folder holds")
    parser.add_argument(
        "--budget",
        type=float,
        default=270,
        metavar="SECONDS",
        help="the ops are timed last, for the runs that begin within this (default: %(default)s)",
    )
    args = parser.parse_args()
    if not args.replay:
        measure(args.folder.resolve(), args.device, args.budget)
    sys.exit(0 if compare(args.folder.resolve()) else 1)


if __name__ == "__main__":
    main()
