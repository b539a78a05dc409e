"""Both FP8 recipes, in every layout."""

import re

import numpy as np
import pytest

from support.checkpoints import manifest_of, path_of
from support.product import (
    GPT2_BLOCK,
    SMALL_MEMORY,
    TINY_LLAMA,
    assert_close,
    explain,
    run,
    train,
    write_config,
)

FP8 = TINY_LLAMA | {
    "model.layers": 4,
    "model.hidden": 64,
    "model.ffn_hidden": 128,
    "model.seq_length": 32,
    "model.hidden_dropout": 0.1,
    "train.precision": "fp8",
    "train.deterministic": True,
    "train.steps": 2,
    "train.global_batch": 8,
    "train.eval_steps": 1,
    "optimizer.lr": 1e-4,
    "checkpoint.dir": "saves",
}
# A rounding is off by 2.7% in E4M3 and 5.3% in E5M2, as a root mean square, and a gradient has passed
# through a dozen of each.
NOISE = 0.2

# Several blocks each way, the last ragged. Each token takes both experts, so no noise changes a choice.
EXPERTS = {
    "model.layers": 2,
    "model.hidden": 144,
    "model.head_size": 16,
    "model.ffn_hidden": 256,
    "model.seq_length": 80,
    "model.moe.experts": 2,
}

HEAD = {"train.fp8_head": True}
ATTENTION = {"train.fp8_attention": True, "train.deterministic": False}

# By name: the model's keys, the GPUs and the layout's keys.
LAYOUTS = {
    "one-rank": ({}, 1, {}),
    "small-memory": (SMALL_MEMORY, 2, {}),
    "fsdp": (SMALL_MEMORY, 2, {"parallel.fsdp": True, "parallel.bucket_elements": 5000}),
    "tensor": (GPT2_BLOCK, 2, {"parallel.tensor": 2, "parallel.sequence": False}),
    "sequence-few-kv": ({"model.kv_heads": 2}, 4, {"parallel.tensor": 4, "train.recompute": "selective"}),
    "tensor-overlap": (
        GPT2_BLOCK,
        2,
        {"parallel.tensor": 2, "parallel.tensor_overlap": True, "train.keep_fp8_weights": False},
    ),
    "zero-bubble": (
        {},
        4,
        {"parallel.tensor": 2, "parallel.pipeline": 2, "parallel.schedule": "zero-bubble"},
    ),
    "context-interleaved": (
        {},
        4,
        {"parallel.context": 2, "parallel.pipeline": 2, "parallel.virtual_stages": 2},
    ),
    "experts": ({"model.moe.experts": 2, "model.moe.every": 2}, 2, {"parallel.expert": 2}),
    "shared-expert": (
        {"model.moe.experts": 2, "model.moe.shared_ffn_hidden": 64, "model.moe.shared_gate": True},
        2,
        {"parallel.tensor": 2, "parallel.expert": 2, "parallel.expert_tensor": 1},
    ),
    "mla-prediction": (
        {
            "model.head_size": 32,
            "model.mla.kv_rank": 32,
            "model.mla.query_rank": 32,
            "model.mla.rope_size": 16,
            "model.mtp.layers": 1,
        },
        4,
        {"parallel.tensor": 2, "parallel.pipeline": 2},
    ),
    "delta-net": (
        {
            "model.layer_types": ["linear_attention", "full_attention"],
            "model.delta_net.key_heads": 4,
            "model.delta_net.value_heads": 4,
            "model.delta_net.key_size": 16,
            "model.delta_net.value_size": 16,
            "model.attention_gate": True,
            "model.zero_centered_norm": True,
        },
        4,
        {"parallel.tensor": 2, "parallel.context": 2},
    ),
    "geglu-sinks": (
        {
            "model.activation": "geglu",
            "model.attention_sinks": True,
            "model.qk_norm": True,
            "model.qk_norm_scope": "all",
        },
        2,
        {"parallel.tensor": 2, "train.recompute": "selective"},
    ),
    "norms-on-both-sides": ({"model.norm_placement": "both"}, 2, {"parallel.tensor": 2}),
    "head": (
        {"train.loss_chunk_tokens": 24},
        2,
        HEAD | {"parallel.tensor": 2, "parallel.tensor_overlap": True},
    ),
    "head-prediction": ({"model.mtp.layers": 1}, 4, HEAD | {"parallel.pipeline": 2, "parallel.fsdp": True}),
    "attention": (
        {
            "model.head_size": 32,
            "model.window": 8,
            "model.layer_types": ["sliding_attention", "full_attention"],
        },
        2,
        ATTENTION | {"parallel.context": 2, "parallel.context_inner": 2, "train.recompute": "selective"},
    ),
    "own-experts": (EXPERTS, 1, {}),
    "woven-experts": (EXPERTS, 2, {"parallel.expert": 2, "parallel.expert_dispatch": "overlapped"}),
    "biased-experts": (
        EXPERTS | GPT2_BLOCK,
        2,
        {"parallel.expert": 2, "parallel.expert_dispatch": "all-to-all", "parallel.fsdp": True},
    ),
}
CASES = [(case, "delayed") for case in LAYOUTS] + [
    (case, "blockwise")
    for case in (
        "fsdp",
        "tensor-overlap",
        "zero-bubble",
        "mla-prediction",
        "head",
        "own-experts",
        "woven-experts",
        "biased-experts",
    )
]


