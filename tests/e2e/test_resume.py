"""A run that stops and resumes is the run that never stopped."""

import shutil

import numpy as np
import pytest

from support.checkpoints import assert_identical, manifest_of, path_of, published, tensors_of
from support.product import GPT2_BLOCK, SMALL_MEMORY, TINY_LLAMA, assert_close, compile_plan, run, train

SAVING = TINY_LLAMA | {
    "model.hidden_dropout": 0.1,
    "train.steps": 8,
    "train.deterministic": True,
    "train.eval_steps": 1,
    "train.eval_interval": 3,
    "optimizer.lr": 1e-2,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 2,
    "checkpoint.dir": "saves",
}
RAMP_UP = {
    "train.global_batch": 8,
    "train.ramp_up.start": 2,
    "train.ramp_up.increment": 2,
    "train.ramp_up.samples": 24,
}
# The scale falls through overflows, and then keeps growing into new ones.
FP16 = {
    "train.precision": "fp16",
    "train.steps": 14,
    "optimizer.loss_scale.initial": 2**21,
    "optimizer.loss_scale.window": 2,
}
CASES = {
    "bf16": (GPT2_BLOCK | {"train.precision": "bf16", "model.attention_dropout": 0.1}, [3, 4]),
    "small-memory": (SMALL_MEMORY | {"train.precision": "bf16"}, [4]),
    "muon": (
        SMALL_MEMORY
        | {
            "train.precision": "fp8",
            "optimizer.kind": "muon",
            "optimizer.frozen": ["embedding.*", "layers.0.attention_norm.*"],
        },
        [4],
    ),
    "fp8": ({"train.precision": "fp8"}, [1, 5]),
    "fp16-ramp-up": (FP16 | RAMP_UP, [1, 6, 9]),
    "experts": ({"train.precision": "bf16", "model.moe.experts": 4, "model.moe.balance_loss": 0.1}, [5]),
}


def train_in(folder, settings, *arguments, **options):
    return train(folder, settings, *arguments, cwd=folder, **options)


def without_times(records):
    measured = {"step_seconds", "tokens_per_s", "mfu", "device_bytes", "expert_tokens"}
    return [{key: value for key, value in record.items() if key not in measured} for record in records]


@pytest.mark.parametrize("case", CASES)
def test_stop_and_resume_is_the_unbroken_run_bit_for_bit(tmp_path, device, case):
    settings, stops = SAVING | CASES[case][0], CASES[case][1]
    unbroken = train_in(tmp_path / "unbroken", settings, device=device)
    for stop in stops:
        train_in(tmp_path / "broken", settings, "--stop-after", stop, device=device)
    broken = train_in(tmp_path / "broken", settings, device=device)

    assert f"resuming from saves/step-{stops[-1]:08}" in broken.output
    assert without_times(broken.steps) == without_times(unbroken.steps)
    assert broken.evaluations == unbroken.evaluations
    assert_identical(tmp_path / "broken/saves", tmp_path / "unbroken/saves")
    if "fp16" in case:
        skipped = unbroken.column("skipped")
        assert skipped[0]
        assert not all(skipped[:9])
        assert len({unbroken.steps[stop - 1]["batch"] for stop in stops}) == len(stops)


LAYOUTS = {
    "gpt2": (
        GPT2_BLOCK,
        [
            (4, {"tensor": 2, "pipeline": 2}),
            (3, {"pipeline": 3, "stage_layers": [1, 2, 1]}),
            (4, {"optimizer_instances": 2, "bucket_elements": 3000}),
            (4, {"fsdp": True, "pipeline": 2, "bucket_elements": 3000}),
            (2, {"pipeline": 2, "schedule": "zb-v", "optimizer.offload": True}),
            (2, {"fsdp": True, "optimizer.offload": True, "bucket_elements": 3000}),
            (4, {"tensor": 2, "sequence": False, "distributed_optimizer": False}),
            (1, {}),
        ],
    ),
    "muon": (
        {"model.moe.experts": 4, "optimizer.kind": "muon", "optimizer.frozen": ["embedding.*", "layers.0.*"]},
        [
            (4, {"tensor": 2, "expert": 2}),
            (1, {}),
            (4, {"fsdp": True, "pipeline": 2}),
            (2, {"optimizer.offload": True}),
        ],
    ),
    "few-kv-heads": (
        {"model.kv_heads": 2, "model.qkv_bias": True},
        [(1, {}), (4, {"tensor": 4}), (4, {"context": 2, "pipeline": 2, "virtual_stages": 2}), (2, {})],
    ),
    "experts": (
        {"model.moe.experts": 4, "model.moe.balance_loss": 0.1},
        [
            (4, {"expert": 4}),
            (4, {"tensor": 2, "expert": 2}),
            (1, {}),
            (4, {"tensor": 2, "expert": 2, "expert_tensor": 1}),
            (4, {"fsdp": True, "expert": 2}),
            (2, {"distributed_optimizer": False}),
        ],
    ),
}


