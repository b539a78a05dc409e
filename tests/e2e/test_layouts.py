"""The layout changes the speed and the memory, never the answer."""

import json
import random
import zlib

import numpy as np
import pytest

from support.product import GPT2_BLOCK, TINY_LLAMA, assert_close, run, train, write_config

STEPS = 2
COMMON = TINY_LLAMA | {
    "model.layers": 5,
    "model.hidden": 64,
    "model.heads": 8,
    "model.seq_length": 32,
    "model.init_std": 0.1,
    "model.hidden_dropout": 0.1,
    "train.steps": STEPS,
    "train.global_batch": 16,
    "train.eval_steps": 1,
    "optimizer.lr": 1e-2,
    "optimizer.epsilon": 1e-4,
    "optimizer.clip": 0.3,
    "log.norms_interval": STEPS,
}
# Few ids make many documents.
DOCUMENTS = {
    "model.vocab": 7,
    "data.documents.end_token": 3,
    "data.documents.reset_positions": True,
    "data.documents.mask_end_loss": True,
}
MODELS = {
    "llama": {"model.kv_heads": 4},
    "few-kv": {"model.kv_heads": 2, "model.qkv_bias": True},
    "gpt2": GPT2_BLOCK | {"model.attention_dropout": 0.1},
    "mixtral": {"model.kv_heads": 4, "model.moe.experts": 8, "model.moe.balance_loss": 0.1},
    "fastmoe": GPT2_BLOCK | {"model.moe.experts": 8, "model.moe.router_bias": True},
    "capacity": {
        "model.moe.experts": 4,
        "model.moe.top_k": 3,
        "model.moe.every": 2,
        "model.moe.softmax": "before",
        "model.moe.capacity_factor": 0.9,
        "model.moe.balance_loss": 0.1,
        "model.moe.z_loss": 0.01,
    },
    # No rounding can change its choices.
    "every-expert": {"model.moe.experts": 3, "model.moe.top_k": 3},
    # A text of one letter gives every token the same state, and so the same expert.
    "one-expert": {
        "model.vocab": 257,
        "model.hidden_dropout": 0,
        "model.moe.experts": 8,
        "model.moe.top_k": 1,
        "model.moe.softmax": "before",
        "data.paths": ["${ONE_LETTER}"],
        "data.split": [1, 1, 1],
    },
}

# By name: the model, the GPUs and the keys of [parallel].
FEATURES = {
    "data": ("llama", 2, {"distributed_optimizer": False, "bucket_elements": 5000}),
    "distributed-optimizer": ("gpt2", 4, {"bucket_elements": 5000}),
    "optimizer-instances": ("llama", 4, {"optimizer_instances": 2}),
    "tensor": ("gpt2", 2, {"tensor": 2, "sequence": False}),
    "sequence": ("gpt2", 4, {"tensor": 4}),
    "few-kv-heads": ("few-kv", 4, {"tensor": 4}),
    "tensor-overlap": ("gpt2", 2, {"tensor": 2, "tensor_overlap": True}),
    "tensor-overlap-without-peers": ("llama", 2, {"tensor": 2, "tensor_overlap": True, "peer_memory": False}),
    "1f1b-uneven": ("llama", 4, {"pipeline": 4}),
    "tied-across-stages": ("gpt2", 3, {"pipeline": 3, "stage_layers": [0, 5, 0]}),
    "interleaved": ("gpt2", 2, {"pipeline": 2, "virtual_stages": 2}),
    "zero-bubble": ("gpt2", 4, {"pipeline": 4, "schedule": "zero-bubble"}),
    "zb-v": ("gpt2", 4, {"pipeline": 2, "schedule": "zb-v", "train.recompute": "selective"}),
    "fewer-micro-batches-than-stages": ("llama", 8, {"pipeline": 4, "train.micro_batch": 4}),
    "context": ("gpt2", 4, {"context": 4}),
    "context-hierarchical": ("gpt2", 8, {"context": 8, "context_inner": 4}),
    "context-all-to-all": ("llama", 2, {"context": 2, "context_inner": 2}),
    "pipeline-then-data": ("gpt2", 8, {"tensor": 2, "pipeline": 2, "order": "tp-cp-ep-pp-dp"}),
    "tensor-context-pipeline": (
        "few-kv",
        8,
        {"tensor": 2, "context": 2, "pipeline": 2, "train.recompute": "full"},
    ),
}


