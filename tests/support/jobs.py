"""Runs that a test watches and disturbs."""

import secrets
import subprocess
from pathlib import Path

from support.processes import clean_environment, free_ports, wait_until
from support.product import BIN, read_metrics

SECRET = secrets.token_hex(32)


class Job:
    """Processes that meet on one port of the loopback."""

    def __init__(self, folder, stack):
        self.metrics = folder / "metrics.jsonl"
        self.port = free_ports(1)[0]
        self.stack = stack

    def start(self, plan, *arguments, **options):
        return self.launch(plan, "--metrics", self.metrics, *arguments, **options)

    def launch(self, *arguments, launcher=(), **variables):
        command = [*launcher, BIN / "mrun", "--device", "cpu", *arguments]
        process = subprocess.Popen(
            list(map(str, command)),
            env=clean_environment(**{"MRUN_SECRET": SECRET} | variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def rank(self, plan, rank, world, **variables):
        return self.start(
            plan, RANK=rank, WORLD_SIZE=world, MASTER_ADDR="127.0.0.1", MASTER_PORT=self.port, **variables
        )

    def steps(self):
        return self.metrics.read_text().count("\n") if self.metrics.exists() else 0

    def await_step(self):
        done = self.steps()
        wait_until(lambda: self.steps() > done + 1)

    def losses(self):
        return [record["loss"] for record in read_metrics(self.metrics) if "loss" in record]


def succeeds(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output


def fails(process):
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1, errors
    return errors


def ranks_of(process):
    """In the order in which they were started."""
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_gone(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
