"""Starting ranks, and what they do when one is wrong.

Unless a test shortens it, the plan's timeout is ten minutes, so a run that ends here did not wait for it.
"""

import fcntl
import os
import re
import shutil
import signal
import socket
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.jobs import fails, is_gone, ranks_of, succeeds
from support.product import GPT2_BLOCK, TINY_LLAMA, compile_plan, read_metrics, run, train
from support.slurm import clean_environment, wait_until

TWO = TINY_LLAMA | {"cluster.gpus_per_node": 2}
FOUR = TINY_LLAMA | {"cluster.gpus_per_node": 4, "parallel.tensor": 2}
ENDLESS = {"train.steps": 10**6, "train.eval_steps": 0}
DIVERGING = {"train.steps": 30, "optimizer.lr": 1000, "optimizer.weight_decay": 1}
ON_TEXT = {"model.vocab": 257, "data.paths": ["$CORPUS"], "data.split": [1, 0, 0]}


@pytest.fixture(scope="module")
def one_rank_losses(tmp_path_factory):
    return pytest.approx(train(tmp_path_factory.mktemp("alone"), TINY_LLAMA).column("loss"), rel=1e-4)


def write_corpus(path, text):
    path.with_suffix(".txt").write_text(text * 100)
    run("mdata", "tokenize", path.with_suffix(".txt"), "-o", path)
    return path


def test_plain_variables_in_any_order(tmp_path, job, one_rank_losses):
    plan = compile_plan(tmp_path, TWO)
    second, first = job.rank(plan, 1, 2), job.rank(plan, 0, 2)
    assert "2 ranks as data 2" in succeeds(first)
    assert succeeds(second) == ""
    assert job.losses() == one_rank_losses


def test_two_nodes_start_their_own_ranks(tmp_path, job, one_rank_losses):
    plan = compile_plan(tmp_path, TWO | {"cluster.nodes": 2, "parallel.pipeline": 2})
    for node in [
        job.start(plan, "--local", "--node-rank", k, "--master", f"localhost:{job.port}") for k in (0, 1)
    ]:
        succeeds(node)
    assert job.losses() == one_rank_losses


def test_torchrun(tmp_path, job, one_rank_losses):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    address = ["--master-addr=127.0.0.1", f"--master-port={job.port}"]
    succeeds(job.start(compile_plan(tmp_path, TWO), launcher=torchrun + address))
    assert job.losses() == one_rank_losses


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI")
def test_mpirun(tmp_path, job, one_rank_losses):
    mpirun = [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "2",
    ]
    succeeds(job.start(compile_plan(tmp_path, TWO), launcher=mpirun, MASTER_PORT=job.port))
    assert job.losses() == one_rank_losses
    errors = fails(job.start(compile_plan(tmp_path, TINY_LLAMA), launcher=mpirun, MASTER_PORT=job.port))
    assert errors.count("the plan is for 1 rank, but mpirun started 2") == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_summed_over_cpus(tmp_path, precision):
    settings = TINY_LLAMA | {"train.precision": precision, "model.init_std": 0.3}
    if precision == "fp16":
        settings["optimizer.loss_scale.initial"] = 128
    ours = train(
        tmp_path / "two",
        settings | {"cluster.gpus_per_node": 2, "parallel.tensor": 2, "parallel.sequence": False},
        "--local",
    )
    assert ours.column("loss") == pytest.approx(train(tmp_path / "one", settings).column("loss"), rel=4e-3)


def test_a_plan_for_several_ranks_needs_a_launcher(tmp_path, job):
    assert "the plan is for 2 ranks, but no launcher started this process; add --local" in fails(
        job.start(compile_plan(tmp_path, TWO))
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "--node-rank 0 --master localhost",
        "--local --node-rank 0",
        "--local --master localhost",
        "--local --rehearse 0",
        "--share-gpu --device cpu",
        "--rehearse -1",
    ],
)
def test_wrong_command_lines(arguments):
    run("mrun", "plan.pb", *arguments.split(), status=2)


def test_another_plan_is_named_on_every_rank(tmp_path, job):
    plans = [compile_plan(tmp_path / str(seed), TWO | {"train.seed": seed}) for seed in (1, 2)]
    for process in [job.rank(plan, rank, 2) for rank, plan in enumerate(plans)]:
        assert re.search(f"rank 1 on .*: a different plan: {plans[1]} .* the same file", fails(process))
    assert job.steps() == 0


