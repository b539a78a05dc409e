"""`mrun --local --restarts`, timed saves that follow from their cost, and the account of a job's time."""

import contextlib
import math
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.checkpoints import assert_identical, published
from support.processes import clean_environment, wait_until
from support.product import BIN, TINY_LLAMA, compile_plan, read_metrics, run, train

SAVING = TINY_LLAMA | {
    "cluster.gpus_per_node": 2,
    "model.hidden_dropout": 0.1,
    "train.steps": 10**6,
    "train.deterministic": True,
    "checkpoint.dir": "saves",
    "checkpoint.interval": 5,
}
OVERFLOWING = {"train.precision": "fp16", "optimizer.loss_scale.fixed": 1e30}


class Job:
    def __init__(self, folder, settings, restarts):
        self.folder = folder
        self.count = settings["cluster.gpus_per_node"]
        command = [
            BIN / "mrun",
            compile_plan(folder, settings),
            "--device=cpu",
            "--metrics=metrics",
            "--local",
        ]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"--restarts={restarts}"],
                cwd=folder,
                env=clean_environment(),
                stdout=log,
                stderr=log,
            )
        self.struck = []

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def steps(self):
        path = self.folder / "metrics"
        return [
            int(step)
            for step in re.findall(r'"step":(\d+),"loss"', path.read_text() if path.exists() else "")
        ]

    def ranks(self):
        """Their processes, once all those of the latest start are there."""

        def started():
            pid = self.process.pid
            children = [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
            return len(children) == self.count and not set(children) & set(self.struck) and children

        return wait_until(started)

    def train_on(self, steps=1):
        self.ranks()
        before = len(self.steps())
        wait_until(lambda: len(self.steps()) >= before + steps)

    def strike(self, rank, number=signal.SIGKILL):
        self.struck = self.ranks()
        os.kill(self.struck[rank], number)

    def stop(self):
        self.train_on()
        self.process.terminate()
        assert self.process.wait(120) == 75, self.log


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def started(settings, restarts):
            job = Job(tmp_path, settings, restarts)
            stack.callback(job.process.wait)
            stack.callback(job.process.kill)
            return job

        yield started


def assert_unbroken(folder, settings):
    last = published(folder / "saves")[-1]
    train(folder / "unbroken", settings, "--local", "--stop-after", last, cwd=folder / "unbroken")
    assert_identical(folder / "saves", folder / "unbroken/saves")


def seconds_in(log):
    [line] = [line for line in log.splitlines() if line.startswith("useful time")]
    return {name: float(seconds) for name, seconds in re.findall(r"\| ([a-z -]+) ([\d.]+)s", line)}


def test_kills_at_random_moments_lose_nothing(start, tmp_path):
    job, draw = start(SAVING, 8), random.Random(0)
    for kill in range(8):
        # Half of them come while the ranks start.
        if draw.random() < 0.5:
            job.train_on()
        job.ranks()
        time.sleep(draw.uniform(0, 0.3))
        job.strike(kill % 2)
    job.stop()
    assert "restart 8 of at most 8" in job.log
    assert set(job.steps()) >= set(range(1, published(tmp_path / "saves")[-1] + 1))
    assert_unbroken(tmp_path, SAVING)


@pytest.mark.parametrize(
    ("gpus", "rank", "number"), [(1, 0, signal.SIGSEGV), (2, 0, signal.SIGSTOP), (2, 1, signal.SIGSTOP)]
)
def test_a_crashed_or_frozen_rank_is_replaced(start, tmp_path, gpus, rank, number):
    settings = SAVING | {"cluster.gpus_per_node": gpus, "parallel.timeout_seconds": 4}
    job = start(settings, 1)
    job.train_on(8)
    job.strike(rank, number)
    job.stop()
    assert "resuming from saves/" in job.log
    assert_unbroken(tmp_path, settings)


def test_the_same_fault_twice_without_progress_ends_the_run(start):
    job = start(SAVING | {"checkpoint.interval": 10**6}, 9)
    job.train_on(200)
    job.strike(1)
    job.train_on()
    job.strike(1)
    assert job.process.wait(120) == 1
    assert "the same fault has come twice in a row without progress" in job.log
    assert job.log.count("mrun: restart") == 1


def test_the_same_fault_after_progress_counts_against_the_limit(start):
    job = start(SAVING, 2)
    for _ in range(3):
        job.train_on(20)
        job.strike(1)
    assert job.process.wait(120) == 1
    assert "`--restarts 2` allows no more" in job.log


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(
    ("change", "cause"), [({"data.paths": ["mistyped"]}, "mistyped"), (OVERFLOWING, "stopped learning")]
)
def test_an_error_of_the_runs_own_is_not_tried_again(start, gpus, change, cause):
    job = start(SAVING | change | {"cluster.gpus_per_node": gpus}, 3)
    assert job.process.wait(120) == 1
    assert cause in job.log
    assert "mrun: restart" not in job.log


def test_a_run_that_ends_well_notes_no_fault(tmp_path):
    """The job script would kill ranks that are slow to exit, and start them again."""
    faults = tmp_path / "faults"
    train(
        tmp_path,
        SAVING,
        "--local",
        "--stop-after=2",
        cwd=tmp_path,
        env=clean_environment(MRUN_FAULT_FILE=faults),
    )
    assert not faults.exists()


def test_restarts_need_checkpoints(tmp_path):
    refusal = run("mrun", compile_plan(tmp_path, TINY_LLAMA), "--local", "--restarts=1", status=1)
    assert "set `checkpoint.dir`" in refusal.stderr


def test_the_time_of_repeated_steps_is_not_useful(start):
    job = start(SAVING | {"checkpoint.interval": 10**6}, 1)
    job.train_on(100)
    job.strike(1)
    job.train_on(5)
    job.stop()
    records = [record for record in read_metrics(job.folder / "metrics") if "loss" in record]
    again = [record["step"] for record in records].index(1, 1)
    seconds = seconds_in(job.log)
    assert list(seconds) == ["training", "start-up", "saving", "repeated steps", "restarts"]
    # The line has tenths of a second.
    repeated = sum(record["step_seconds"] for record in records[again:] if record["step"] < again - 1)
    assert seconds["repeated steps"] + 0.05 >= repeated
    assert seconds["training"] + 0.05 >= sum(record["step_seconds"] for record in records[: again - 1])


def test_the_time_between_saves_follows_from_their_cost(start):
    job = start(SAVING | {"checkpoint.interval": 10**6, "checkpoint.mtbf_hours": 0.0001}, 0)
    wait_until(lambda: job.log.count("saved saves/") >= 3)
    job.stop()
    stall = next(r["stall_seconds"] for r in read_metrics(job.folder / "metrics") if "checkpoint" in r)
    [every] = re.findall(r"saving every (\S+) s", job.log)
    assert float(every) == pytest.approx(math.sqrt(2 * stall * 0.36), rel=0.01)