def train_in(folder, settings, device):
    sharing = ["--share-gpu"] if device == "cuda" else []
    return train(folder, settings, "--local", *sharing, device=device, dump=True, cwd=folder)


def levels_of(ours):
    return manifest_of(path_of(ours.folder / "saves"))["position"]["fp8_levels"]


def flat(tensors):
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


@pytest.mark.parametrize(("case", "recipe"), CASES)
def test_gradients_are_those_of_bf16_with_unbiased_noise(tmp_path, device, case, recipe):
    model, gpus, keys = LAYOUTS[case]
    keys = keys | {"train.fp8_recipe": recipe}
    ours = train_in(tmp_path / "fp8", FP8 | model | keys | {"cluster.gpus_per_node": gpus}, device)
    exact = train_in(tmp_path / "bf16", FP8 | model | {"train.precision": "bf16"}, device)
    assert "in fp8" in ours.output
    assert "fallback" not in ours.output
    np.testing.assert_allclose(ours.column("loss"), exact.column("loss"), rtol=1e-3)
    assert ours.evaluations[-1]["eval_loss"] == pytest.approx(exact.evaluations[-1]["eval_loss"], rel=1e-3)
    for step in (1, 2):
        noisy, clean = ours.tensors("gradients", step), exact.tensors("gradients", step)
        assert_close(noisy, clean, NOISE)
        assert flat(noisy) @ flat(clean) / (flat(clean) @ flat(clean)) == pytest.approx(1, abs=0.02)
    # One rank saves the scales, so it must have learnt every stage's.
    assert recipe == "blockwise" or min(levels_of(ours)) > 0


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_tokens_travel_in_fp8_also_to_an_overloaded_rank(tmp_path, device, recipe):
    """With one layer, the router sees the same on both sides. With three tokens, it cannot spread them."""
    model = (
        FP8
        | EXPERTS
        | {"model.layers": 1, "model.vocab": 3, "model.moe.experts": 8, "model.hidden_dropout": 0}
    )
    model |= {"train.steps": 1, "train.fp8_recipe": recipe}
    spread = {"cluster.gpus_per_node": 4, "parallel.expert": 4, "parallel.expert_dispatch": "all-gather"}
    ours, alone = train_in(tmp_path, model | spread, device), train_in(tmp_path / "alone", model, device)
    gathers = [
        line
        for line in run("mplan", "dump", tmp_path / "plan.pb").stdout.splitlines()
        if "ALL_GATHER axis: EXPERT_GROUP" in line
    ]
    assert any("e4m3" in line for line in gathers)
    assert not any("bf16" in line for line in gathers)
    assert ours.steps[0]["expert_rank_load_max"] > 1.25
    assert_close(ours.tensors("gradients", 1), alone.tensors("gradients", 1), NOISE / 2)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_memory_savings_change_no_bit_of_the_experts(tmp_path, recipe):
    settings = FP8 | EXPERTS | {"model.moe.experts": 4, "model.qk_norm": True, "train.fp8_recipe": recipe}
    changes = [
        {},
        {"train.recompute": "selective"},
        {"train.recompute": "full", "train.keep_fp8_weights": False},
    ]
    kept, *others = (
        train_in(tmp_path / str(index), settings | change, "cpu").tensors("weights", 2)
        for index, change in enumerate(changes)
    )
    for weights in others:
        np.testing.assert_equal(weights, kept)


