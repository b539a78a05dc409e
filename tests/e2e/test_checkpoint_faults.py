"""Whatever happens to a job or its files, no published checkpoint is lost."""

import contextlib
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import time

import pytest

from support.checkpoints import assert_identical, path_of, published, tensors_of
from support.jobs import fails, is_gone, ranks_of, succeeds
from support.processes import wait_until
from support.product import TINY_LLAMA, compile_plan, read_metrics, run, train

SAVING = TINY_LLAMA | {"checkpoint.dir": "saves", "checkpoint.interval": 2, "train.steps": 6}
TWO = {"cluster.gpus_per_node": 2}
ENDLESS = {"train.steps": 10**6, "checkpoint.interval": 10**6}
SHARD = "rank-00001.safetensors"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, SAVING | TWO, "--local", cwd=folder)
    return folder / "saves"


@pytest.fixture
def saves(tmp_path, finished):
    return shutil.copytree(finished, tmp_path / "saves")


def mrun(folder, settings, status=0, **options):
    return run("mrun", compile_plan(folder, settings), "--device", "cpu", "--local", status=status, **options)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_only_the_newest_stay(tmp_path):
    (tmp_path / "saves/step-2-notes").mkdir(parents=True)
    trained = train(tmp_path, SAVING | {"train.steps": 7, "checkpoint.keep": 2})
    assert sorted(os.listdir("saves")) == ["lock", "step-00000006", "step-00000007", "step-2-notes"]
    records = [record for record in read_metrics("metrics.jsonl") if "checkpoint" in record]
    assert [record["step"] for record in records] == [2, 4, 6, 7]
    assert trained.output.count("saved saves/step-") == 4


