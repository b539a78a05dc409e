"""Jobs on a real Slurm. The plan's timeout is ten minutes, so a job that ends here did not wait for it."""

import os
import re
import shutil
import signal

import pytest

from support.checkpoints import assert_identical, published
from support.processes import wait_until
from support.product import BIN, TINY_LLAMA, compile_plan, read_metrics, run, train
from support.slurm import start_slurm

TWO_BY_TWO = TINY_LLAMA | {"cluster.nodes": 2, "cluster.gpus_per_node": 2, "parallel.tensor": 2}


@pytest.fixture(scope="module")
def slurm():
    with start_slurm() as cluster:
        yield cluster


def write_script(folder, settings, *arguments):
    script = folder / "job.sh"
    script.write_text(run("mplan", "sbatch", compile_plan(folder, settings), "--no-gpus", *arguments).stdout)
    return script


def wrap_mrun(folder, commands):
    wrapper = folder / "wrapper"
    wrapper.write_text(f'#!/bin/bash\n{commands}\nexec "{BIN}/mrun" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def log_of(script, job):
    return (script.parent / f"run-{job}.out").read_text()


def test_the_script_trains_to_the_end(slurm, tmp_path):
    folder = tmp_path / "my $run's folder"
    script = write_script(
        folder, TWO_BY_TWO | {"job.partition": "p", "job.time_limit": "10", "job.cpus_per_task": 2}
    )
    job = slurm.submit(script, "--metrics", "my metrics")
    assert slurm.wait(job) == "COMPLETED", log_of(script, job)
    assert log_of(script, job).count("4 ranks as tensor 2 x data 2") == 1
    losses = [record["loss"] for record in read_metrics(folder / "my metrics")]
    assert losses == pytest.approx(train(tmp_path / "alone", TINY_LLAMA).column("loss"), rel=1e-4)


def test_the_scripts_variables_reach_the_ranks_where_sbatch_exports_few(slurm, tmp_path):
    wrapper = wrap_mrun(tmp_path, 'echo "$NOTE $MASTER_ADDR"; exit')
    script = write_script(tmp_path, TWO_BY_TWO | {"job.environment": ["NOTE=arrived"]}, "--mrun", wrapper)
    job = slurm.submit(script, options=["--export=PATH,SLURM_CONF"])
    assert slurm.wait(job) == "COMPLETED", log_of(script, job)
    assert log_of(script, job).count("arrived 127.0.0.1\n") == 4


# This Slurm is older than the one that orders tasks by its switches, but can be told to.
BACKWARDS = ["--distribution=arbitrary", "--nodelist=n2,n2,n1,n1", "--ntasks=4"]


def test_the_script_finds_rank_0_on_the_second_node(slurm, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in {
        "srun": f'exec {shutil.which("srun")} {" ".join(BACKWARDS)} "$1" "${{@:3}}"',
        "scontrol": f"{shutil.which('scontrol')} \"$@\" | sed 's/NodeAddr=[^ ]*/NodeAddr=address-of-'$3/",
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    wrapper = wrap_mrun(tmp_path, 'echo "$SLURM_PROCID $SLURMD_NODENAME $MASTER_ADDR"; exit')
    script = write_script(tmp_path, TWO_BY_TWO, "--mrun", wrapper)
    job = slurm.submit(script, options=[f"--export=SLURM_CONF,PATH={tmp_path}/bin:{os.environ['PATH']}"])
    assert slurm.wait(job) == "COMPLETED", log_of(script, job)
    assert sorted(re.findall(r"\d n\d .*", log_of(script, job))) == [
        f"{task} address-of-n2" for task in ("0 n2", "1 n2", "2 n1", "3 n1")
    ]


def test_under_srun_alone_rank_0_is_on_the_node_where_the_ranks_meet(slurm, tmp_path):
    wrapper = wrap_mrun(tmp_path, 'exec >"$SLURMD_NODENAME-$SLURM_PROCID"')
    result = slurm.run(
        "srun", *BACKWARDS, wrapper, compile_plan(tmp_path, TWO_BY_TWO), "--device=cpu", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "step 3/3" in (tmp_path / "n1-2").read_text()


def test_srun_alone_is_enough(slurm, tmp_path):
    result = slurm.run(
        "srun",
        "--nodes=2",
        "--ntasks-per-node=2",
        BIN / "mrun",
        compile_plan(tmp_path, TWO_BY_TWO),
        "--device=cpu",
    )
    assert result.returncode == 0, result.stderr
    assert "step 3/3" in result.stdout


def test_srun_works_in_an_interactive_shell(slurm, tmp_path):
    mrun = f'"{BIN}/mrun" "{compile_plan(tmp_path, TWO_BY_TWO)}" --device=cpu'
    srun = "srun --nodes=2 --ntasks-per-node=2"
    (tmp_path / "typed").write_text(f"[[ -t 0 ]] || exit 0\n{mrun}\n{srun} --overlap {mrun}\n")

    def on_terminal(command):
        return slurm.run(
            "script", "-qc", f"{srun} --pty {command}", "/dev/null", cwd=tmp_path, input=""
        ).stdout

    output = on_terminal("bash typed")
    assert output.count("no launcher started this process") == 1, output
    assert "step 3/3" in output
    assert "step 3/3" in on_terminal(mrun)


def test_a_cyclic_distribution_is_refused(slurm, tmp_path):
    result = slurm.run(
        "srun",
        "--nodes=2",
        "--ntasks-per-node=2",
        "--distribution=cyclic",
        BIN / "mrun",
        compile_plan(tmp_path, TWO_BY_TWO),
        "--device=cpu",
    )
    assert result.returncode == 1
    assert "ranks 1, 3 on n2: on the wrong node" in result.stderr
    assert "--distribution=block" in result.stderr


def test_a_wrong_task_count_ends_the_job(slurm, tmp_path):
    script = write_script(tmp_path, TWO_BY_TWO)
    job = slurm.submit(script, options=["--ntasks-per-node=1"])
    assert slurm.wait(job) == "FAILED"
    assert log_of(script, job).count("the plan is for 4 ranks, but srun started 2") == 1
    assert "--ntasks-per-node=2" in log_of(script, job)


def test_a_second_plan_ends_the_job(slurm, tmp_path):
    other = compile_plan(tmp_path / "other", TWO_BY_TWO | {"train.seed": 7})
    wrapper = wrap_mrun(tmp_path, f'if [[ $SLURMD_NODENAME == n2 ]]; then set -- "{other}" "${{@:2}}"; fi')
    script = write_script(tmp_path, TWO_BY_TWO, "--mrun", wrapper)
    job = slurm.submit(script)
    assert slurm.wait(job) == "FAILED"
    assert f"on n2: a different plan: {other}" in log_of(script, job)


@pytest.mark.parametrize(("victim", "cause"), [(3, "rank 3 on n2: died"), (0, "rank 0 died")])
def test_a_killed_rank_ends_the_job(slurm, tmp_path, victim, cause):
    wrapper = wrap_mrun(tmp_path, 'echo $$ >"pid-$SLURM_PROCID"')
    script = write_script(tmp_path, TWO_BY_TWO | {"train.steps": 10**6}, "--mrun", wrapper)
    job = slurm.submit(script, "--metrics", "metrics")
    wait_until(lambda: (tmp_path / "metrics").exists() and (tmp_path / "metrics").read_text())
    os.kill(int((tmp_path / f"pid-{victim}").read_text()), signal.SIGKILL)
    assert slurm.wait(job) == "FAILED"
    assert cause in log_of(script, job)


SAVING = TWO_BY_TWO | {"checkpoint.dir": "saves", "checkpoint.interval": 10**6, "train.deterministic": True}


def start_training(slurm, folder, settings, commands=""):
    script = write_script(folder, settings, "--mrun", wrap_mrun(folder, commands))
    job = slurm.submit(script, "--metrics", "metrics")
    wait_until(lambda: (folder / "metrics").exists() and (folder / "metrics").read_text())
    return script, job


def restarts(slurm, job):
    return int(re.search(r"Restarts=(\d+)", slurm.run("scontrol", "show", "job", job).stdout)[1])


def test_a_signalled_job_saves_requeues_and_finishes(slurm, tmp_path):
    settings = SAVING | {"train.steps": 60, "train.global_batch": 16}
    script, job = start_training(slurm, tmp_path, settings)
    compile_plan(tmp_path, settings | {"train.steps": 70})  # The requeued job must not take this one.
    slurm.run("scancel", "--signal=USR1", job)
    assert slurm.wait(job) == "COMPLETED", log_of(script, job)
    assert restarts(slurm, job) == 1
    assert re.search("because it received SIGUSR1\n(.*\n)*resuming from saves/", log_of(script, job))
    steps = [record["step"] for record in read_metrics(tmp_path / "metrics") if "loss" in record]
    assert steps == list(range(1, 61))
    train(tmp_path / "unbroken", settings, "--local", cwd=tmp_path / "unbroken")
    assert_identical(tmp_path / "saves", tmp_path / "unbroken/saves")


def test_a_job_stops_before_its_time_limit_and_requeues(slurm, tmp_path):
    # Slurm's own signal would come at once too, so it is switched off.
    settings = SAVING | {"train.steps": 10**6, "job.time_limit": "5", "checkpoint.margin_seconds": 290}
    script = write_script(tmp_path, settings)
    script.write_text(re.sub("#SBATCH --signal.*\n", "", script.read_text()))
    job = slurm.submit(script)
    wait_until(lambda: restarts(slurm, job) == 1)
    slurm.run("scancel", job)
    assert "because its job is about to end" in log_of(script, job)
    assert published(tmp_path / "saves")


def test_a_cancelled_job_stays_cancelled(slurm, tmp_path):
    script, job = start_training(slurm, tmp_path, SAVING | {"train.steps": 10**6, "checkpoint.interval": 2})
    wait_until(lambda: published(tmp_path / "saves"))
    slurm.run("scancel", job)
    assert slurm.wait(job) == "CANCELLED"
    assert restarts(slurm, job) == 0
    # However the job before it ended, only the user can say that the run is to start again.
    shutil.rmtree(tmp_path / "saves")
    assert slurm.wait(slurm.submit(script, "--stop-after=1")) == "FAILED"
    [mark] = tmp_path.glob(".mrun-resumes-*")
    mark.unlink()
    assert slurm.wait(slurm.submit(script, "--stop-after=1")) == "COMPLETED"


def test_a_job_that_slurm_requeues_does_not_start_again_without_its_checkpoints(slurm, tmp_path):
    settings = SAVING | {"train.steps": 10**6, "checkpoint.interval": 2}
    script, job = start_training(
        slurm, tmp_path, settings, "((${SLURM_RESTART_COUNT:-0} == 0)) || rm -rf saves"
    )
    wait_until(lambda: list(tmp_path.glob(".mrun-saved-*")))
    slurm.run("scontrol", "requeue", job)
    assert slurm.wait(job) == "FAILED"
    assert restarts(slurm, job) == 1
    assert "saves holds no checkpoint, but an earlier job of this run saved one there" in log_of(script, job)


def test_without_restarts_a_job_that_has_saved_is_requeued_after_a_rank_dies(slurm, tmp_path):
    settings = SAVING | {"train.steps": 10**6, "checkpoint.interval": 2, "job.restarts": 0}
    _, job = start_training(slurm, tmp_path, settings, 'echo $$ >"pid-$SLURM_PROCID"')
    wait_until(lambda: list(tmp_path.glob(".mrun-saved-*")))
    os.kill(int((tmp_path / "pid-3").read_text()), signal.SIGKILL)
    wait_until(lambda: restarts(slurm, job) == 1)
    slurm.run("scancel", job)


def test_a_bad_config_is_not_requeued(slurm, tmp_path):
    script = write_script(tmp_path, SAVING | {"data.paths": ["mistyped"]})
    job = slurm.submit(script)
    assert slurm.wait(job) == "FAILED"
    assert restarts(slurm, job) == 0
    assert "mistyped" in log_of(script, job)
    assert "start again" not in log_of(script, job)


def test_a_rank_that_always_dies_ends_the_job_at_the_second_start(slurm, tmp_path):
    wrapper = wrap_mrun(tmp_path, "if ((SLURM_PROCID == 3)); then kill -KILL $$; fi")
    script = write_script(tmp_path, SAVING, "--mrun", wrapper)
    job = slurm.submit(script)
    assert slurm.wait(job) == "FAILED"
    assert log_of(script, job).count("the ranks start again") == 1
    assert "the same fault has come twice" in log_of(script, job)
    assert not list(tmp_path.glob(".mrun-*"))


def test_a_frozen_rank_is_named(slurm, tmp_path):
    settings = SAVING | {"train.steps": 10**6, "parallel.timeout_seconds": 4, "job.restarts": 0}
    script, job = start_training(slurm, tmp_path, settings, 'echo $$ >"pid-$SLURM_PROCID"')
    os.kill(int((tmp_path / "pid-3").read_text()), signal.SIGSTOP)
    assert slurm.wait(job) == "FAILED"
    assert re.search("rank 3 on n2: not answering.*\n.*waiting in the .* over ", log_of(script, job))
    assert restarts(slurm, job) == 0
