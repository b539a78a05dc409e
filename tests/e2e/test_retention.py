"""When a run saves, what stays, and when it ends rather than waste its steps."""

import ctypes
import ctypes.util
import os
import resource
import struct
import subprocess

import pytest

from support.checkpoints import manifest_of, path_of, published
from support.product import TINY_LLAMA, compile_plan, read_metrics, run, train

SAVING = TINY_LLAMA | {"checkpoint.dir": "saves", "checkpoint.interval": 2, "checkpoint.keep": 1}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mrun(folder, settings, status=0, **options):
    plan = compile_plan(folder, settings)
    return run("mrun", plan, "--device", "cpu", "--local", "--metrics", "m.jsonl", status=status, **options)


def records_with(field):
    return [record for record in read_metrics("m.jsonl") if field in record]


def test_a_finished_runs_last_checkpoint_and_those_of_keep_every_stay_for_good(tmp_path):
    train(tmp_path, SAVING | {"train.steps": 7, "checkpoint.keep_every": 3})
    assert published(tmp_path / "saves") == [3, 6, 7]
    train(tmp_path, SAVING | {"train.steps": 20}, "--stop-after", 13)
    assert published(tmp_path / "saves") == [3, 6, 7, 13]


def test_the_best_checkpoint_before_a_blow_up_stays(tmp_path):
    settings = SAVING | {"train.steps": 1000, "optimizer.schedule": "constant", "checkpoint.keep": 2}
    train(tmp_path, settings, "--stop-after", 4)
    losses = train(tmp_path, settings | {"optimizer.lr": 3}, "--stop-after", 12).column("loss")
    assert min(losses[5::2]) > 2 * losses[3]
    best = 2 if losses[1] < losses[3] else 4
    assert published(tmp_path / "saves") == [best, 10, 12]


@pytest.mark.parametrize("ranks", [1, 2])
def test_timed_saves_push_out_only_each_other(tmp_path, ranks):
    settings = SAVING | {"train.steps": 10**4, "checkpoint.interval": 10**4, "checkpoint.keep": 2}
    settings |= {"cluster.gpus_per_node": ranks}
    train(tmp_path, settings, "--local", "--stop-after", 1)
    for stop in (4, 7):
        # Each job's first step is due, and later ones are if the last save has ended.
        train(
            tmp_path,
            settings | {"checkpoint.minutes": 1e-9, "checkpoint.keep": 3},
            "--local",
            "--stop-after",
            stop,
        )
    steps = published(tmp_path / "saves")
    timed = [step for step in steps if manifest_of(path_of(tmp_path / "saves", step))["retention"]["timed"]]
    assert timed in ([5], [6])
    assert steps == [1, 4, *timed, 7]


def test_a_disk_too_small_for_the_saves_is_found_before_the_first_step(tmp_path):
    settings = SAVING | {"model.vocab": 200_000, "train.steps": 10**7, "checkpoint.keep": 10**6}
    assert "for 1000002 checkpoints of 146.7 MiB" in mrun(tmp_path, settings, status=1).stderr
    assert records_with("loss") == []


def test_a_run_ends_when_the_next_checkpoint_would_not_fit(tmp_path):
    (tmp_path / "saves").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1200k", "none", "saves"]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        pytest.skip("needs root, for a small file system")
    try:
        errors = mrun(tmp_path, SAVING | {"train.steps": 100, "checkpoint.keep": 0}, status=1).stderr
        assert "that are to stay for good" in errors
        assert "and the next checkpoint needs" in errors
        assert "was not saved" not in errors
        assert len(records_with("loss")) <= published(tmp_path / "saves")[-1] + 2
    finally:
        subprocess.run(["umount", "saves"], check=True)


def test_after_a_job_that_could_not_save_the_next_tries_at_once(tmp_path):
    def quota():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    mrun(tmp_path, SAVING, status=1, preexec_fn=quota)
    settings = SAVING | {"train.steps": 40, "checkpoint.interval": 40}
    assert "error: step 1 was not saved" in mrun(tmp_path, settings, status=1, preexec_fn=quota).stderr
    mrun(tmp_path, settings)
    assert sorted(os.listdir("saves")) == ["lock", "step-00000001", "step-00000040"]


@pytest.mark.parametrize(
    "scale", [{"fixed": 1e20}, {"initial": 2.0**60, "minimum": 2.0**55, "hysteresis": 1}]
)
def test_a_run_that_only_overflows_ends(tmp_path, scale):
    settings = SAVING | {"train.precision": "fp16", "train.steps": 100, "checkpoint.interval": 100}
    train(tmp_path, settings | {"optimizer.loss_scale.fixed": 128}, "--stop-after", 2)
    settings |= {f"optimizer.loss_scale.{key}": value for key, value in scale.items()}
    # The count goes on from job to job.
    train(tmp_path, settings, "--stop-after", 10)
    assert "stopped learning: up to step 22, the gradient overflowed 20" in mrun(tmp_path, settings, 1).stderr


def test_a_scale_that_is_still_falling_is_no_cause_to_end(tmp_path):
    settings = {"train.precision": "fp16", "train.steps": 60, "optimizer.loss_scale.initial": 2.0**50}
    skipped = train(tmp_path, TINY_LLAMA | settings).column("skipped")
    assert all(skipped[:25])
    assert not skipped[-1]


def with_shorter_trial(plan):
    """Its 600 s become a nanosecond, and its hash follows."""
    field = b"\x71"
    data = plan.read_bytes()
    assert data.count(field + struct.pack("<d", 600)) == 1
    data = data.replace(field + struct.pack("<d", 600), field + struct.pack("<d", 1e-9))
    body = data[next(end for end in range(19, 24) if data[end] < 128) + 1 :]
    xxh64 = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH64
    xxh64.restype, xxh64.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
    plan.write_bytes(data[:10] + struct.pack("<Q", xxh64(body, len(body), 0)) + data[18:])
    return plan


@pytest.mark.parametrize("settings", [{}, {"cluster.gpus_per_node": 2, "checkpoint.dir": "saves"}])
def test_a_trial_ends_by_itself_with_status_0(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("MRUN_RESUME_MARK", "mark")
    plan = with_shorter_trial(compile_plan(tmp_path, TINY_LLAMA | settings | {"train.steps": 10**10}))
    assert "because it is a trial on random tokens" in run("mrun", plan, "--device", "cpu", "--local").stdout
    assert not (tmp_path / "mark").exists()