DAMAGE = {
    "data": (SHARD, lambda path: flip(path, -5)),
    "header": (SHARD, lambda path: flip(path, 100)),
    "cut": (SHARD, lambda path: os.truncate(path, path.stat().st_size - 1)),
    "missing": (SHARD, os.remove),
    "of another step": (SHARD, lambda path: shutil.copy(path.parents[1] / "step-00000004" / SHARD, path)),
    "manifest": ("manifest.json", lambda path: flip(path, path.read_text().index('"step":6') + 7)),
    "empty manifest": ("manifest.json", lambda path: os.truncate(path, 0)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(tmp_path, saves, finished, kind):
    name, harm = DAMAGE[kind]
    harm(path_of(saves) / name)
    result = mrun(tmp_path, SAVING | TWO)
    assert result.stderr.count(f"saves/step-00000006/{name} is damaged") == 1
    assert "resuming from saves/step-00000004" in result.stdout
    assert (saves / "step-00000006.damaged/rank-00000.safetensors").exists()
    assert_identical(saves, finished)


def test_with_no_whole_checkpoint_the_run_never_starts_afresh(tmp_path, saves):
    for step in published(saves):
        flip(path_of(saves, step) / SHARD, -5)
    errors = mrun(tmp_path, SAVING, status=1).stderr
    assert errors.count(f"{SHARD} is damaged") == 3
    assert "no checkpoint in saves is whole" in errors
    assert published(saves) == [2, 4, 6]

    for path in saves.glob("step-*"):
        path.rename(f"{path}.damaged")
    assert "no checkpoint in saves is whole" in mrun(tmp_path, SAVING, status=1).stderr


def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(tmp_path, saves):
    shard = path_of(saves) / SHARD
    shard.unlink()
    shard.symlink_to(shard.name)
    assert f"cannot read saves/step-00000006/{SHARD}" in mrun(tmp_path, SAVING, status=1).stderr
    assert published(saves) == [2, 4, 6]


@pytest.mark.parametrize("key", ["checkpoint.dir", "checkpoint.init_from"])
@pytest.mark.parametrize("path", ["megatron", "megatron/iter_0000500"])
def test_megatrons_checkpoints_are_refused(tmp_path, key, path):
    (tmp_path / "megatron/iter_0000500/mp_rank_00").mkdir(parents=True)
    (tmp_path / "megatron/latest_checkpointed_iteration.txt").write_text("500")
    errors = mrun(tmp_path, SAVING | {key: path}, status=1).stderr
    assert "Megatron-LM's own checkpoints" in errors
    assert "mckpt import" in errors


def test_a_renamed_checkpoint_is_not_passed_over(tmp_path, saves):
    path_of(saves).rename(saves / "step-00000006-best")
    assert "step-00000006-best is the folder's newest checkpoint" in mrun(tmp_path, SAVING, status=1).stderr


@pytest.mark.parametrize("start", ["./saves/", "saves/step-00000002"])
def test_a_run_is_not_fine_tuned_in_its_own_folder(tmp_path, saves, start):
    assert "a folder of its own" in mrun(tmp_path, SAVING | {"checkpoint.init_from": start}, status=1).stderr


def test_a_long_validation_does_not_hold_up_a_stop(tmp_path, job):
    settings = SAVING | TWO | {"train.eval_steps": 10**6, "train.eval_interval": 3}
    process = job.start(compile_plan(tmp_path, settings), "--local")
    wait_until(lambda: job.steps() and len(job.losses()) == 3)
    process.terminate()
    assert process.wait(120) == 75
    assert published(tmp_path / "saves") == [2, 3]


def test_a_checkpoint_is_not_taken_for_an_empty_folder(tmp_path, saves):
    errors = mrun(tmp_path, SAVING | {"checkpoint.dir": str(path_of(saves))}, status=1).stderr
    assert "is itself a checkpoint" in errors


@pytest.mark.parametrize(("steps", "cause"), [(10, "step 10 was not saved"), (99, "3 saves in a row")])
def test_saves_that_fail_leave_the_good_ones_whole(tmp_path, saves, finished, steps, cause):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    settings = SAVING | TWO | {"train.steps": steps, "checkpoint.keep": 1}
    errors = mrun(tmp_path, settings, status=1, preexec_fn=limit).stderr
    assert "warning: step 8 was not saved" in errors
    assert f"error: {cause}" in errors
    assert "safetensors: File too large" in errors
    assert set(os.listdir(saves)) == {*os.listdir(finished), "save-failed"}
    assert_identical(saves, finished)


def test_a_full_disk_costs_one_save(tmp_path, job):
    process = job.start(compile_plan(tmp_path, SAVING | ENDLESS | {"checkpoint.interval": 200}))
    job.await_step()
    process.send_signal(signal.SIGSTOP)
    step = (job.steps() // 200 + 2) * 200
    token = (tmp_path / "saves/lock").read_text().splitlines()[1]
    unfinished = tmp_path / f"saves/step-{step:08}.unfinished-{token}"
    process.send_signal(signal.SIGCONT)
    # The save before it would clear the folder away.
    wait_until(lambda: f"step-{step - 200:08}" in job.metrics.read_text())
    unfinished.mkdir()
    (unfinished / "rank-00000.safetensors").symlink_to("/dev/full")
    assert "No space left on device" in process.stderr.readline()
    wait_until(lambda: step + 200 in published(tmp_path / "saves"))
    assert published(tmp_path / "saves")[-2:] == [step - 200, step + 200]


def test_a_second_live_job_is_refused_and_a_dead_one_blocks_nothing(tmp_path, job):
    plan = compile_plan(tmp_path, SAVING | ENDLESS)
    first = job.start(plan)
    job.await_step()
    assert f"saves is in use by another live job (process {first.pid} on " in fails(job.start(plan))
    first.kill()
    succeeds(job.start(plan, "--stop-after", 1))


def test_where_locks_hold_only_within_a_node_the_holder_shows_that_it_lives(tmp_path, job):
    lock = tmp_path / "saves/lock"
    lock.parent.mkdir()
    lock.write_text("0\ntoken\nfar-away\njob 7\n")
    plan = compile_plan(tmp_path, SAVING)
    second = job.start(plan)
    ticks = itertools.cycle([b"1", b"2", b"3"])
    with lock.open("r+") as file:
        while second.poll() is None:
            os.pwrite(file.fileno(), next(ticks), 0)
            time.sleep(0.1)
    assert "(job 7 on far-away)" in fails(second)
    # A file server may keep a dead node's lock.
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        succeeds(job.start(plan))


def test_all_nodes_must_share_the_folder(tmp_path, job):
    plan = compile_plan(tmp_path, SAVING | TWO | {"checkpoint.dir": "$SAVES"})
    meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.port}
    ranks = [job.start(plan, RANK=rank, SAVES=f"disk-{rank}", **meeting) for rank in range(2)]
    assert "disk-1 is not the folder that rank 0 sees" in fails(ranks[0])


@pytest.mark.parametrize(
    ("ranks", "target", "sent"),
    [(1, None, "SIGTERM"), (4, None, "SIGTERM"), (4, 3, "SIGUSR1"), (2, 0, "SIGUSR2")],
)
def test_a_signal_to_any_rank_saves_and_stops_all(tmp_path, job, ranks, target, sent):
    settings = SAVING | ENDLESS | {"cluster.gpus_per_node": ranks, "parallel.pipeline": min(ranks, 2)}
    process = job.start(compile_plan(tmp_path, settings), "--local")
    job.await_step()
    os.kill(process.pid if target is None else ranks_of(process)[target], signal.Signals[sent])
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (75, "")
    assert f"stops after step {len(job.losses())}, because it received {sent}" in output
    assert published(tmp_path / "saves") == [len(job.losses())]


def test_a_job_with_an_end_times_a_save_early_and_trains_on(tmp_path, job):
    settings = SAVING | {"train.steps": 10**6, "checkpoint.interval": 10**6, "checkpoint.minutes": 0}
    plan = compile_plan(tmp_path, settings | {"checkpoint.margin_seconds": 0})
    process = job.start(plan, "--local", MRUN_END_TIME=int(time.time()) + 120)
    [first] = wait_until(lambda: (tmp_path / "saves").exists() and published(tmp_path / "saves"))
    job.await_step()
    process.send_signal(signal.SIGUSR1)
    assert "because it received SIGUSR1" in process.communicate(timeout=120)[0]
    assert sorted(published(tmp_path / "saves")) == [first, len(job.losses())]


def test_each_job_gets_on_however_near_its_end(tmp_path, job):
    settings = SAVING | {"train.steps": 3, "train.eval_steps": 1, "train.eval_interval": 2}
    plan = compile_plan(tmp_path, settings)
    statuses = []
    while 0 not in statuses and len(statuses) < 9:
        statuses.append(job.start(plan, "--local", SLURM_JOB_END_TIME=int(time.time())).wait(120))
    # The last has only a validation and the test left.
    assert statuses == [75, 75, 75, 0]
    unbroken = train(tmp_path / "unbroken", settings, "--local", cwd=tmp_path / "unbroken")
    assert job.losses() == unbroken.column("loss")
    assert [record for record in read_metrics(job.metrics) if "split" in record] == unbroken.evaluations
    assert "MRUN_END_TIME is `soon`" in fails(job.start(plan, "--local", MRUN_END_TIME="soon"))


def test_a_diverged_model_is_never_saved(tmp_path):
    settings = {
        "train.steps": 30,
        "optimizer.lr": 1000,
        "optimizer.weight_decay": 1,
        "checkpoint.interval": 1,
    }
    errors = mrun(tmp_path, SAVING | settings, status=1).stderr
    assert f"at step {published(tmp_path / 'saves')[-1] + 1}: the model has diverged" in errors


def test_kills_at_random_moments_lose_nothing(tmp_path, job):
    """MPLAN_KILLS sets how many. On a fast disk few meet a save, so more follow until one has."""
    least_kills = int(os.environ.get("MPLAN_KILLS", "8"))
    settings = SAVING | TWO | {"model.hidden_dropout": 0.1, "model.vocab": 4000, "train.steps": 10**6}
    settings |= {"train.deterministic": True, "checkpoint.interval": 1, "checkpoint.keep": 1}
    plan = compile_plan(tmp_path, settings)
    saves = tmp_path / "saves"
    draw = random.Random(5)
    newest = kills = in_saves = 0
    while kills < least_kills or (in_saves == 0 and kills < least_kills + 100):
        kills += 1
        process = job.start(plan, "--local")
        # One in four falls into the start, which includes reading the checkpoint.
        if draw.random() < 0.25:
            wait_until(lambda process=process: len(ranks_of(process)) == 2)
        else:
            job.await_step()
        time.sleep(draw.uniform(0, 0.15))
        ranks = ranks_of(process)
        newest = max([newest, *published(saves)])
        with contextlib.suppress(ProcessLookupError):
            os.kill(draw.choice([process.pid, *ranks]), signal.SIGKILL)
        assert "damaged" not in process.communicate(timeout=120)[1]
        wait_until(lambda ranks=ranks: all(map(is_gone, ranks)))
        in_saves += any(saves.glob("*.unfinished-*"))
        assert max(published(saves), default=0) >= newest
        for step in published(saves):
            tensors_of(path_of(saves, step))
    print(f"{in_saves} of {kills} kills fell into a save, and the run reached step {newest}")
    assert in_saves > 0

    last = published(saves)[-1] + 2
    succeeds(job.start(plan, "--local", "--stop-after", last))
    unbroken = compile_plan(tmp_path / "unbroken", settings | {"checkpoint.dir": "whole"} | ENDLESS)
    succeeds(job.start(unbroken, "--local", "--stop-after", last))
    assert_identical(saves, tmp_path / "whole")
