"""A job that outlives its faults, on a real Slurm of its own, which loses a node."""

import os
import re
import signal
from pathlib import Path

from support.checkpoints import assert_identical, published
from support.processes import wait_until
from support.product import BIN, TINY_LLAMA, compile_plan, run, train
from support.slurm import start_slurm

SETTINGS = TINY_LLAMA | {
    "cluster.nodes": 2,
    "cluster.gpus_per_node": 2,
    "parallel.tensor": 2,
    "parallel.timeout_seconds": 8,
    "model.hidden_dropout": 0.1,
    "train.steps": 80,
    "train.deterministic": True,
    "checkpoint.dir": "saves",
    "checkpoint.interval": 4,
    "job.spare_nodes": 1,
}


def parent_of(process):
    return int(re.search(r"PPid:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def test_a_killed_rank_a_frozen_rank_and_a_lost_node_cost_no_job(tmp_path):
    wrapper, script = tmp_path / "wrapper", tmp_path / "job.sh"
    wrapper.write_text(
        f'#!/bin/bash\necho $$ "$SLURMD_NODENAME" >"task-$SLURM_PROCID"\nexec "{BIN}/mrun" "$@"\n'
    )
    wrapper.chmod(0o755)
    plan = compile_plan(tmp_path, SETTINGS)
    script.write_text(run("mplan", "sbatch", plan, "--no-gpus", "--mrun", wrapper).stdout)

    with start_slurm(3) as slurm:
        job = slurm.submit(script)
        log = tmp_path / f"run-{job}.out"

        def tasks_of_start(number):
            """Each one's process and node, once they have saved."""

            def has_saved():
                starts = log.read_text().split("the ranks start again") if log.exists() else []
                return len(starts) == number and "saved saves/" in starts[-1]

            wait_until(has_saved)
            words = [(tmp_path / f"task-{task}").read_text().split() for task in range(4)]
            return [int(process) for process, _ in words], [node for _, node in words]

        processes, nodes = tasks_of_start(1)
        assert nodes == ["n1", "n1", "n2", "n2"]
        os.kill(processes[3], signal.SIGKILL)

        processes, nodes = tasks_of_start(2)
        assert nodes == ["n1", "n1", "n3", "n3"]
        os.kill(processes[1], signal.SIGSTOP)

        # Of the two suspects, the one that failed longer ago comes back.
        processes, nodes = tasks_of_start(3)
        assert nodes == ["n2", "n2", "n3", "n3"]
        for process in (slurm.node_daemons["n2"].pid, parent_of(processes[0]), *processes[:2]):
            os.kill(process, signal.SIGKILL)

        assert tasks_of_start(4)[1] == ["n1", "n1", "n3", "n3"]
        wait_until(lambda: "useful time" in log.read_text())
        slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=lost")
        assert slurm.wait(job) == "COMPLETED", log.read_text()
        assert "Restarts=0" in slurm.run("scontrol", "show", "job", job).stdout
    assert "n2 does not answer, and is left out" in log.read_text()
    assert published(tmp_path / "saves")[-1] == 80
    train(tmp_path / "unbroken", SETTINGS, "--local", cwd=tmp_path / "unbroken")
    assert_identical(tmp_path / "saves", tmp_path / "unbroken/saves")


def test_only_slurm_has_spare_nodes(tmp_path):
    refusal = run("mplan", "sbatch", compile_plan(tmp_path, SETTINGS), "--scheduler=pbs", status=1)
    assert "only a Slurm job can use `job.spare_nodes`" in refusal.stderr
