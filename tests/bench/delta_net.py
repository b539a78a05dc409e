#!/usr/bin/env python3
"""Times both passes of Gated DeltaNet against fla-core's, in turn on one GPU, and prints one JSON line.

Ours include the convolution and the gates. fla-core's leave both out, and count only its kernels' time on the
GPU, without the gaps that its host leaves between them.
"""

import json
import re
from collections.abc import Callable

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from programs import BUILD, output_of
from torch.profiler import ProfilerActivity, profile

# As kernel_bench has.
TOKENS, KEY_HEADS, VALUE_HEADS, SIZE = 8192, 16, 32, 128
RUNS = 20


def gpu_microseconds(work: Callable[[], object]) -> float:
    for _ in range(3):
        work()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(RUNS):
            work()
        torch.cuda.synchronize()
    return round(sum(event.self_device_time_total for event in trace.key_averages()) / RUNS, 1)


def time_theirs() -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        q, k, v, d_out = (
            torch.randn(1, TOKENS, heads, SIZE).bfloat16()
            for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS, VALUE_HEADS)
        )
        log_decay, beta = (
            -0.1 * torch.rand(1, TOKENS, VALUE_HEADS),
            torch.rand(1, TOKENS, VALUE_HEADS).bfloat16(),
        )
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, log_decay, beta)]

    def forward() -> torch.Tensor:
        return chunk_gated_delta_rule(q, k, v, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True)[0]

    out = forward()
    return {
        "forward": gpu_microseconds(forward),
        "backward": gpu_microseconds(lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True)),
    }


def time_ours() -> dict[str, float]:
    lines = output_of(BUILD / "tests/bin/kernel_bench", "delta")
    return {name: float(time) for name, time in re.findall(r"DeltaNet (\w+) ([\d.]+) us", lines)}


def main() -> None:
    theirs, ours = time_theirs(), time_ours()
    ratio = round(sum(theirs.values()) / sum(ours.values()), 3)
    print(
        json.dumps({"gpu": torch.cuda.get_device_name(), "mrun_us": ours, "fla_us": theirs, "ratio": ratio})
    )


if __name__ == "__main__":
    main()
