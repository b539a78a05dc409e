"""What Muon and parameter groups cost, what they refuse, and the norms of their updates."""

import numpy as np
import pytest

from support.product import TINY_LLAMA, explain, run, sets, train, write_config

ONE_GPU = {"model.layers": 4, "cluster.nodes": 1, "cluster.gpus_per_node": 1, "parallel.tensor": 1}
ONE_GPU |= {"parallel.pipeline": 1, "train.global_batch": 8, "train.recompute": "none"}
MUON = {"optimizer.kind": "muon"}
LAYER = 4 * 4096**2 + 3 * 4096 * 11008
TABLE = 32000 * 4096


def predict(settings):
    return explain("llama2-7b", *sets(ONE_GPU | settings))


def test_muon_keeps_one_state_for_the_hidden_matrices():
    adamw, muon = predict({}), predict(MUON)
    assert adamw["memory"]["optimizer_bytes"] - muon["memory"]["optimizer_bytes"] == 4 * 4 * LAYER
    assert adamw["checkpoint_bytes"] - muon["checkpoint_bytes"] == 4 * 4 * LAYER


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"parallel.tensor": 4},
        {"parallel.distributed_optimizer": False},
        {"parallel.optimizer_instances": 2},
    ],
    ids=str,
)
def test_ranks_share_muons_iterations(layout):
    def seconds(settings):
        slow = {"cluster.gpu_tflops": 1, "model.layers": 8}
        return predict(MUON | slow | settings)["time"]["activities"]["optimizer"]

    assert seconds({"cluster.gpus_per_node": 8} | layout) == pytest.approx(seconds({}) / 8, rel=0.1)


def test_muons_scratch_memory_lies_over_a_pipelines_activations():
    # Muon has more buckets, and each has its checksums.
    pipeline = {"cluster.gpus_per_node": 2, "parallel.pipeline": 2, "train.corruption_checks": False}
    adamw, muon = (predict(pipeline | kind)["stages"][0]["activation_bytes"] for kind in ({}, MUON))
    assert muon == adamw


def test_frozen_weights_cost_no_gradient_state_or_backward_pass():
    whole, rest = predict({}), predict({"optimizer.frozen": ["embedding.*", "layers.[0,1].*"]})
    frozen = TABLE + 2 * (LAYER + 2 * 4096)
    saved = {key: whole["memory"][key] - rest["memory"][key] for key in whole["memory"]}
    assert (saved["weight_bytes"], saved["gradient_bytes"], saved["optimizer_bytes"]) == (
        0,
        4 * frozen,
        10 * frozen,
    )
    two_layers = predict({"model.layers": 2})
    assert rest["memory"]["kept_bytes"] == pytest.approx(two_layers["memory"]["kept_bytes"], rel=0.02)
    forward = (whole["flops_per_token"] - two_layers["flops_per_token"]) / 3
    assert rest["flops_per_token"] == pytest.approx(two_layers["flops_per_token"] + forward)


def test_a_frozen_stage_still_shows_its_layers():
    settings = {"cluster.gpus_per_node": 2, "parallel.pipeline": 2, "parallel.stage_layers": [2, 2]}
    report = predict(settings | {"optimizer.frozen": ["embedding.*", "layers.[0,1].*"]})
    assert report["layers"] == [[[0, 2]], [[2, 2]]]
    assert {work[0] for work in report["pipeline"][0]} == {"F"}


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (
            "frozen",
            ["embedding"],
            "matches no parameter's whole name. The names are embedding.weight, layers.*.",
        ),
        ("lr_factors", ["layers.2.*=2"], '"layers.2.*", which matches no parameter'),
        ("weight_decays", ["*.key.*=0"], "tells `layers.0.key.weight` from `layers.0.query.weight`"),
        ("muon.exclude", ["*.up.*"], "tells `layers.0.up.weight` from `layers.0.gate.weight`"),
        ("frozen", ["*"], "leaves nothing to train"),
        ("lr_factors", ["head.*"], "PATTERN=NUMBER"),
        ("lr_factors", ["head.*=-1"], "PATTERN=NUMBER"),
        ("frozen", ["head.*=0"], "with no `=`"),
        *(
            ("frozen", [f"layers.[{numbers}].*"], "layers.[0-3,10].*")
            for numbers in ("01", "1-0", "!0", "0,")
        ),
    ],
)
def test_a_pattern_that_cannot_be_followed_is_refused_at_its_line(tmp_path, key, value, words):
    settings = TINY_LLAMA | MUON | {f"optimizer.{key}": value}
    errors = run("mplan", "check", write_config(tmp_path, settings), status=1)
    assert f"run.toml:{len(settings)}:" in errors.stdout + errors.stderr
    assert words in errors.stdout + errors.stderr


