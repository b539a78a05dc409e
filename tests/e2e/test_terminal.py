"""Ctrl-C and hang-ups, from a real terminal."""

import contextlib
import fcntl
import os
import pty
import select
import shlex
import signal
import subprocess
import termios

import pytest

from support.checkpoints import published
from support.jobs import is_gone, ranks_of
from support.processes import clean_environment, wait_until
from support.product import BIN, TINY_LLAMA, compile_plan

ENDLESS = TINY_LLAMA | {"train.steps": 10**6, "train.global_batch": 8}
ENDLESS |= {"checkpoint.dir": "saves", "checkpoint.interval": 10**6}


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Terminal:
    """A command of bash's, as the foreground job of a new terminal."""

    def __init__(self, command, folder, stack):
        keyboard, line = pty.openpty()
        self.keyboard = stack.enter_context(os.fdopen(keyboard, "r+b", buffering=0))
        self.screen = ""
        self.process = subprocess.Popen(
            ["bash", "-c", command],
            cwd=folder,
            env=clean_environment(),
            stdin=line,
            stdout=line,
            stderr=line,
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(line)
        stack.enter_context(self.process)
        stack.callback(self.kill)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def read(self):
        with contextlib.suppress(OSError):  # Nobody has the other end any more.
            while not self.keyboard.closed and select.select([self.keyboard], [], [], 0)[0]:
                self.screen += self.keyboard.read(4096).decode()
        return self.screen

    def wait_until(self, condition):
        """Reads meanwhile, since a full terminal would hold the run up."""
        wait_until(lambda: (self.read(), condition())[1])

    def ctrl_c(self):
        self.keyboard.write(b"\x03")

    def status(self):
        self.wait_until(lambda: self.process.poll() is not None)
        self.read()
        return self.process.returncode


@pytest.fixture
def training(tmp_path, job):
    """Returns once the run trains."""

    def start(ranks, line="exec {}", settings=None):
        plan = compile_plan(tmp_path, ENDLESS | {"cluster.gpus_per_node": ranks} | (settings or {}))
        words = [BIN / "mrun", plan, "--local", "--device", "cpu", "--metrics", job.metrics]
        terminal = Terminal(line.format(shlex.join(map(str, words))), tmp_path, job.stack)
        terminal.wait_until(lambda: job.steps() > 1)
        return terminal

    return start


@pytest.mark.parametrize("ranks", [1, 4])
def test_ctrl_c_saves_and_stops(tmp_path, job, training, ranks):
    terminal = training(ranks)
    terminal.ctrl_c()
    assert terminal.status() == 75, terminal.screen
    assert terminal.screen.count("another Ctrl-C ends it at once") == 1
    assert "because it received SIGINT" in terminal.screen
    assert published(tmp_path / "saves") == [len(job.losses())]


# Capture prints a last line, and to standard output directly.
CAPTURING = {"capture.hooks": ["loss-summary"], "capture.dir": "rows"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hang_up_saves_and_stops(tmp_path, job, training, ranks):
    terminal = training(ranks, settings=CAPTURING)
    terminal.keyboard.close()
    assert terminal.status() == 75
    assert published(tmp_path / "saves") == [len(job.losses())]


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_that_ends_the_reader_of_the_output_still_saves(tmp_path, job, training, ranks):
    terminal = training(ranks, 'trap : INT; {} 2>&1 | tee log; exit "${{PIPESTATUS[0]}}"', CAPTURING)
    terminal.ctrl_c()
    assert terminal.status() == 75
    assert published(tmp_path / "saves") == [len(job.losses())]


@pytest.mark.parametrize("ranks", [1, 2])
def test_nohup_keeps_a_run_going(job, training, ranks):
    terminal = training(ranks, "exec nohup {} >log 2>&1")
    os.killpg(terminal.process.pid, signal.SIGHUP)
    terminal.keyboard.close()
    for _ in range(3):
        job.await_step()
    terminal.process.terminate()
    assert terminal.status() == 75
    assert "because it received SIGTERM" in (job.metrics.parent / "log").read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_ends_a_run_that_cannot_stop(tmp_path, job, training, ranks):
    # The run gets stuck on its output, which goes to a pipe that the test then fills.
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK)
    job.stack.callback(os.close, pipe)
    terminal = training(ranks, "exec {} >pipe", {"log.interval": 10**6})
    children = ranks_of(terminal.process)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, b".")
    terminal.ctrl_c()
    terminal.wait_until(lambda: "another Ctrl-C" in terminal.screen)

    def ends_on_ctrl_c():
        with contextlib.suppress(OSError):
            terminal.ctrl_c()
        return terminal.process.poll() is not None

    terminal.wait_until(ends_on_ctrl_c)
    assert terminal.status() == -signal.SIGINT
    assert all(map(is_gone, children))