@pytest.mark.parametrize("model", LAYOUTS)
def test_each_step_may_have_another_layout(tmp_path, model):
    shape, layouts = LAYOUTS[model]
    settings = SAVING | shape | {"model.layers": 4, "train.global_batch": 8, "optimizer.epsilon": 1e-4}
    settings |= {"train.steps": len(layouts), "checkpoint.interval": 1, "checkpoint.keep": 0}
    unbroken = train_in(tmp_path / "unbroken", settings, dump=True)
    for step, (gpus, keys) in enumerate(layouts, start=1):
        layout = {"cluster.gpus_per_node": gpus} | {
            k if "." in k else f"parallel.{k}": v for k, v in keys.items()
        }
        moved = train_in(tmp_path / "moved", settings | layout, "--local", "--stop-after", step)
        ours, expected = (path_of(tmp_path / side / "saves", step) for side in ("moved", "unbroken"))
        assert_close(tensors_of(ours), unbroken.tensors("weights", step))
        for role in ("mean", "variance", "momentum"):
            assert_close(tensors_of(ours, role), tensors_of(expected, role))
    assert moved.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-4)
    assert f"changed cluster.gpus_per_node: {layouts[-2][0]} -> {layouts[-1][0]}" in moved.output


@pytest.mark.parametrize("precision", ["fp8", "fp16"])
def test_offload_changes_no_bit_and_may_come_and_go(tmp_path, device, precision):
    settings = SAVING | {"train.precision": precision, "train.steps": 6, "train.deterministic": True}
    if precision == "fp16":
        settings["optimizer.loss_scale.initial"] = 2**20
    # Offload makes small buckets, and the norm's rounding follows them.
    settings |= {"cluster.gpus_per_node": 2, "parallel.bucket_elements": 3000}
    arguments = ["--local", "--share-gpu"] if device == "cuda" else ["--local"]
    offload = {"optimizer.offload": True, "train.offload_activations": True}
    plain = train_in(tmp_path / "plain", settings, *arguments, device=device)
    for stop, keys in ((2, offload), (3, {}), (6, offload)):
        moved = train_in(tmp_path / "moved", settings | keys, *arguments, "--stop-after", stop, device=device)
    assert "of pinned host memory" in moved.output
    assert without_times(moved.steps) == without_times(plain.steps)
    for role in ("weights", "mean", "variance"):
        np.testing.assert_equal(
            *(tensors_of(path_of(tmp_path / side / "saves", 6), role) for side in ("moved", "plain"))
        )


def test_sharded_16_bit_weights_resume_bit_for_bit(tmp_path, device):
    settings = SAVING | GPT2_BLOCK | {"train.precision": "bf16", "train.steps": 3}
    settings |= {"cluster.gpus_per_node": 4, "parallel.tensor": 2}
    arguments = ["--local", "--share-gpu"] if device == "cuda" else ["--local"]
    train_in(tmp_path / "unbroken", settings | {"checkpoint.interval": 2}, *arguments, device=device)
    shutil.copytree(path_of(tmp_path / "unbroken/saves", 2), path_of(tmp_path / "broken/saves", 2))
    train_in(tmp_path / "broken", settings, *arguments, device=device)
    assert_identical(tmp_path / "broken/saves", tmp_path / "unbroken/saves")


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halfway")
    train_in(folder, SAVING, "--stop-after", 4)
    return folder / "saves"


@pytest.fixture
def folder(tmp_path, halfway):
    shutil.copytree(halfway, tmp_path / "saves")
    return tmp_path


def mrun(folder, settings, status=0):
    return run("mrun", compile_plan(folder, settings), "--device", "cpu", cwd=folder, status=status)