def test_another_world_size_is_named(tmp_path, job):
    plan = compile_plan(tmp_path, TWO)
    for process in [job.rank(plan, 0, 2), job.rank(plan, 1, 3)]:
        assert "a different world size: 3, where rank 0 has 2" in fails(process)


@pytest.mark.parametrize(("other", "cause"), [("changed", "different data"), ("absent", "absent.idx")])
def test_other_or_missing_data_on_one_rank_stops_all(tmp_path, job, other, cause):
    plan = compile_plan(tmp_path, TWO | ON_TEXT)
    write_corpus(tmp_path / "changed", "Some other words. ")
    corpora = [write_corpus(tmp_path / "text", "Some words. "), tmp_path / other]
    for process in [job.rank(plan, rank, 2, CORPUS=corpus) for rank, corpus in enumerate(corpora)]:
        assert re.search(f"rank 1 on .*{cause}", fails(process))


@pytest.mark.parametrize("unlucky", [0, 1])
def test_a_missing_plan_on_one_rank_stops_all(tmp_path, job, unlucky):
    plan = compile_plan(tmp_path, TWO)
    for process in [
        job.rank(tmp_path / "absent.pb" if rank == unlucky else plan, rank, 2) for rank in (0, 1)
    ]:
        assert re.search(f"rank {unlucky} on .*absent.pb", fails(process))


def test_a_duplicate_rank_is_named(tmp_path, job):
    plan = compile_plan(tmp_path, FOUR)
    for process in [job.rank(plan, rank, 4) for rank in (0, 1, 1)]:
        assert re.search("rank 1 on .*: a duplicate", fails(process))


@pytest.mark.parametrize(
    ("node", "cause"), [(0, "ranks 2-3 did not arrive within 2 s"), (1, "rank 0 did not answer")]
)
def test_a_missing_node_is_named(tmp_path, job, node, cause):
    plan = compile_plan(
        tmp_path, TWO | {"cluster.nodes": 2, "parallel.tensor": 2, "parallel.timeout_seconds": 2}
    )
    assert cause in fails(
        job.start(plan, "--local", "--node-rank", node, "--master", f"127.0.0.1:{job.port}")
    )


def test_another_job_on_the_port_is_turned_away(tmp_path, job):
    plan = compile_plan(tmp_path, TWO | ENDLESS)
    job.rank(plan, 0, 2, MRUN_JOB_ID="ours")
    assert re.search(
        "stranger from job theirs, .* job ours; .*MASTER_PORT",
        fails(job.rank(plan, 1, 2, MRUN_JOB_ID="theirs")),
    )
    assert f"cannot listen on port {job.port}" in fails(job.rank(plan, 0, 2, MRUN_JOB_ID="theirs"))
    job.rank(plan, 1, 2, MRUN_JOB_ID="ours")
    job.await_step()
    impatient = compile_plan(tmp_path / "late", TWO | {"parallel.timeout_seconds": 0.1})
    assert "the port closes once a job has all its ranks" in fails(job.rank(impatient, 1, 2))
    job.await_step()


@pytest.mark.parametrize("stays_taken", [True, False])
def test_a_job_moves_on_from_a_port_that_is_taken(tmp_path, job, stays_taken):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MRUN_JOB_ID": job.port}
    impatient = compile_plan(tmp_path / "probe", TWO | {"parallel.timeout_seconds": 0.1})
    first_choice = int(re.search(r"port (\d+)", fails(job.start(impatient, RANK=1, **variables)))[1])
    plan = compile_plan(tmp_path, TWO)
    with socket.create_server(("127.0.0.1", first_choice)) as holder:
        first = job.start(plan, RANK=0, **variables)
        wait_until(job.metrics.exists)  # Rank 0 opens it after its port.
        if not stays_taken:
            holder.close()
        for process in [job.start(plan, RANK=1, **variables), first]:
            succeeds(process)


@pytest.mark.parametrize("victim", [0, 2])
def test_the_others_name_a_killed_rank(tmp_path, job, victim):
    plan = compile_plan(tmp_path, FOUR | ENDLESS)
    processes = [job.rank(plan, rank, 4) for rank in range(4)]
    job.await_step()
    processes.pop(victim).kill()
    for process in processes:
        assert re.fullmatch(f"mrun: error: rank {victim} [^\n]*died[^\n]*\n", fails(process))