FEATURES |= {
    "experts-replicated": ("fastmoe", 2, {}),
    "experts": ("fastmoe", 4, {"expert": 4, "train.recompute": "full"}),
    "experts-one-each": ("mixtral", 8, {"expert": 8, "train.micro_batch": 1}),
    "experts-optimizer-instances": (
        "mixtral",
        8,
        {"expert": 2, "optimizer_instances": 2, "train.micro_batch": 1},
    ),
    "experts-zero-bubble": ("capacity", 4, {"expert": 2, "pipeline": 2, "schedule": "zero-bubble"}),
    "experts-all-to-one": ("one-expert", 4, {"expert": 4}),
    "expert-tensor": ("mixtral", 4, {"tensor": 2, "expert": 2}),
    "expert-tensor-alone": ("every-expert", 2, {"expert_tensor": 2}),
    "experts-context": ("capacity", 4, {"tensor": 2, "context": 2, "expert": 4, "expert_tensor": 1}),
}

MODELS["shared"] = MODELS["mixtral"] | {"model.moe.shared_ffn_hidden": 96, "model.moe.shared_gate": True}
MODELS["shared-gpt2"] = MODELS["fastmoe"] | {"model.moe.shared_ffn_hidden": 96, "model.moe.every": 2}
FEATURES |= {
    "shared-expert": ("shared", 4, {"expert": 4, "train.recompute": "selective"}),
    "shared-expert-tensor": ("shared", 4, {"tensor": 2, "tensor_overlap": True, "expert": 2}),
    "shared-expert-zero-bubble": (
        "shared-gpt2",
        4,
        {"tensor": 2, "expert": 2, "expert_tensor": 1, "pipeline": 2, "schedule": "zero-bubble"},
    ),
    "shared-expert-context": (
        "shared",
        4,
        {"context": 2, "expert": 2, "pipeline": 2, "virtual_stages": 2, "train.recompute": "full"},
    ),
}

