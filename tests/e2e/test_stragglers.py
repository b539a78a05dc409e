"""A slow rank is named. tests/bench/faults.py measures how small a slowdown is found, and how soon."""

import subprocess

import pytest

from support.processes import clean_environment, free_ports, wait_until
from support.product import BIN, TINY_LLAMA, compile_plan, read_metrics

EXPERTS = TINY_LLAMA | {
    "model.moe.experts": 4,
    "cluster.gpus_per_node": 4,
    "train.global_batch": 8,
    "train.steps": 10**6,
    "checkpoint.dir": "saves",
}
SLOW = {"LD_PRELOAD": BIN.parent / "tests/lib/libslow_rank.so", "SLOWDOWN": 3}


@pytest.mark.parametrize("layout", [{"parallel.expert": 2}, {"parallel.pipeline": 2}], ids=str)
def test_a_slow_rank_is_named_with_its_node(tmp_path, layout):
    command = [BIN / "mrun", compile_plan(tmp_path, EXPERTS | layout), "--device=cpu", "--metrics=metrics"]
    job = {
        "WORLD_SIZE": 4,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_ports(1)[0],
        "MRUN_SECRET": "s" * 16,
    }
    ranks = [
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=clean_environment(RANK=rank, **job, **(SLOW if rank == 3 else {})),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(4)
    ]
    try:
        wait_until(
            lambda: (tmp_path / "metrics").exists() and '"rank":3' in (tmp_path / "metrics").read_text()
        )
    finally:
        for rank in ranks:
            rank.terminate()
    log = "".join(rank.communicate(timeout=120)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [75] * 4
    named = [each for record in read_metrics(tmp_path / "metrics") for each in record.get("stragglers", [])]
    slowest = max(named, key=lambda each: each["slowdown"])
    assert slowest["rank"] == 3
    assert f"rank 3 on {slowest['node']} takes {100 * (slowest['slowdown'] - 1):.0f}% longer" in log
