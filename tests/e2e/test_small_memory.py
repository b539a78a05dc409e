"""bf16 for the optimizer's state, the gradients and the weights themselves."""

import numpy as np
import pytest

from support.product import GPT2_BLOCK, SMALL_MEMORY, TINY_LLAMA, assert_close, explain, run, train

BF16 = TINY_LLAMA | {"train.precision": "bf16", "model.hidden": 64, "model.ffn_hidden": 96}


def memory(*keys):
    return explain("llama2-7b", *(f"--set={key}={str(SMALL_MEMORY[key]).lower()}" for key in keys))["memory"]


def test_each_option_saves_what_the_manual_says():
    plain = memory()
    for key, left in (("optimizer.state_precision", 6), ("optimizer.master_weights", 8)):
        assert memory(key)["optimizer_bytes"] == pytest.approx(plain["optimizer_bytes"] * left / 10, rel=1e-3)
    embedding = 32000 * 4096
    narrow = memory("optimizer.gradient_precision")["gradient_bytes"]
    assert narrow == pytest.approx(plain["gradient_bytes"] / 2 + 2 * embedding, rel=1e-3)


def test_they_need_bf16():
    result = run(
        "mplan", "check", "llama2-7b", "--set=train.precision=fp16", "--set=optimizer.master_weights=false"
    )
    assert "no-effect" in result.stderr


def test_updates_below_the_weights_precision_add_up(tmp_path, device):
    # A gain of 1 has neighbours 1/128 and 1/256 away, and each update is at most the rate.
    settings = BF16 | {"train.steps": 40, "optimizer.lr": 5e-4, "optimizer.schedule": "constant"}
    moves = {}
    for name, options in [("exact", {}), ("small", SMALL_MEMORY)]:
        ours = train(tmp_path / name, settings | options, device=device, dump=True)
        before, after = ours.tensors("weights", 0), ours.tensors("weights", 40)
        moves[name] = np.concatenate([(after[key] - before[key]).ravel() for key in before if "norm" in key])
    # The noise has no bias, so the one set of moves follows the other with a slope of 1.
    slope = moves["small"] @ moves["exact"] / (moves["exact"] @ moves["exact"])
    assert slope == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (GPT2_BLOCK, {"parallel.pipeline": 2, "parallel.distributed_optimizer": False}),
        ({}, {"parallel.tensor": 2, "parallel.tensor_overlap": True}),
    ],
)
def test_copies_stay_equal_and_gradients_are_right(tmp_path, model, layout):
    settings = BF16 | model | {"train.global_batch": 8, "cluster.gpus_per_node": 4} | layout
    small = train(tmp_path / "small", settings | SMALL_MEMORY, "--local", dump=True)
    exact = train(tmp_path / "exact", settings, "--local", dump=True)
    # Up to four roundings of 0.4% each.
    assert_close(small.tensors("gradients", 1), exact.tensors("gradients", 1), tolerance=1e-2)
    # Reading them checks that ranks which hold the same weight agree on it.
    assert small.tensors("weights", 3).keys() == exact.tensors("weights", 3).keys()
