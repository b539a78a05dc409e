"""The workloads as both peers build them, and what those report. workloads/ has the same ones for mrun."""

import argparse
import json
import statistics
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention."""

    query_rank: int
    kv_rank: int
    rope_size: int
    value_size: int


@dataclass(frozen=True)
class Workload:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq: int
    micro_batch: int
    micro_batches: int
    experts: int = 0
    top_k: int = 2
    gpt: bool = False  # LayerNorm, GELU and learned positions, in place of Llama's block.
    head_size: int = 0  # 0: hidden / heads.
    qk_norm: bool = False
    packed: bool = False  # Attention stays within DOCUMENTS.
    latent: Latent | None = None
    first_ffn: int = 0  # The first layer is dense, and this wide.
    shared_ffn: int = 0
    groups: int = 0  # DeepSeek-V3's router: sigmoid scores, a bias, and half of these groups for a token.
    window: int = 0  # gpt-oss's block: this window in every other layer, sinks, biases and a clamped SwiGLU.
    fp8_recipe: str = "delayed"

    @property
    def head(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def tokens(self) -> int:
        return self.seq * self.micro_batch * self.micro_batches

    @property
    def lr(self) -> float:
        """On random tokens, a router that learns soon leaves experts idle, as no real run does."""
        return 1e-8 if self.experts else 1e-4


ROUTE_SCALE = 2.5
SWIGLU_LIMIT = 7.0

WORKLOADS = {
    "llama2-7b-8l": Workload(8, 4096, 32, 32, 11008, 32000, 4096, 1, 8),
    "llama-1b": Workload(22, 2048, 32, 4, 5632, 32000, 2048, 2, 8),
    "moe-16e": Workload(24, 1024, 16, 16, 2048, 50304, 1024, 2, 16, experts=16, gpt=True),
    "llama2-7b": Workload(32, 4096, 32, 32, 11008, 32000, 4096, 1, 8),
    # Slices of larger models, with the vocabulary cut in proportion.
    "llama3-8b-8l": Workload(8, 4096, 32, 8, 14336, 32000, 8192, 1, 4),
    "llama3-8b-8l-packed": Workload(8, 4096, 32, 8, 14336, 32000, 8192, 1, 4, packed=True),
    "llama3-8b-4l-32k-packed": Workload(4, 4096, 32, 8, 14336, 16000, 32768, 1, 2, packed=True),
    "qwen3-30b-4l": Workload(
        4, 2048, 32, 4, 768, 12800, 4096, 4, 8, experts=128, top_k=8, head_size=128, qk_norm=True
    ),
    "deepseek-v3-2l": replace(
        Workload(2, 7168, 128, 128, 2048, 16160, 4096, 2, 8, experts=32, top_k=8, head_size=192),
        latent=Latent(query_rank=1536, kv_rank=512, rope_size=64, value_size=128),
        first_ffn=18432,
        shared_ffn=2048,
        groups=8,
        fp8_recipe="blockwise",
    ),
    "gpt-oss-20b-2l": Workload(
        2, 2880, 64, 8, 2880, 16768, 4096, 4, 8, experts=32, top_k=4, head_size=64, window=128
    ),
}


def parse(parser: argparse.ArgumentParser) -> tuple[Workload, argparse.Namespace]:
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--micro-batch", type=int, help="cut the same global batch differently")
    args = parser.parse_args()
    w = WORKLOADS[args.workload]
    cut = args.micro_batch or w.micro_batch
    micro_batches, rest = divmod(w.micro_batch * w.micro_batches, cut)
    if rest:
        parser.error("--micro-batch must divide the global batch")
    return replace(w, micro_batch=cut, micro_batches=micro_batches), args


def report(w: Workload, step_seconds: list[float], loss: float) -> None:
    """The memory is all that the card has in use, as mrun counts it. The allocator frees nothing."""
    free, total = torch.cuda.mem_get_info()
    record = {
        "tokens_per_s": round(w.tokens / statistics.median(step_seconds)),
        "step_ms": [round(1e3 * f(step_seconds), 1) for f in (min, statistics.median, max)],
        "in_use_gib": round((total - free) / 2**30, 2),
        "loss": round(loss, 3),
    }
    print(json.dumps(record), flush=True)
