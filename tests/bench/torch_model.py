"""The models of torch_baseline.py."""

from typing import Any

import torch
import torch.nn.functional as F
from peers import ROUTE_SCALE, SWIGLU_LIMIT, Latent, Workload
from programs import DOCUMENTS
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention


def norm(w: Workload) -> nn.Module:
    return nn.LayerNorm(w.hidden) if w.gpt else nn.RMSNorm(w.hidden, eps=1e-5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), dim=-1).to(x.dtype)


def activate(w: Workload, wide: Tensor) -> Tensor:
    if w.gpt:
        return F.gelu(wide, approximate="tanh")
    gate, value = wide.chunk(2, dim=-1)
    if not w.window:
        return F.silu(gate) * value
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(1.702 * gate) * (value.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


class Dense(nn.Module):
    def __init__(self, w: Workload, width: int) -> None:
        super().__init__()
        self.w = w
        self.up = nn.Linear(w.hidden, 2 * width, bias=False)
        self.down = nn.Linear(width, w.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(activate(self.w, self.up(x)))


class Experts(nn.Module):
    """Dropless routing, with weights that are normalised over the chosen experts."""

    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.w = w
        wide = w.ffn * (1 if w.gpt else 2)
        self.router = nn.Linear(w.hidden, w.experts, bias=bool(w.window))
        self.up = nn.Parameter(torch.randn(w.experts, w.hidden, wide) * 0.02)
        self.down = nn.Parameter(torch.randn(w.experts, w.ffn, w.hidden) * 0.02)
        self.up_bias = nn.Parameter(torch.zeros(w.experts, wide)) if w.window else None
        self.down_bias = nn.Parameter(torch.zeros(w.experts, w.hidden)) if w.window else None
        self.shared = Dense(w, w.shared_ffn) if w.shared_ffn else None
        self.balancing_bias = torch.zeros(w.experts)

    def choose(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        w, logits = self.w, self.router(flat).float()
        if not w.groups:
            scores, chosen = logits.topk(w.top_k, dim=-1)
            return scores.softmax(-1), chosen
        scores = logits.sigmoid()
        grouped = (scores.detach() + self.balancing_bias).unflatten(-1, (w.groups, -1))
        worth = grouped.topk(2, dim=-1).values.sum(-1)
        is_out = worth < worth.topk(w.groups // 2, dim=-1).values[:, -1:]
        chosen = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1).topk(w.top_k, dim=-1).indices
        weights = scores.gather(-1, chosen)
        return ROUTE_SCALE * weights / weights.sum(-1, keepdim=True), chosen

    def forward(self, x: Tensor) -> Tensor:
        flat, k = x.flatten(0, 1), self.w.top_k
        weights, chosen = self.choose(flat)
        by_expert, order = chosen.flatten().sort()
        experts = torch.arange(self.w.experts, device=x.device, dtype=by_expert.dtype)
        ends = torch.searchsorted(by_expert, experts, right=True).int()

        def multiply(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
            product = torch._grouped_mm(rows, matrices, ends)
            return product if bias is None else product + BiasOfRows.apply(bias, by_expert, experts)

        hidden = activate(self.w, multiply(Spread.apply(flat, order, k), self.up, self.up_bias))
        out = Unsort.apply(multiply(hidden, self.down, self.down_bias), order).unflatten(0, (-1, k))
        out = (out * weights[..., None]).sum(1).to(x.dtype).view_as(x)
        return out if self.shared is None else out + self.shared(x)


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


# These gradients are gathers or GEMMs. Autograd's own would be slower scatters, with atomic additions.
class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.k = k
        return x[order // k]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[inverse(ctx.saved_tensors[0])].unflatten(0, (-1, ctx.k)).sum(1), None, None


class Unsort(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return y[inverse(order)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[ctx.saved_tensors[0]], None


class BiasOfRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, by_expert: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(by_expert, experts)
        return bias[by_expert]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        by_expert, experts = ctx.saved_tensors
        return (experts[:, None] == by_expert).to(grad.dtype) @ grad, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask | None, sinks: Tensor | None = None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    grouped = k.shape[1] < q.shape[1]
    if sinks is not None:
        mixed, more = flex_attention(
            q, k, v, block_mask=mask, enable_gqa=grouped, return_aux=AuxRequest(lse=True)
        )
        mixed = (mixed * torch.sigmoid(more.lse - sinks[:, None])[..., None]).to(q.dtype)
    elif mask is not None:
        mixed = flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    else:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.w = w
        self.q_norm, self.k_norm = (nn.RMSNorm(w.head, 1e-5) if w.qk_norm else nn.Identity() for _ in "qk")
        self.qkv = nn.Linear(w.hidden, (w.heads + 2 * w.kv_heads) * w.head, bias=bool(w.window))
        self.out = nn.Linear(w.heads * w.head, w.hidden, bias=bool(w.window))
        self.sinks = nn.Parameter(torch.zeros(w.heads)) if w.window else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: BlockMask | None) -> Tensor:
        w = self.w
        q, k, v = self.qkv(x).unflatten(-1, (-1, w.head)).split((w.heads, w.kv_heads, w.kv_heads), dim=2)
        if not w.gpt:
            q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return self.out(attend(q, k, v, mask, self.sinks))


class LatentAttention(nn.Module):
    def __init__(self, w: Workload, latent: Latent) -> None:
        super().__init__()
        self.heads, self.plain_size = w.heads, w.head - latent.rope_size
        self.widths = (latent.query_rank, latent.kv_rank, latent.rope_size)
        self.down = nn.Linear(w.hidden, sum(self.widths), bias=False)
        self.q_norm, self.kv_norm = nn.RMSNorm(latent.query_rank, 1e-6), nn.RMSNorm(latent.kv_rank, 1e-6)
        self.q_up = nn.Linear(latent.query_rank, w.heads * w.head, bias=False)
        self.kv_up = nn.Linear(latent.kv_rank, w.heads * (self.plain_size + latent.value_size), bias=False)
        self.out = nn.Linear(w.heads * latent.value_size, w.hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: BlockMask | None) -> Tensor:
        q, kv, rope = self.down(x).split(self.widths, dim=-1)
        q = self.q_up(self.q_norm(q)).unflatten(-1, (self.heads, -1))
        kv = self.kv_up(self.kv_norm(kv)).unflatten(-1, (self.heads, -1))
        plain = self.plain_size
        q = torch.cat((q[..., :plain], rotate(q[..., plain:], cos, sin)), dim=-1)
        rope = rotate(rope[:, :, None], cos, sin).expand(-1, -1, self.heads, -1)
        return self.out(attend(q, torch.cat((kv[..., :plain], rope), dim=-1), kv[..., plain:], mask))


class Block(nn.Module):
    def __init__(self, w: Workload, layer: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = norm(w), norm(w)
        self.attention = LatentAttention(w, w.latent) if w.latent else Attention(w)
        is_dense = not w.experts or (layer == 0 and w.first_ffn)
        self.mlp = Dense(w, w.first_ffn or w.ffn) if is_dense else Experts(w)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: BlockMask | None) -> Tensor:
        x = x + self.attention(self.norm1(x), cos, sin, mask)
        return x + self.mlp(self.norm2(x))


def masks_of(w: Workload) -> list[BlockMask | None]:
    """The layers take them in turn."""

    def within(window: int) -> BlockMask:
        return create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < window), None, None, w.seq, w.seq)

    if not w.packed:
        return [within(w.window), within(w.seq)] if w.window else [None]
    ids = torch.repeat_interleave(torch.tensor(DOCUMENTS * (w.seq // sum(DOCUMENTS))))
    return [create_block_mask(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), None, None, w.seq, w.seq)]


class Loss(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.norm = norm(w)
        self.head = nn.Linear(w.hidden, w.vocab, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), labels.flatten())


class Model(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(w.vocab, w.hidden)
        self.positions = nn.Parameter(torch.randn(w.seq, w.hidden) * 0.02) if w.gpt else None
        self.blocks = nn.ModuleList(Block(w, layer) for layer in range(w.layers))
        self.loss = Loss(w)
        self.masks = masks_of(w)
        half = (w.latent.rope_size if w.latent else w.head) // 2
        angles = torch.outer(torch.arange(w.seq), 10000.0 ** (-torch.arange(half) / half))[:, None]
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens[:, :-1])
        if self.positions is not None:
            x = x + self.positions
        for layer, block in enumerate(self.blocks):
            x = block(x, self.cos, self.sin, self.masks[layer % len(self.masks)])
        return self.loss(x, tokens[:, 1:])