def test_the_rate_is_the_new_plans(folder):
    settings = SAVING | {"optimizer.lr": 0.5e-2, "train.steps": 10, "train.global_batch": 6}
    resumed = train_in(folder, settings)
    assert "changed optimizer.lr: 0.01 -> 0.005\n" in resumed.output
    assert "changed train.steps: 8 -> 10\n" in resumed.output
    assert resumed.column("lr") == train_in(folder / "fresh", settings).column("lr")[4:]
    assert resumed.column("consumed_samples") == [16 + 6 * done for done in range(1, 7)]


def test_a_run_of_so_many_samples_ends_there_with_any_batch(folder):
    resumed = train_in(folder, SAVING | {"train.steps": None, "train.samples": 32, "train.global_batch": 2})
    assert resumed.column("step") == list(range(5, 13))
    assert resumed.steps[-1]["consumed_samples"] == 32
    assert "step 12/12" in resumed.output


def test_a_run_of_so_many_steps_ends_there_with_a_smaller_batch(folder):
    resumed = train_in(folder, SAVING | {"train.global_batch": 2})
    assert resumed.column("consumed_samples") == [18, 20, 22, 24]


def test_a_finished_run_does_nothing(folder):
    mrun(folder, SAVING)
    assert "nothing is left to train" in mrun(folder, SAVING).stdout
    assert published(folder / "saves") == [4, 8]


def test_the_precision_may_change(folder):
    resumed = train_in(folder, SAVING | {"train.precision": "fp16", "optimizer.loss_scale.initial": 64})
    assert resumed.column("loss_scale") == [64] * 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.ffn_hidden": 64}, "`model.ffn_hidden` is 48 there and 64 in the plan"),
        ({"model.heads": 2}, "`model.heads` is 4 there and 2 in the plan"),
        ({"model.rope_base": 5e5}, "`model.rope_base` is 10000.0 there and 500000.0 in the plan"),
        ({"model.moe.experts": 2}, "experts"),
        ({"model.window": 4}, "`model.window` is 0 there and 4 in the plan"),
        ({"model.qk_norm": True}, "`model.qk_norm` is false there and true in the plan"),
        ({"model.rope_fraction": 0.5}, "`model.rope_fraction` is 1.0 there and 0.5 in the plan"),
    ],
)
def test_a_different_model_is_refused(folder, change, cause):
    errors = mrun(folder, SAVING | change, status=1).stderr
    assert "saves/step-00000004 holds a different model" in errors
    assert cause in errors
    assert published(folder / "saves") == [4]


def test_fine_tuning_takes_only_the_weights(folder):
    settings = SAVING | {"checkpoint.dir": "tuned", "checkpoint.init_from": "saves", "model.seq_length": 32}
    tuned = train_in(folder, settings | {"cluster.gpus_per_node": 2}, "--local", "--stop-after", 1, dump=True)
    np.testing.assert_equal(tuned.tensors("weights", 0), tensors_of(path_of(folder / "saves")))
    assert (tuned.steps[0]["step"], tuned.steps[0]["lr"]) == (1, 0)
    assert_close(tensors_of(path_of(folder / "tuned"), "mean"), clipped_first_moment(tuned))

    # Its own checkpoints come first from now on.
    origin = str(path_of(folder / "saves"))
    shutil.rmtree(folder / "saves")
    assert "resuming from tuned/step-00000001" in train_in(folder, settings).output
    assert manifest_of(path_of(folder / "tuned"))["origin"] == origin


def clipped_first_moment(first):
    scale = 0.1 * min(1, 1 / first.steps[0]["grad_norm"])
    return {name: scale * gradient for name, gradient in first.tensors("gradients", 1).items()}


def test_fine_tuning_may_stretch_the_positions_but_not_change_the_heads(folder):
    settings = SAVING | {"checkpoint.dir": None, "checkpoint.init_from": "saves/step-00000004"}
    assert "model.rope_base: 10000.0 -> 50000.0" in mrun(folder, settings | {"model.rope_base": 5e4}).stderr
    assert "a different model" in mrun(folder, settings | {"model.heads": 2}, status=1).stderr


def test_a_mistyped_start_is_an_error(tmp_path):
    errors = mrun(tmp_path, SAVING | {"checkpoint.init_from": "mistyped"}, status=1).stderr
    assert "`checkpoint.init_from`: mistyped does not exist" in errors