@pytest.fixture
def endless(tmp_path, job, device):
    """Starts four ranks with --local, and returns once they train."""

    def start(settings):
        plan = compile_plan(tmp_path, FOUR | ENDLESS | settings)
        process = job.start(plan, "--local", "--device", device, *["--share-gpu"] * (device == "cuda"))
        job.await_step()
        return process, ranks_of(process)

    return start


def test_local_names_a_killed_rank_and_its_signal(endless):
    process, ranks = endless({})
    os.kill(ranks[3], signal.SIGKILL)
    errors = fails(process)
    assert "rank 3 was ended by signal 9" in errors
    assert re.search("rank 3 on .*: died", errors)


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        (2, "rank 2 on .*: not answering.*\n(.*\n)*.*waiting in the .* over "),
        (0, "rank 0 is stopped or frozen"),
    ],
)
def test_a_frozen_rank_ends_the_run_at_the_timeout(endless, device, victim, cause):
    # Connecting through NCCL must fit in the timeout too.
    timeout = 2 if device == "cpu" else 30
    process, ranks = endless({"parallel.timeout_seconds": timeout})
    os.kill(ranks[victim], signal.SIGSTOP)
    errors = fails(process)
    assert f"timeout of {timeout} s (`parallel.timeout_seconds`)" in errors
    assert re.search(cause, errors), errors
    assert all(map(is_gone, ranks))


def test_a_hang_report_names_the_op_its_layer_and_the_micro_batch(tmp_path, job, device):
    # With many layers, nearly all of a step's collectives belong to one.
    settings = TWO | ENDLESS | {"parallel.tensor": 2, "model.layers": 20, "train.global_batch": 4}
    settings |= {"parallel.timeout_seconds": 2 if device == "cpu" else 15, "train.precision": "bf16"}
    # Within a node, a frozen rank's GPU would still finish the blocks that it was given.
    settings |= {"cluster.nodes": 2, "cluster.gpus_per_node": 1}
    shared = ["--device", "cuda", "--share-gpu"] if device == "cuda" else []
    plan = compile_plan(tmp_path, settings)
    report = r"rank 0 on .*: waiting in the [a-z-]+ `(d_)?layers\.\d+\.\S+` over tp, in `.*`, micro-batch \d+"
    for _ in range(3):
        done = job.steps()
        process = job.start(plan, "--local", *shared)
        wait_until(lambda done=done: job.steps() > done)
        time.sleep(read_metrics(job.metrics)[-1]["step_seconds"] / 3)
        os.kill(ranks_of(process)[1], signal.SIGSTOP)
        errors = fails(process)
        assert re.search("rank 1 on .*: not answering", errors), errors
        if re.search(report, errors):
            return
    pytest.fail(errors)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_local_leaves_no_orphan(endless, ending):
    process, ranks = endless({})
    process.send_signal(ending)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == -ending
    assert ending == signal.SIGKILL or errors == ""
    wait_until(lambda: all(map(is_gone, ranks)))


def test_a_suspended_job_resumes(tmp_path, job):
    process = job.start(compile_plan(tmp_path, TWO | ENDLESS | {"parallel.timeout_seconds": 2}), "--local")
    job.await_step()
    for change, pause in [(signal.SIGSTOP, 3), (signal.SIGCONT, 1)]:
        for rank in ranks_of(process):
            os.kill(rank, change)
        time.sleep(pause)
    job.await_step()


def test_a_slow_set_up_is_no_hang(tmp_path, job):
    os.mkfifo(job.metrics)  # Opening it holds rank 0 up.
    process = job.start(compile_plan(tmp_path, TWO | {"parallel.timeout_seconds": 2}), "--local")
    assert "the run still waits for" in process.stderr.readline()
    assert job.metrics.read_text().count("\n") == 3
    succeeds(process)