def test_the_dense_layers_keep_their_scales_when_experts_join_fp8(tmp_path):
    settings = FP8 | EXPERTS
    train(tmp_path, settings | {"cluster.gpu_arch": "ada"}, "--stop-after", 1, cwd=tmp_path)
    first = manifest_of(path_of(tmp_path / "saves"))["position"]["fp8_levels"]
    levels = levels_of(train_in(tmp_path, settings, "cpu"))
    assert len(levels) == 2 * len(first)
    assert np.isclose(levels[: len(first)], 0.9 * np.array(first), rtol=1e-6, atol=0).any()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("plain"), FP8, "cpu")


@pytest.mark.parametrize(
    "change",
    [
        {"train.recompute": "selective"},
        {"train.recompute": "full", "train.keep_fp8_weights": False},
        {"train.eval_interval": 1},
    ],
)
def test_memory_savings_and_evaluations_change_no_bit(tmp_path, plain, change):
    ours = train_in(tmp_path, FP8 | change, "cpu")
    np.testing.assert_equal(ours.tensors("weights", 2), plain.tensors("weights", 2))
    assert levels_of(ours) == levels_of(plain)


@pytest.mark.parametrize("more", [{}, {"train.fp8_recipe": "blockwise", "model.moe.experts": 2}])
def test_one_cast_of_the_weights_is_kept_where_two_do_not_fit(tmp_path, more):
    settings = FP8 | {"model.ffn_hidden": 1024, "model.seq_length": 16, "train.micro_batch": 1} | more
    full = explain(write_config(tmp_path, settings | {"train.recompute": "full"}))["memory"]
    # With the spare GiB, it is a little too small even if every layer is recomputed.
    gib = (full["arena_bytes"] + full["reserve_bytes"] - 4096) / 2**30 + 1
    ours = train_in(tmp_path, settings | {"train.recompute": "auto", "cluster.gpu_memory_gib": gib}, "cpu")
    assert "the FP8 weights' transposes" in run("mplan", "explain", tmp_path / "plan.pb").stdout
    both = train_in(tmp_path / "both", settings, "cpu")
    np.testing.assert_equal(ours.tensors("weights", 2), both.tensors("weights", 2))


def test_scales_carry_over_to_another_layout(tmp_path, plain):
    train(tmp_path, FP8, "--stop-after", 1, cwd=tmp_path)
    first = manifest_of(path_of(tmp_path / "saves"))["position"]["fp8_levels"]
    moved = train_in(tmp_path, FP8 | {"cluster.gpus_per_node": 2}, "cpu")
    # Replicas compute what one rank does, and some level is still the first step's, faded.
    assert levels_of(moved) == levels_of(plain)
    assert np.isclose(levels_of(moved), 0.9 * np.array(first), rtol=1e-6, atol=0).any()


def test_a_run_may_change_between_bf16_and_fp8(tmp_path):
    for step, precision in enumerate(["bf16", "fp8", "bf16"], start=1):
        settings = FP8 | {"train.steps": 3, "train.precision": precision}
        ours = train(tmp_path, settings, "--stop-after", step, cwd=tmp_path)
        assert ("fp8_levels" in manifest_of(path_of(tmp_path / "saves"))["position"]) == (precision == "fp8")
    assert ours.column("step") == [1, 2, 3]


def test_kept_casts_cost_two_bytes_a_weight_and_are_offered_up():
    fp8 = ["llama2-7b", "--set=train.precision=fp8"]
    kept, remade = (
        explain(*fp8, f"--set=train.keep_fp8_weights={keep}")["memory"] for keep in ("true", "false")
    )
    assert kept["weight_bytes"] - remade["weight_bytes"] == 2 * 32 * 4096 * (4 * 4096 + 3 * 11008)
    assert remade["arena_bytes"] < explain("llama2-7b")["memory"]["arena_bytes"]
    tight = f"--set=cluster.gpu_memory_gib={(kept['arena_bytes'] + kept['reserve_bytes']) / 2**30 - 1}"
    assert "`--set train.keep_fp8_weights=false` fits" in run("mplan", "check", *fp8, tight, status=1).stderr