@pytest.mark.parametrize("change", [MUON, {"optimizer.frozen": ["head.*"]}], ids=str)
def test_a_resume_does_not_drop_or_invent_state(tmp_path, change):
    settings = TINY_LLAMA | {"checkpoint.dir": "saves"}
    train(tmp_path, settings, "--stop-after", 1, cwd=tmp_path)
    run("mplan", "compile", write_config(tmp_path, settings | change), "-o", "next.pb", cwd=tmp_path)
    refusal = run("mrun", "next.pb", "--device", "cpu", cwd=tmp_path, status=1)
    assert "holds another optimizer's state" in refusal.stderr


def test_muon_skips_an_overflowing_step_whole(tmp_path):
    fp16 = {
        "train.precision": "fp16",
        "optimizer.loss_scale.initial": 2**21,
        "optimizer.loss_scale.hysteresis": 1,
    }
    ours = train(tmp_path, TINY_LLAMA | MUON | fp16 | {"train.steps": 8}, dump=True)
    for step, skipped in enumerate(ours.column("skipped"), start=1):
        before, after = (ours.tensors("weights", at)["layers.0.up.weight"] for at in (step - 1, step))
        assert (before == after).all() == skipped
        assert abs(after).max() < 1
    assert set(ours.column("skipped")) == {True, False}


@pytest.mark.parametrize(
    "settings",
    [
        {"train.precision": "bf16", "optimizer.lr_factors": ["layers.1.*=3"], "optimizer.weight_decay": 0.5},
        MUON | {"optimizer.frozen": ["embedding.*"], "optimizer.offload": True, "model.mtp.layers": 1},
    ],
    ids=["adamw", "muon"],
)
def test_each_layers_norms_are_those_of_its_tensors(tmp_path, device, settings):
    settings = TINY_LLAMA | settings | {"train.steps": 4, "log.norms_interval": 2, "optimizer.clip": 0.1}
    ours = train(tmp_path, settings | {"optimizer.lr": 1e-2}, device=device, dump=True)
    assert [record["step"] for record in ours.steps if "layer_grad_norms" in record] == [2, 4]
    gradients, before, after = (
        ours.tensors("gradients", 4),
        ours.tensors("weights", 3),
        ours.tensors("weights", 4),
    )
    rows = ["embedding.", "layers.0.", "layers.1.", ("final_norm.", "head.", "mtp.")]
    updates = {name: after[name] - before[name] for name in after}
    for kind, tensors in {"grad": gradients, "weight": before, "update": updates}.items():
        expected = [
            np.linalg.norm([np.linalg.norm(tensors[name]) for name in gradients if name.startswith(row)])
            for row in rows
        ]
        np.testing.assert_allclose(ours.steps[3][f"layer_{kind}_norms"], expected, rtol=1e-4, err_msg=kind)


@pytest.mark.parametrize(("numbers", "count"), [("0-11", 12), ("10-15", 6), ("12", 1), ("2, 9-10", 3)])
def test_a_bracket_lists_whole_numbers(numbers, count):
    settings = ONE_GPU | {"model.layers": 16, "optimizer.frozen": [f"layers.[{numbers}].*"]}
    report = run("mplan", "explain", "llama2-7b", *sets(settings)).stdout
    assert f"frozen  {count * (LAYER + 2 * 4096):,} parameters" in report
