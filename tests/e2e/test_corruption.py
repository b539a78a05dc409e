"""Silent corruption is caught, named, and kept out of the checkpoints. A preloaded library causes it."""

import os
import re

import pytest

from support.checkpoints import assert_identical, published
from support.product import BIN, SMALL_MEMORY, TINY_LLAMA, compile_plan, explain, run, train

RUN = TINY_LLAMA | {
    "cluster.gpus_per_node": 2,
    "train.precision": "bf16",
    "train.deterministic": True,
    "train.steps": 7,
    "checkpoint.dir": "saves",
    "checkpoint.interval": 2,
    "checkpoint.keep": 1,
}
FSDP = {"parallel.fsdp": True}
FP16 = {"train.precision": "fp16", "optimizer.loss_scale.initial": 128}
MRUN = ["plan.pb", "--local", "--device", "cpu"]


def damaged(folder, settings, *arguments, rank=1, watched, count, target, byte=0, status=0):
    """`target` flips when `count` messages have arrived in `watched`. Without one, the products go wrong."""
    plan = compile_plan(folder, settings)
    buffers = {}
    for offset, size, name in re.findall(
        r"(?m)^ +(\d+) +(\d+) \w+ +(\S+)$", run("mplan", "dump", plan).stdout
    ):
        buffers.setdefault(name, (int(offset), int(offset) + int(size)))
    flipped = buffers[target][0] + byte if target else -1
    numbers = [rank, explain(plan)["memory"]["arena_bytes"], *buffers[watched], count, flipped]
    library = BIN.parent / "tests/lib/libcorrupt_rank.so"
    environment = os.environ | {"LD_PRELOAD": str(library), "CORRUPT_RANK": " ".join(map(str, numbers))}
    return run("mrun", *MRUN, *arguments, cwd=folder, env=environment, status=status)


def assert_recovers(folder, settings, finding, step, **damage):
    result = damaged(folder, settings, "--restarts", 1, **damage)
    [(rank, line)] = set(re.findall(r"rank (\d)[^\n]*(silent corruption.*)", result.stderr))
    assert int(rank) == damage.get("rank", 1)
    assert f"at step {step} " in line
    assert finding in line
    assert f"after step {(step - 1) // 2 * 2}," in result.stdout
    train(folder / "clean", settings, "--local", cwd=folder / "clean")
    assert_identical(folder / "saves", folder / "clean/saves")


# Each step ends with one message into `checksums`. Step 4 is saved, so its damage must be found before that.
@pytest.mark.parametrize(
    ("settings", "target", "finding", "after", "step"),
    [
        ({}, "master", "the master weights changed", 3, 4),
        ({}, "master", "the master weights changed", 4, 4),
        ({}, "mean", "`mean` changed", 6, 6),
        ({}, "variance", "`variance` changed", 5, 6),
        (FSDP, "master", "the master weights changed", 3, 4),
        (FSDP, "variance", "`variance` changed", 4, 4),
        (FSDP, "weights", "the master weights changed", 4, 4),
        (FSDP | FP16, "weights", "differ from their master copy", 4, 5),
        (SMALL_MEMORY, "mean", "`mean` changed", 3, 4),
        ({"optimizer.kind": "muon", "optimizer.qk_clip": 1e-3}, "master", "the master weights changed", 3, 4),
    ],
)
def test_a_flipped_bit_in_the_state_is_named_and_undone(tmp_path, settings, target, finding, after, step):
    assert_recovers(
        tmp_path, RUN | settings, finding, step, watched="checksums", count=after, target=f"bucket.0.{target}"
    )


@pytest.mark.parametrize(
    ("settings", "name", "rank", "finding"),
    [
        ({}, "weights", 0, "the master weights changed"),
        (FP16, "weights", 0, "differ from their master copy"),
        ({}, "weights", 1, "the weights that it gathered"),
        (FSDP, "whole_weights", 1, "the weights that it gathered"),
    ],
)
def test_a_flipped_bit_in_gathered_weights_names_the_rank_that_holds_it(
    tmp_path, settings, name, rank, finding
):
    """The byte is in rank 0's shard."""
    buffer = f"bucket.0.{name}"
    assert_recovers(tmp_path, RUN | settings, finding, 4, rank=rank, watched=buffer, count=4, target=buffer)