# The window is shorter than a context rank's piece of a sequence, or spans several.
WINDOWS = {
    "model.window": 6,
    "model.layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}
MODELS["windows"] = MODELS["few-kv"] | WINDOWS
MODELS["windows-shared"] = MODELS["shared"] | WINDOWS | {"model.moe.every": 2}
FEATURES |= {
    "windows-tensor": ("windows", 4, {"tensor": 4, "train.recompute": "selective"}),
    "windows-context": ("windows", 4, {"context": 4}),
    "windows-all-to-all": ("windows", 4, {"context": 2, "context_inner": 2, "pipeline": 2}),
    "windows-shared-expert": ("windows-shared", 4, {"context": 2, "expert": 2, "pipeline": 2}),
}

SIGMOID = {
    "model.moe.experts": 8,
    "model.moe.top_k": 3,
    "model.moe.dense_layers": [0],
    "model.moe.dense_ffn_hidden": 64,
    "model.moe.shared_ffn_hidden": 48,
    "model.moe.scoring": "sigmoid",
    "model.moe.route_scale": 2.5,
    "model.moe.groups": 4,
    "model.moe.top_groups": 2,
    "model.moe.balancing_bias": True,
    "model.moe.bias_update_rate": 0.03,
    "model.moe.balance_loss": 0.1,
}
MLA = {"model.head_size": 12, "model.mla.kv_rank": 16, "model.mla.rope_size": 4, "model.mla.value_size": 6}
YARN = {
    "model.rope_scaling.kind": "yarn",
    "model.rope_scaling.factor": 4,
    "model.rope_scaling.original_length": 64,
}
DELTA_NET = {
    "model.layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "model.delta_net.key_heads": 8,
    "model.delta_net.value_heads": 16,
    "model.delta_net.key_size": 6,
    "model.delta_net.value_size": 4,
    # Heads this small often give nearly zero, and their norm would then blow rounding up a thousandfold.
    "model.norm_epsilon": 1e-2,
}
ALL_HEADS = {"model.qk_norm": True, "model.qk_norm_scope": "all"}
NEWER_MODELS = {
    "olmo": MODELS["windows"]
    | ALL_HEADS
    | YARN
    | {"model.norm_placement": "after", "model.z_loss": 0.01, "model.rope_scaling.in_windows": False},
    "gemma": WINDOWS
    | {
        "model.kv_heads": 4,
        "model.norm_placement": "both",
        "model.zero_centered_norm": True,
        "model.qk_norm": True,
        "model.activation": "geglu",
        "model.scale_embedding": True,
        "model.tie_embeddings": True,
        "model.window_rope_base": 50,
        "model.rope_layers": [1, 0],
        "model.attention_scale": 0.2,
    },
    "deepseek": SIGMOID | MLA | YARN | {"model.mla.query_rank": 24, "model.mtp.layers": 1},
    "dense-mla": MLA
    | {
        "model.mtp.layers": 2,
        "model.tie_embeddings": True,
        "model.attention_gate": True,
        "model.attention_sinks": True,
    },
    "gpt-oss": WINDOWS
    | {
        "model.kv_heads": 4,
        "model.bias": True,
        "model.attention_sinks": True,
        "model.activation": "clamped_swiglu",
        "model.moe.experts": 4,
        "model.moe.router_bias": True,
    },
    "delta-net": DELTA_NET
    | ALL_HEADS
    | {"model.kv_heads": 4, "model.attention_gate": True, "model.zero_centered_norm": True},
    "delta-net-experts": MODELS["shared"]
    | DELTA_NET
    | {"model.mtp.layers": 1, "model.norm_placement": "after"},
}
MODELS |= NEWER_MODELS
FEATURES |= {
    "all-heads-few-kv-heads": ("olmo", 4, {"tensor": 4, "train.recompute": "selective"}),
    "post-norm-without-sequence": (
        "olmo",
        4,
        {"tensor": 2, "sequence": False, "pipeline": 2, "train.recompute": "full"},
    ),
    "both-norms": ("gemma", 4, {"tensor": 2, "tensor_overlap": True, "pipeline": 2}),
    "mla-experts": ("deepseek", 8, {"tensor": 2, "expert": 2, "pipeline": 2, "virtual_stages": 2}),
    "mla-context": (
        "deepseek",
        8,
        {"context": 4, "context_inner": 2, "optimizer_instances": 2, "train.recompute": "full"},
    ),
    "mla-without-sequence": (
        "dense-mla",
        4,
        {"tensor": 2, "sequence": False, "pipeline": 2, "schedule": "zero-bubble"},
    ),
    "sinks": ("gpt-oss", 8, {"tensor": 2, "context": 4, "context_inner": 2, "expert": 2, "expert_tensor": 1}),
    "delta-net-context": ("delta-net", 8, {"tensor": 2, "context": 4, "context_inner": 2}),
    "delta-net-experts": (
        "delta-net-experts",
        4,
        {"tensor": 2, "tensor_overlap": True, "pipeline": 2, "train.recompute": "selective"},
    ),
}

PACKED = DOCUMENTS | {"data.documents.reset_attention": True}

# The random layouts draw from the models above.
DRAWN_MODELS = [name for name in MODELS if name != "every-expert"]
MODELS |= {
    "qwen3-documents": DOCUMENTS | {"model.qk_norm": True, "model.kv_heads": 2, "model.rope_fraction": 0.5},
    "gpt2-documents": GPT2_BLOCK
    | DOCUMENTS
    | {"model.qk_norm": True, "data.documents.reset_attention": True},
    "packed-windows": MODELS["windows"] | PACKED,
    "packed-hybrid": DELTA_NET | PACKED | {"model.attention_sinks": True, "model.mtp.layers": 1},
}
FEATURES |= {
    "qk-norm-tensor": ("gpt2-documents", 4, {"tensor": 2, "sequence": False}),
    "qk-norm-few-kv-heads": ("qwen3-documents", 4, {"tensor": 4, "train.recompute": "selective"}),
    "documents-context": (
        "qwen3-documents",
        4,
        {"context": 4, "context_inner": 2, "train.recompute": "full"},
    ),
    "packed-ulysses": ("gpt2-documents", 2, {"context": 2, "context_inner": 2}),
    "packed-windows-context": ("packed-windows", 4, {"context": 4, "train.recompute": "full"}),
    "packed-hybrid-context": ("packed-hybrid", 4, {"context": 4, "context_inner": 2}),
    "documents-pipeline": (
        "gpt2-documents",
        4,
        {"tensor": 2, "tensor_overlap": True, "pipeline": 2, "schedule": "zero-bubble"},
    ),
}


FSDP = {"fsdp": True, "bucket_elements": 5000}
FEATURES |= {
    "fsdp": ("gpt2", 2, FSDP),
    "fsdp-one-bucket": ("llama", 2, {"fsdp": True, "train.recompute": "full"}),
    "hsdp-context": ("few-kv", 4, FSDP | {"optimizer_instances": 2, "context": 2}),
    "fsdp-tensor": ("gpt2", 4, FSDP | {"tensor": 2, "tensor_overlap": True, "train.recompute": "selective"}),
    "fsdp-zb-v": ("gpt2", 4, FSDP | {"pipeline": 2, "schedule": "zb-v"}),
    "fsdp-delta-net": ("packed-hybrid", 2, FSDP),
    "fsdp-experts": (
        "shared-gpt2",
        8,
        FSDP | {"expert": 2, "pipeline": 2, "virtual_stages": 2, "train.micro_batch": 1},
    ),
}

# 64 tokens make two chunks of 24 and a shorter one.
CHUNKS = {"train.loss_chunk_tokens": 24, "train.micro_batch": 2}
FEATURES |= {
    "chunked-loss": ("dense-mla", 4, CHUNKS | FSDP | {"tensor": 2, "tensor_overlap": True}),
    "chunked-masked-loss": ("gpt2-documents", 2, CHUNKS | {"pipeline": 2, "schedule": "zb-v"}),
}

OFFLOAD = {"optimizer.offload": True, "train.offload_activations": True, "bucket_elements": 5000}
FEATURES |= {
    "offload": ("gpt2", 1, OFFLOAD),
    "offload-pipeline": ("shared", 4, OFFLOAD | {"pipeline": 2, "schedule": "zero-bubble", "expert": 2}),
    "offload-fsdp": ("llama", 4, OFFLOAD | FSDP | {"tensor": 2, "tensor_overlap": True}),
}


MUON = {"optimizer.kind": "muon"}
FUSED = {"optimizer.muon.split_qkv": False, "optimizer.muon.split_gate_up": False}
QK_CLIP = {"optimizer.qk_clip": 1.5}
MODELS |= {
    "muon": MODELS["few-kv"] | MUON,
    "muon-fused": MODELS["llama"] | MUON | FUSED | {"optimizer.lr_factors": ["layers.1.*=2"]},
    "muon-experts": MODELS["shared"] | MUON,
    "muon-mla": MODELS["dense-mla"] | MUON,
    "clipped": MODELS["few-kv"] | MUON | QK_CLIP | {"model.qkv_bias": True, "model.qk_norm": False},
    "clipped-mla": MODELS["deepseek"] | QK_CLIP,
    "frozen-start": MODELS["llama"] | {"optimizer.frozen": ["embedding.*", "layers.[0-2].*"]},
    "frozen-parts": MODELS["shared-gpt2"]
    | MUON
    | {"optimizer.frozen": ["embedding.*", "*.experts.*.weight", "*norm.bias", "layers.2.*"]},
}
SMALL_BUCKETS = {"bucket_elements": 5000, "train.micro_batch": 1}
FEATURES |= {
    "muon-rounds": ("muon", 4, SMALL_BUCKETS | {"tensor": 2, "optimizer.offload": True}),
    "muon-one-bucket": ("muon", 4, {"tensor": 4}),
    "muon-replicas": ("muon-fused", 4, {"tensor": 2, "distributed_optimizer": False}),
    "muon-hsdp": ("muon-mla", 8, FSDP | {"tensor": 2, "optimizer_instances": 2}),
    "muon-experts": ("muon-experts", 8, SMALL_BUCKETS | {"tensor": 2, "expert": 2}),
    "clipped-few-kv": ("clipped", 8, SMALL_BUCKETS | {"tensor": 4, "optimizer.offload": True}),
    "clipped-ulysses": ("clipped", 8, FSDP | {"context": 4, "context_inner": 2, "pipeline": 2}),
    "clipped-mla": ("clipped-mla", 4, {"tensor": 2, "pipeline": 2, "train.recompute": "full"}),
    "frozen-stages": ("frozen-start", 4, {"pipeline": 4, "schedule": "zero-bubble"}),
    "frozen-fsdp": ("frozen-parts", 4, FSDP | {"pipeline": 2, "virtual_stages": 2}),
}


def layout(gpus, keys):
    # On a link so slow, even a tiny model's gathers go to the copy engines.
    slow = {"cluster.nvlink_gb_per_s": 0.01} if keys.get("tensor_overlap") or keys.get("peer_memory") else {}
    return (
        slow
        | {"cluster.gpus_per_node": gpus}
        | {k if "." in k else f"parallel.{k}": v for k, v in keys.items()}
    )


EXACT, GATHERED, WOVEN = ({"expert_dispatch": name} for name in ("all-to-all", "all-gather", "overlapped"))
FEATURES |= {
    "all-to-all": ("fastmoe", 4, EXACT | {"expert": 4, "train.recompute": "full"}),
    "all-to-all-one-each": ("mixtral", 8, EXACT | {"expert": 8, "train.micro_batch": 1}),
    "all-to-all-to-one": ("one-expert", 4, EXACT | {"expert": 4}),
    "all-to-all-parts": ("shared", 4, EXACT | {"tensor": 2, "expert": 2}),
    "all-to-all-zero-bubble": (
        "capacity",
        4,
        EXACT | {"expert": 2, "pipeline": 2, "schedule": "zero-bubble"},
    ),
    "gathered-biases": ("fastmoe", 4, GATHERED | {"expert": 4, "train.recompute": "full"}),
    "gathered-zb-v": ("mixtral", 4, GATHERED | {"expert": 2, "pipeline": 2, "schedule": "zb-v"}),
    "woven": ("mixtral", 4, WOVEN | {"expert": 4, "train.micro_batch": 1, "peer_memory": False}),
    "woven-by-peers": ("mixtral", 4, WOVEN | {"expert": 4, "train.micro_batch": 1, "peer_memory": True}),
    "gathered-by-peers": ("one-expert", 4, GATHERED | {"expert": 4, "peer_memory": True}),
    "woven-to-one": ("one-expert", 4, WOVEN | {"expert": 4, "train.micro_batch": 1}),
    "woven-1f1b": (
        "fastmoe",
        4,
        WOVEN | {"expert": 2, "pipeline": 2, "train.micro_batch": 1, "train.loss_chunk_tokens": 8},
    ),
    "woven-interleaved": (
        "deepseek",
        8,
        WOVEN
        | {
            "tensor": 2,
            "tensor_overlap": True,
            "expert": 4,
            "expert_tensor": 1,
            "pipeline": 2,
            "virtual_stages": 2,
        },
    ),
    "woven-fsdp-tied": (
        "fastmoe",
        4,
        WOVEN | FSDP | {"expert": 2, "train.micro_batch": 1, "train.loss_chunk_tokens": 8},
    ),
    "woven-fsdp": ("shared", 4, WOVEN | FSDP | {"context": 2, "expert": 2, "train.micro_batch": 1}),
}


def random_layout(seed, folder):
    """Draws until the compiler accepts one."""
    draw = random.Random(seed)
    while True:
        model = draw.choice(list(NEWER_MODELS) if seed % 2 else DRAWN_MODELS)
        keys = {
            "tensor": draw.choice([1, 2, 4]),
            "sequence": draw.random() < 0.7,
            "tensor_overlap": draw.random() < 0.4,
            "pipeline": draw.choice([1, 2, 2, 4]),
            "context": draw.choice([1, 1, 2, 4]),
            "context_inner": draw.choice([1, 2]),
            "order": draw.choice(["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"]),
            "distributed_optimizer": draw.random() < 0.7,
            "fsdp": draw.random() < 0.4,
            "optimizer_instances": draw.choice([1, 2]),
            "bucket_elements": draw.choice([10**4, 10**6]),
            "train.micro_batch": draw.choice([1, 2, 4]),
            "train.loss_chunk_tokens": draw.choice([16, 8192]),
            "train.offload_activations": draw.random() < 0.3,
            "optimizer.offload": draw.random() < 0.3,
            "train.recompute": draw.choice(["none", "selective", "full"]),
        } | draw.choice([{}, {"schedule": "zero-bubble"}, {"schedule": "zb-v"}, {"virtual_stages": 2}])
        if "model.moe.experts" in MODELS[model]:
            keys |= {"expert": draw.choice([1, 2, 4]), "expert_tensor": draw.choice([1, 2])}
            keys |= draw.choice([EXACT, GATHERED, WOVEN])
        config = write_config(folder, COMMON | MODELS[model] | layout(8, keys))
        if json.loads(run("mplan", "check", config, "--format", "json", status=None).stdout)[0]["ok"]:
            return model, 8, keys


@pytest.fixture(scope="module", autouse=True)
def _one_letter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letter")
    (folder / "text.txt").write_text("\n\n".join(["a" * 200_000] * 3))
    run("mdata", "tokenize", folder / "text.txt", "-o", folder / "text")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONE_LETTER", str(folder / "text"))
        yield


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    runs = {}

    def get(settings, device):
        key = json.dumps([settings, device])
        if key not in runs:
            runs[key] = train(tmp_path_factory.mktemp("one"), settings, device=device, dump=True)
        return runs[key]

    return get


def uses_peer_memory(folder, keys):
    """Where the keys leave it open, the cost model decides."""
    uses = "by_copy_engines" in run("mplan", "dump", folder / "plan.pb").stdout
    assert uses == keys.get("peer_memory", uses or keys.get("tensor_overlap", False))
    return uses


def assert_same_answer(ours, expected, tolerance):
    np.testing.assert_allclose(ours.column("loss"), expected.column("loss"), rtol=tolerance)
    np.testing.assert_allclose(ours.column("grad_norm"), expected.column("grad_norm"), rtol=tolerance)
    losses = [[record["eval_loss"] for record in side.evaluations] for side in (ours, expected)]
    np.testing.assert_allclose(*losses, rtol=tolerance)
    assert_close(ours.tensors("weights", 0), expected.tensors("weights", 0), tolerance=0)
    for step in range(1, STEPS + 1):
        assert_close(ours.tensors("gradients", step), expected.tensors("gradients", step), tolerance)
        assert_close(ours.tensors("weights", step), expected.tensors("weights", step), tolerance)


@pytest.mark.parametrize("case", [*FEATURES, *range(16)])
def test_layout_gives_the_one_rank_answer(tmp_path, one_rank, case):
    model, gpus, keys = FEATURES[case] if case in FEATURES else random_layout(case, tmp_path)
    settings = COMMON | MODELS[model]
    shuffled = ("--shuffle-streams", zlib.crc32(str(case).encode()))
    ours = train(tmp_path, settings | layout(gpus, keys), "--local", *shuffled, dump=True)
    assert "woven" not in str(case) or "woven with" in run("mplan", "dump", tmp_path / "plan.pb").stdout
    assert "peers" not in str(case) or uses_peer_memory(tmp_path, keys) == keys["peer_memory"]
    expected = one_rank(settings, "cpu")
    assert_same_answer(ours, expected, 1e-4)
    for field in ("expert_tokens", "dropped_tokens", "balance_loss", "z_loss", "output_z_loss", "mtp_1_loss"):
        if field in expected.steps[0]:
            np.testing.assert_allclose(ours.column(field), expected.column(field), rtol=1e-4)
    for kind in ("grad", "weight", "update"):
        np.testing.assert_allclose(
            *(side.steps[-1][f"layer_{kind}_norms"] for side in (ours, expected)), rtol=1e-4
        )
    if model == "one-expert":
        assert ours.steps[0].get("expert_rank_load_max", 1) == keys.get("expert", 1)
        assert all(np.count_nonzero(layer) == 1 for layer in ours.steps[0]["expert_tokens"])
    if model == "capacity":
        assert ours.steps[0]["dropped_tokens"] > 0


def test_experts_by_rank_in_fp16_skip_the_same_steps(tmp_path, one_rank):
    settings = COMMON | MODELS["fastmoe"] | {"model.layers": 2, "train.steps": 8, "train.precision": "fp16"}
    settings |= {"optimizer.loss_scale.initial": 2**24, "optimizer.loss_scale.hysteresis": 1}
    by_rank = {"model.moe.experts": None, "model.moe.experts_per_rank": 4, "cluster.gpus_per_node": 2}
    ours, expected = train(tmp_path, settings | by_rank, "--local"), one_rank(settings, "cpu")
    assert ours.column("skipped") == expected.column("skipped")
    assert set(ours.column("skipped")) == {True, False}
    np.testing.assert_allclose(ours.column("loss"), expected.column("loss"), rtol=FP16_TOLERANCE)


# fp16 keeps 11 bits.
FP16_TOLERANCE = 4e-3
# bf16 keeps 8 bits, so one rounding is off by up to 0.4%, and a gradient has passed through dozens.
BF16_TOLERANCE = 3e-2
# Attention dropout is cuDNN's own on a GPU, and depends on the layout. The rate keeps the second
# step's weights, and so its gradients, close.
ON_GPU = {
    "train.precision": "bf16",
    "train.global_batch": 8,
    "model.head_size": 32,
    "model.attention_dropout": None,
    "optimizer.lr": 1e-4,
}
# The ranks of a node reach each other's memory, and the nodes have sockets between them.
ACROSS_NODES = {
    "distributed-optimizer": 4,
    "zero-bubble": 2,
    "all-to-all": 2,
    "woven": 2,
    "woven-to-one": 2,
    "tensor-context-pipeline": 2,
    "both-norms": 2,
    "zb-v": 2,
}
# The fast kernels take heads in multiples of 8.
FAST_SIZES = {
    "model.mla.rope_size": 8,
    "model.mla.value_size": 16,
    "model.delta_net.key_size": 24,
    "model.delta_net.value_size": 16,
}


def on_gpu(model):
    return COMMON | {key: FAST_SIZES.get(key, value) for key, value in MODELS[model].items()} | ON_GPU


def with_every_expert(settings):
    """So no rounding can change a choice."""
    ungrouped = dict.fromkeys(("model.moe.groups", "model.moe.top_groups"))
    return settings | ungrouped | {"model.moe.top_k": settings["model.moe.experts"]}


@pytest.mark.gpu
@pytest.mark.parametrize("model", [*NEWER_MODELS, "packed-windows", "packed-hybrid"])
def test_the_fast_kernels_lose_little_more_than_the_cpu_does_in_bf16(one_rank, model):
    settings = on_gpu(model) | {"train.steps": 1}
    if "model.moe.experts" in settings:
        settings = with_every_expert(settings)
    fast, plain = (one_rank(settings, device) for device in ("cuda", "cpu"))
    assert "fallback" not in fast.output
    exact = one_rank(settings | {"train.precision": "fp32"}, "cpu").tensors("gradients", 1)
    ours, theirs = (
        {
            name: np.linalg.norm(gradient - exact[name])
            for name, gradient in side.tensors("gradients", 1).items()
        }
        for side in (fast, plain)
    )
    whole = np.linalg.norm(list(theirs.values()))
    assert np.linalg.norm(list(ours.values())) < 1.5 * whole
    # The error of a tensor of a few elements is itself noisy.
    assert [name for name in exact if ours[name] > 3 * theirs[name] + whole / 100] == []


def comparable_on_gpu(case):
    """The case's settings: in bf16, for the fast kernels, wherever its rounding lets layouts agree."""
    model, _, keys = FEATURES[case]
    settings = on_gpu(model)
    # Rounding decides near ties between experts. So both sides cut the batch alike, and where
    # ranks split a sum or a sequence, which rounds differently, they compute in fp32.
    settings["train.micro_batch"] = keys.get("train.micro_batch", settings["train.micro_batch"])
    exact = "model.moe.experts" in settings and ("tensor" in keys or "context" in keys)
    # A norm after each branch magnifies bf16's rounding beyond the tolerance, on the CPU too.
    exact |= "model.norm_placement" in settings
    # These are for uneven loads, and for the routers that are frozen below.
    exact |= case in ("all-to-all-one-each", "all-to-all-zero-bubble", "gathered-by-peers")
    if exact:
        return settings | {"train.precision": "fp32"}
    if model == "one-expert":
        # With one letter no rounding averages out, and a router's gradient cancels down to that rounding.
        return settings | {"optimizer.frozen": ["*.router.*"]}
    # That one case rounds exactly as one rank does, so its tokens may choose.
    if "model.moe.experts" in settings and case != "all-to-all":
        return with_every_expert(settings)
    return settings


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "nodes"), [*((case, 1) for case in FEATURES), *ACROSS_NODES.items()])
def test_layout_gives_the_one_rank_answer_with_nccl(tmp_path, one_rank, case, nodes):
    _, gpus, keys = FEATURES[case]
    gpus, keys = gpus // nodes, keys | {"cluster.nodes": nodes}
    settings = comparable_on_gpu(case)
    exact = settings["train.precision"] == "fp32"
    ours = train(tmp_path, settings | layout(gpus, keys), "--local", "--share-gpu", device="cuda", dump=True)
    assert ("fallback" in ours.output) == exact
    assert ("peer memory checked" in ours.output) == uses_peer_memory(tmp_path, keys)
    assert_same_answer(ours, one_rank(settings, "cuda"), 1e-4 if exact else BF16_TOLERANCE)


@pytest.mark.gpu
def test_peer_memory_changes_no_bit_of_an_overloaded_rank(tmp_path):
    model, gpus, keys = FEATURES["gathered-by-peers"]
    settings = on_gpu(model) | layout(gpus, keys) | {"train.deterministic": True}
    by_peers, plain = (
        train(
            tmp_path / str(peers),
            settings | {"parallel.peer_memory": peers},
            "--local",
            "--share-gpu",
            device="cuda",
            dump=True,
        )
        for peers in (True, False)
    )
    assert "peer memory checked" in by_peers.output
    assert "peer memory checked" not in plain.output
    assert_same_answer(by_peers, plain, tolerance=0)