def test_experts_that_stay_in_bf16_are_named_and_tune_never_causes_that(tmp_path):
    settings = FP8 | EXPERTS | {"model.ffn_hidden": 48, "cluster.gpus_per_node": 2}
    config = write_config(tmp_path, settings)
    said = "they compute in bf16"
    assert said not in run("mplan", "explain", config).stdout
    for change in ("cluster.gpu_arch=ada", "parallel.tensor=2"):
        assert said in run("mplan", "explain", config, "--set", change).stdout
    for width, splits in [(48, False), (64, True)]:
        layouts = run("mplan", "tune", config, f"--set=model.ffn_hidden={width}", "--top", 500).stdout
        assert ("expert tensor 2" in layouts) == splits


def test_fp8_attention_rounds_only_the_layers_without_a_window(tmp_path):
    settings = FP8 | LAYOUTS["attention"][0] | ATTENTION
    ours = train_in(tmp_path, settings, "cpu")
    lines = run("mplan", "dump", tmp_path / "plan.pb").stdout.splitlines()
    kinds = {("window:" in line, "fp8: true" in line) for line in lines if "= attention" in line}
    assert kinds == {(True, False), (False, True)}
    plain = train_in(tmp_path / "plain", settings | {"train.fp8_attention": False}, "cpu")
    assert ours.column("loss")[0] != plain.column("loss")[0]


@pytest.mark.parametrize(
    ("key", "value", "more"),
    [
        ("model.head_size", 256, {}),
        ("model.attention_dropout", 0.1, {}),
        ("data.documents.reset_attention", True, {"data.documents.end_token": 0}),
        ("train.deterministic", True, {}),
        ("parallel.context", 2, {"cluster.gpus_per_node": 2}),
        ("cluster.gpu_arch", "ada", {}),
    ],
)
def test_fp8_attention_is_refused_where_no_kernel_serves_it(tmp_path, key, value, more):
    settings = FP8 | ATTENTION | {"model.head_size": 32} | more | {key: value}
    errors = run("mplan", "check", write_config(tmp_path, settings), status=1).stderr
    assert "`train.fp8_attention` has no kernel for" in errors
    assert key.rpartition(".")[2] in errors
    run("mplan", "check", write_config(tmp_path, settings | {"train.fp8_attention": False}))


@pytest.mark.parametrize("more", [{}, {"train.fp8_recipe": "blockwise", "model.moe.experts": 2}])
def test_weights_below_the_first_that_trains_get_no_transpose(tmp_path, more):
    frozen = {"optimizer.frozen": ["embedding*", "layers.[0-1].*"]}
    ours = train_in(tmp_path, FP8 | more | frozen, "cpu")
    dump = run("mplan", "dump", tmp_path / "plan.pb").stdout
    assert set(re.findall(r"@layers\.(\d)\.\S+8_t", dump)) == {"2", "3"}
    whole = train_in(tmp_path / "whole", FP8 | more, "cpu").tensors("gradients", 1)
    for name, gradient in ours.tensors("gradients", 1).items():
        np.testing.assert_equal(gradient, whole[name])


def test_an_fp8_head_refuses_chunks_that_it_would_exceed(tmp_path):
    config = write_config(tmp_path, FP8 | HEAD | {"train.loss_chunk_tokens": 8})
    assert "chunks of at least 16 tokens" in run("mplan", "check", config, status=1).stderr


def test_fp8_attention_without_full_attention_is_idle(tmp_path):
    settings = FP8 | ATTENTION | {"model.window": 8, "cluster.gpus_per_node": 2, "parallel.context": 2}
    assert "no layer has full attention" in run("mplan", "check", write_config(tmp_path, settings)).stderr


def test_tune_splits_the_context_for_fp8_attention_by_heads(tmp_path):
    config = write_config(tmp_path, FP8 | ATTENTION | {"model.head_size": 32, "cluster.gpus_per_node": 2})
    assert "context 2" in run("mplan", "tune", config, "--top", 500).stdout
