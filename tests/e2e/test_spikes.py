"""Spikes of the loss and of the gradient, and steps that are skipped."""

import random
from array import array

import numpy as np
import pytest

from support.checkpoints import assert_identical, manifest_of, path_of, published
from support.corpus import write_dataset
from support.product import TINY_LLAMA, train

BASE = TINY_LLAMA | {
    "train.steps": 6,
    "train.deterministic": True,
    "optimizer.lr": 1e-2,
    "checkpoint.dir": "saves",
}
STEPS, BATCH = 80, 4


def train_in(folder, settings, *arguments, **options):
    return train(folder, settings, "--local", *arguments, cwd=folder, **options)


@pytest.mark.parametrize(
    "change", [{}, {"cluster.gpus_per_node": 2, "parallel.pipeline": 2}, {"train.precision": "fp16"}], ids=str
)
def test_a_skipped_step_consumes_its_batch_and_changes_nothing(tmp_path, change):
    settings = BASE | change | {"optimizer.lr": 0}
    settings["optimizer.loss_scale.initial"] = 1 if "train.precision" in change else None
    plain = train_in(tmp_path / "plain", settings)
    ours = train_in(tmp_path / "ours", settings | {"train.skip_steps": [4, 1, 3, 6]})
    # The weights stand still, so each loss tells which batch was read.
    assert ours.column("loss") == [None, plain.column("loss")[1], None, None, plain.column("loss")[4], None]
    assert ours.column("skipped") == [True, False, True, True, False, True]
    assert ours.column("consumed_tokens") == plain.column("consumed_tokens")
    assert manifest_of(path_of(ours.folder / "saves"))["position"]["updates"] == 2


def test_a_skipped_step_moves_neither_the_weights_nor_the_rate(tmp_path):
    plain = train_in(tmp_path / "plain", BASE)
    ours = train_in(tmp_path / "ours", BASE | {"train.skip_steps": [3]}, dump=True)
    np.testing.assert_equal(ours.tensors("weights", 3), ours.tensors("weights", 2))
    assert ours.column("lr") == [plain.column("lr")[index] for index in (0, 1, 2, 2, 3, 4)]


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resume_around_skipped_steps_is_the_unbroken_run(tmp_path, stop):
    settings = BASE | {"train.skip_steps": [3, 4]}
    train_in(tmp_path / "whole", settings)
    train_in(tmp_path / "ours", settings, "--stop-after", stop)
    assert "too late" not in train_in(tmp_path / "ours", settings).output
    assert_identical(tmp_path / "ours/saves", tmp_path / "whole/saves")


def test_a_skip_behind_the_checkpoint_is_pointed_out(tmp_path):
    train_in(tmp_path, BASE, "--stop-after", 3)
    assert "too late for 2, 3, which" in train_in(tmp_path, BASE | {"train.skip_steps": [2, 3, 4]}).output


def test_skipped_steps_do_not_push_out_the_checkpoint_before_a_blow_up(tmp_path):
    settings = BASE | {"train.steps": 40, "checkpoint.interval": 2, "checkpoint.keep": 2}
    train_in(tmp_path, settings, "--stop-after", 2)
    train_in(tmp_path, settings | {"optimizer.lr": 1}, "--stop-after", 10)
    train_in(tmp_path, settings | {"optimizer.lr": 1, "train.skip_steps": [11, 12]}, "--stop-after", 12)
    assert published(tmp_path / "saves") == [2, 10, 12]


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """Easy text, with noise in the place of all that step 60 reads. Also each id's dataset and document."""
    folder = tmp_path_factory.mktemp("spiky")
    paths = [folder / "a", folder / "b"]
    ids = [write_dataset(path, 10_000 * k, 400, k) for k, path in enumerate(paths)]
    settings = BASE | {
        "train.steps": STEPS,
        "train.eval_steps": 0,
        "model.vocab": 20_000,
        "optimizer.schedule": "constant",
        "data.paths": list(map(str, paths)),
        "data.weights": [1, 1],
        "data.order": "cyclic",
    }
    read = train_in(folder / "order", settings, "--stop-after", 1).samples("train", 60 * BATCH)[-BATCH:]
    noisy, draw, expected = set(read[:, 1:-1].ravel()), random.Random(0), []
    for path, own in zip(paths, ids, strict=True):
        tokens = [draw.randrange(4, 101) if token in noisy else draw.randrange(4) for token in own]
        path.with_suffix(".bin").write_bytes(array("H", tokens).tobytes())
        ends = np.cumsum(np.fromfile(path.with_suffix(".idx"), np.int32, 400, offset=34))
        samples = np.array([sample for sample in read if sample[0] in own])
        if len(samples):
            documents = np.unique(np.searchsorted(ends, samples - own.start, side="right")).tolist()
            expected.append({"path": str(path), "samples": len(samples), "documents": documents})
    return settings | {"model.vocab": 101}, expected


def test_a_spike_is_reported_with_its_documents(tmp_path, spiky):
    settings, datasets = spiky
    ours = train_in(tmp_path, settings | {"cluster.gpus_per_node": 2})
    [record] = [record for record in ours.steps if "spike" in record]
    assert (record["step"], record["spike"]["first_sample"]) == (60, 59 * BATCH)
    assert record["spike"]["datasets"] == datasets
    assert not record["skipped"]
    assert f"spike at step 60: the loss is {record['loss']:.4f}" in ours.output
    assert f"of {datasets[0]['path']}, from documents {datasets[0]['documents'][0]}" in ours.output
    again = train_in(tmp_path / "again", settings | {"train.skip_steps": [60]})
    assert "spike at step" not in again.output


def test_a_gradient_far_above_its_range_is_skipped_also_after_a_resume(tmp_path, spiky, device):
    settings = spiky[0] | {"optimizer.skip_sigmas": 3}
    whole = train_in(tmp_path / "whole", settings, device=device, dump=True)
    assert [record["step"] for record in whole.steps if record["skipped"]] == [60]
    assert "and the step was skipped" in whole.output
    np.testing.assert_equal(whole.tensors("weights", 60), whole.tensors("weights", 59))
    train_in(tmp_path / "ours", settings, "--stop-after", 58, device=device)
    train_in(tmp_path / "ours", settings, device=device)
    assert_identical(tmp_path / "ours/saves", tmp_path / "whole/saves")


def test_a_lasting_rise_of_the_gradient_costs_eight_steps(tmp_path):
    settings = BASE | {"train.steps": 60, "optimizer.skip_sigmas": 6, "optimizer.lr": 0}
    train_in(tmp_path, settings | {"train.global_batch": 64, "train.micro_batch": 64}, "--stop-after", 30)
    ours = train_in(tmp_path, settings)
    assert [record["step"] for record in ours.steps if record["skipped"]] == list(range(31, 39))