def test_a_stall_on_all_ranks_is_not_silent(tmp_path, job):
    plan = compile_plan(tmp_path, TWO | {"parallel.timeout_seconds": 2})
    # Opening a file for writing waits for the holder of its lease, who is told by a signal.
    job.stack.callback(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
    for rank in range(2):
        path = tmp_path / f"step-0.rank-{rank}.safetensors.partial"
        path.touch()
        fcntl.fcntl(job.stack.enter_context(path.open()), fcntl.F_SETLEASE, fcntl.F_RDLCK)
    process = job.start(plan, "--local", "--dump-tensors", tmp_path, launcher=("timeout", 60))
    assert any("ranks 0-1 on" in line and "writing results" in line for line in process.stderr)
    process.terminate()
    process.wait(timeout=60)


def test_a_step_may_be_longer_than_the_timeout(tmp_path, job):
    # Each try is longer, until this machine needs more than the timeout for a step.
    for batch in (2**power for power in range(10, 20)):
        settings = {
            "parallel.timeout_seconds": 1,
            "train.steps": 1,
            "train.micro_batch": 1,
            "train.global_batch": batch,
        }
        succeeds(job.start(compile_plan(tmp_path, TWO | settings), "--local"))
        if read_metrics(job.metrics)[-1]["step_seconds"] > 1.5:
            return
    pytest.fail("no step was long enough")


def test_a_failure_that_all_share_is_printed_once(tmp_path, job):
    plan = compile_plan(tmp_path, FOUR | DIVERGING)
    assert re.fullmatch("mrun: error: the [^\n]* diverged[^\n]*\n", fails(job.start(plan, "--local")))
    assert job.steps() > 0


def test_a_plan_too_large_for_the_cpu_is_refused_at_once(tmp_path):
    huge = {
        "model.hidden": 2**16,
        "model.ffn_hidden": 2**18,
        "model.layers": 64,
        "cluster.gpu_memory_gib": 10**5,
    }
    errors = run(
        "mrun",
        compile_plan(tmp_path, TINY_LLAMA | huge),
        status=1,
        env=clean_environment(CUDA_VISIBLE_DEVICES=""),
    ).stderr
    assert "no GPU was found, and the plan is too large for the CPU" in errors


@pytest.mark.gpu
def test_ranks_on_one_gpu_are_refused(tmp_path, job):
    errors = fails(
        job.start(compile_plan(tmp_path, TWO), "--local", "--device", "cuda", CUDA_VISIBLE_DEVICES=0)
    )
    assert re.search("ranks 0-1 on .*: sharing one GPU, GPU-.*--share-gpu", errors)


REHEARSED = {
    "llama": {"model.layers": 40, "model.kv_heads": 1, "train.precision": "bf16", "parallel.tensor": 2},
    "gpt2": GPT2_BLOCK | {"train.precision": "fp16", "parallel.context": 2, "parallel.context_inner": 2},
    "experts": {
        "model.moe.experts": 8,
        "model.moe.capacity_factor": 0.7,
        "parallel.expert": 4,
        "train.micro_batch": 1,
    },
}


@pytest.mark.parametrize(
    ("model", "rank"), [("llama", 1), ("llama", 6), ("gpt2", 0), ("gpt2", 7), ("experts", 2)]
)
def test_a_rehearsal_updates_finite_weights(tmp_path, device, model, rank):
    layout = {"cluster.nodes": 2, "cluster.gpus_per_node": 4, "parallel.pipeline": 2, "model.head_size": 32}
    elsewhere = {
        "data.paths": ["/absent/corpus"],
        "log.tensorboard_dir": str(tmp_path / "events"),
        "train.steps": 100,
    }
    plan = compile_plan(tmp_path, TINY_LLAMA | layout | elsewhere | REHEARSED[model])
    output = run("mrun", plan, "--rehearse", rank, "--device", device, "--dump-tensors", tmp_path).stdout
    assert re.findall(r"^step (\d):", output, re.MULTILINE) == ["1", "2", "3"]
    assert "not measured: NCCL's part of the reserve, communication" in output
    assert ("not measured on the CPU" in output) == (device == "cpu")
    assert not (tmp_path / "events").exists()

    before, after = (load_file(tmp_path / f"step-{step}.rank-{rank}.safetensors") for step in (0, 3))
    for name, weights in before.items():
        own = ~np.isnan(weights)
        assert np.isfinite(after[name][own]).all(), name
        assert name.endswith("bias") or (after[name][own] != weights[own]).any(), name


def test_a_rehearsal_takes_a_step_count_and_only_the_plans_ranks(tmp_path):
    plan = compile_plan(tmp_path, TINY_LLAMA | DIVERGING)
    assert "step 35:" in run("mrun", plan, "--rehearse", 0, "--stop-after", 35, "--device", "cpu").stdout
    assert "has no rank 1" in run("mrun", plan, "--rehearse", 1, status=1).stderr
