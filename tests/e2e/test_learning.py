"""Models learn real English, and 16 bits learn it as well as 32."""

import gzip
import json
import os
import statistics
from pathlib import Path

import pytest

from support.product import SMALL_MEMORY, run, train

DICTIONARY = Path(os.environ.get("MPLAN_TEST_TEXT", "/usr/share/dictd/gcide.dict.dz"))

# 20 million parameters.
MODEL = {
    "model.layers": 6,
    "model.hidden": 512,
    "model.heads": 8,
    "model.ffn_hidden": 1472,
    "model.vocab": 257,
    "model.seq_length": 512,
    "train.steps": 300,
    "train.micro_batch": 16,
    "train.global_batch": 32,
    "optimizer.lr": 6e-4,
    "optimizer.min_lr": 6e-5,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 50,
    "optimizer.beta2": 0.95,
}


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    folder = tmp_path_factory.mktemp("english")
    with gzip.open(DICTIONARY, "rt", encoding="ascii", errors="ignore") as text:
        (folder / "text.txt").write_text(text.read(6_000_000))
    run("mdata", "tokenize", folder / "text.txt", "-o", folder / "text")
    return folder / "text"


def test_the_demo_beats_the_unigram_entropy(tmp_path, english, device):
    entropy = json.loads(run("mdata", "inspect", english, "--json").stdout)["unigram_entropy"]
    ours = train(
        tmp_path, {"extends": "demo", "train.steps": 60, "data.paths": [str(english)]}, device=device
    )
    assert ours.column("loss")[0] > entropy
    assert ours.evaluations[-1]["eval_loss"] < 0.8 * entropy


@pytest.mark.gpu
def test_sixteen_bits_end_within_a_percent_of_fp32(tmp_path, english):
    final = {}
    for precision, scale in [("fp32", None), ("bf16", None), ("fp16", 2**16)]:
        settings = {
            "data.paths": [str(english)],
            "train.precision": precision,
            "optimizer.loss_scale.initial": scale,
        }
        # At step 300 the loss still falls so fast that rounding alone moves it by a percent either way.
        settings |= {"train.steps": 1000, "train.eval_steps": 0}
        ours = train(tmp_path / precision, MODEL | settings, device="cuda")
        assert ("fallback" in ours.output) == (precision == "fp32")
        final[precision] = statistics.mean(ours.column("loss")[-100:])
    print("mean loss of the last 100 steps:", final)
    assert final["bf16"] == pytest.approx(final["fp32"], rel=0.01)
    assert final["fp16"] == pytest.approx(final["fp32"], rel=0.01)


@pytest.mark.gpu
def test_fp8_and_small_memory_end_within_a_percent_of_bf16(tmp_path, english):
    settings = MODEL | {"data.paths": [str(english)], "train.steps": 1000, "train.eval_steps": 0}
    options = {"bf16": {}, "all": SMALL_MEMORY} | {key: {key: value} for key, value in SMALL_MEMORY.items()}
    options["fp8"] = {"train.precision": "fp8"}
    options["fp8-head"] = options["fp8"] | {"train.fp8_head": True}
    options["fp8-attention"] = options["fp8"] | {"train.fp8_attention": True}
    options["blockwise"] = options["fp8"] | {"train.fp8_recipe": "blockwise"}
    options["blockwise-head"] = options["fp8-head"] | {"train.fp8_recipe": "blockwise"}
    final = {
        name: statistics.mean(train(tmp_path / name, settings | option, device="cuda").column("loss")[-100:])
        for name, option in options.items()
    }
    print("mean loss of the last 100 steps:", final)
    assert final == pytest.approx(dict.fromkeys(final, final["bf16"]), rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model", [{"model.kv_heads": 2}, {"model.hidden_dropout": 0.1, "model.attention_dropout": 0.1}]
)
def test_deterministic_mode_repeats_bit_for_bit(tmp_path, english, model):
    settings = (
        MODEL | model | {"data.paths": [str(english)], "train.eval_steps": 0, "train.deterministic": True}
    )
    first, second = (train(tmp_path / name, settings, device="cuda") for name in ("first", "second"))
    assert "fallback" not in first.output
    assert first.column("loss") == second.column("loss")
    assert first.column("grad_norm") == second.column("grad_norm")


EXPERTS = {
    "model.ffn_hidden": 512,
    "model.moe.experts": 8,
    "model.moe.balance_loss": 0.02,
    "train.eval_steps": 0,
}


@pytest.mark.gpu
def test_experts_in_either_fp8_recipe_end_within_a_percent_of_bf16(tmp_path, english):
    settings = MODEL | EXPERTS | {"data.paths": [str(english)], "train.steps": 1000}
    options = {"bf16": {}} | {
        name: {"train.precision": "fp8", "train.fp8_recipe": name} for name in ("delayed", "blockwise")
    }
    final = {
        name: statistics.mean(train(tmp_path / name, settings | option, device="cuda").column("loss")[-100:])
        for name, option in options.items()
    }
    print("mean loss of the last 100 steps:", final)
    assert final == pytest.approx(dict.fromkeys(final, final["bf16"]), rel=0.01)


@pytest.mark.gpu
def test_experts_across_ranks_repeat_bit_for_bit(tmp_path, english):
    settings = (
        MODEL | EXPERTS | {"data.paths": [str(english)], "model.layers": 2, "train.deterministic": True}
    )
    settings |= {
        "train.steps": 5,
        "train.micro_batch": 4,
        "optimizer.warmup_steps": 0,
        "cluster.gpus_per_node": 4,
    }
    settings |= {"parallel.expert": 4, "parallel.expert_dispatch": "overlapped"}
    first, second = (
        train(tmp_path / name, settings, "--local", "--share-gpu", device="cuda")
        for name in ("first", "second")
    )
    assert max(first.column("expert_rank_load_max")) > 1.25
    assert first.column("loss") == second.column("loss")
    assert first.column("grad_norm") == second.column("grad_norm")


def imbalance(ours):
    """The busiest expert's load over an even share, in the last steps."""
    return statistics.mean(ours.column("expert_load_max")[-20:])


@pytest.mark.gpu
def test_the_balancing_loss_evens_out_the_load(tmp_path, english):
    settings = MODEL | {
        "data.paths": [str(english)],
        "train.eval_steps": 0,
        "model.ffn_hidden": 512,
        "model.moe.experts": 8,
    }
    free = train(tmp_path / "free", settings, device="cuda")
    balanced = train(tmp_path / "balanced", settings | {"model.moe.balance_loss": 0.05}, device="cuda")
    entropy = json.loads(run("mdata", "inspect", english, "--json").stdout)["unigram_entropy"]
    for name, ours in [("without", free), ("with", balanced)]:
        loss = statistics.mean(ours.column("loss")[-20:])
        print(
            f"{name} the balancing loss: loss {loss:.3f}, busiest expert {imbalance(ours):.2f}x an even share"
        )
        assert "fallback" not in ours.output
        assert loss < entropy / 2
    assert imbalance(balanced) - 1 < (imbalance(free) - 1) / 2