@pytest.mark.parametrize(
    ("settings", "watched", "finding"),
    [
        ({"train.precision": "fp32"}, "weights", "the master weights changed"),
        (FSDP | {"train.precision": "fp32"}, "whole_weights", "the master weights changed"),
        ({"parallel.distributed_optimizer": False}, "gradients", "the master weights changed"),
        (FP16 | {"parallel.distributed_optimizer": False}, "gradients", "differ from their master copy"),
    ],
)
def test_weights_that_flip_late_in_a_step_name_their_owner_alone(tmp_path, settings, watched, finding):
    damage = {"watched": f"bucket.0.{watched}", "count": 4, "target": "bucket.0.weights"}
    assert_recovers(tmp_path, RUN | settings, finding, 4, rank=0, **damage)


@pytest.mark.parametrize(
    "byte", [30, 40, 48, 62], ids=["decay_end", "trained_samples", "updates", "loss_scale"]
)
def test_a_flipped_scalar_is_named_and_undone(tmp_path, byte):
    damage = {"watched": "checksums", "count": 3, "target": "state", "byte": byte}
    assert_recovers(tmp_path, RUN, "the counts, the rate or the loss scale", 3, **damage)


def test_a_kernel_that_gives_wrong_sums_is_named_and_undone(tmp_path):
    assert_recovers(tmp_path, RUN, "whose answer is known", 4, watched="checksums", count=3, target=None)


def test_a_flipped_frozen_weight_is_found(tmp_path):
    settings = RUN | {"optimizer.frozen": ["final_norm.weight"]}
    assert_recovers(
        tmp_path,
        settings,
        "the frozen weights changed",
        4,
        watched="checksums",
        count=3,
        target="bucket.0.weights",
    )


def test_fsdp_checks_later_micro_batches_only_if_asked(tmp_path):
    settings = RUN | FSDP | {"train.micro_batch": 1}
    damage = {"watched": "bucket.0.whole_weights", "count": 8, "target": "bucket.0.whole_weights"}
    assert "corruption" not in damaged(tmp_path / "first", settings, **damage).stderr
    assert_recovers(
        tmp_path / "all", settings | {"parallel.check_every_gather": True}, "that it gathered", 4, **damage
    )


def test_without_restarts_the_run_ends_with_its_last_good_checkpoint(tmp_path):
    damaged(tmp_path, RUN, watched="checksums", count=4, target="bucket.0.master", status=1)
    assert published(tmp_path / "saves") == [2]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_checks_change_no_bit(tmp_path, device, precision):
    """fp16 starts with steps that overflow and are skipped."""
    settings = RUN | {"cluster.gpus_per_node": 1, "train.precision": precision, "train.steps": 24}
    for name, checks in (("with", True), ("without", False)):
        train(
            tmp_path / name,
            settings | {"train.corruption_checks": checks},
            device=device,
            cwd=tmp_path / name,
        )
    assert_identical(tmp_path / "with/saves", tmp_path / "without/saves")


@pytest.mark.gpu
def test_a_gpu_that_multiplies_wrongly_saves_nothing(tmp_path):
    plan = compile_plan(tmp_path, RUN | {"cluster.gpus_per_node": 1})
    fault = {"LD_PRELOAD": str(BIN.parent / "tests/lib/libplanted_faults.so"), "PLANTED_FAULTS": "cublas"}
    result = run("mrun", plan, "--device", "cuda", cwd=tmp_path, env=os.environ | fault, status=1)
    assert re.search("silent corruption at step 1 .*whose answer is known", result.stderr)
    assert published(tmp_path / "saves") == []
