"""For tests that start processes and watch them."""

import contextlib
import os
import re
import socket
import time

LAUNCHER_VARIABLES = re.compile(
    r"(SLURM|SBATCH|SRUN|PMI|OMPI|PBS|COBALT|TORCHELASTIC|MASTER|LOCAL|MRUN).*_.*|RANK|WORLD_SIZE"
)


def clean_environment(**variables):
    """Without what a launcher around the tests themselves may have set."""
    kept = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
    return kept | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def wait_until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result
