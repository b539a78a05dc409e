"""`mplan selftest`. The faults are planted from outside: by a preloaded library, or a mount."""

import re
import shlex
import subprocess

import pytest

from support.processes import clean_environment
from support.product import BIN, TINY_LLAMA, run, sets, train
from support.slurm import start_slurm

TWO_BY_TWO = {"cluster.nodes": 2, "cluster.gpus_per_node": 2}
PRELOAD = f"export LD_PRELOAD={shlex.quote(str(BIN.parent / 'tests/lib/libplanted_faults.so'))}"
START = "==== mplan selftest"


@pytest.fixture(scope="module")
def slurm():
    with start_slurm() as cluster:
        yield cluster


def write_script(folder, settings, *arguments, before_mrun=None):
    folder.mkdir(exist_ok=True)
    if before_mrun:
        wrapper = folder / "wrapper"
        wrapper.write_text(
            f'#!/bin/bash\nmrun={shlex.quote(str(BIN / "mrun"))}\n{before_mrun}\nexec "$mrun" "$@"\n'
        )
        wrapper.chmod(0o755)
        arguments = (*arguments, "--mrun", wrapper)
    script = folder / "selftest.sh"
    script.write_text(run("mplan", "selftest", *sets(settings), *arguments, cwd=folder).stdout)
    return script


def submit(slurm, script, state):
    job = slurm.submit(script)
    ended = slurm.wait(job, patience=900)
    log = (script.parent / f"selftest-{job}.out").read_text()
    print(log)
    assert ended == state
    assert "Restarts=0" in slurm.run("scontrol", "show", "job", job).stdout
    return log


def by_bash(script, *arguments, status):
    result = subprocess.run(
        ["bash", script, *arguments],
        cwd=script.parent,
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    print(result.stdout)
    assert result.returncode == status
    return result.stdout


def report_in(log):
    assert START in log, log
    return log[log.index(START) :]


def parts(log, verdict):
    """What the report says of each part with that verdict."""
    lines = re.findall(rf"(?m)^{verdict}  (.+?)(?:  +(.*)|$)((?:\n {{8}}.*)*)", report_in(log))
    return {name: detail + more for name, detail, more in lines}


def test_it_passes_on_two_nodes(slurm, tmp_path):
    folder, scratch = tmp_path / "my $site's folder", tmp_path / "hunter2"
    settings = {"checkpoint.dir": str(scratch), "job.environment": ["TOKEN=hunter2"], "job.partition": "p"}
    log = submit(slurm, write_script(folder, TWO_BY_TWO | settings, "--no-gpus"), "COMPLETED")
    report, passed = report_in(log), parts(log, "pass")
    assert list(parts(log, "skip")) == ["kernels"]
    assert {"collectives", "data", "tensor", "pipeline", "context", "experts", "save and resume"} < set(
        passed
    )
    assert re.fullmatch(r"a step: predicted [\d.]+ ms, measured [\d.]+ ms", passed["speed of tensor"])
    assert "ranks 0-3 on n1, n2: " in report
    assert run("mrun", "--version").stdout in report
    assert "TOKEN=***" in report
    assert "hunter2" not in report
    assert list(scratch.iterdir()) == []

    (work,) = folder.glob("selftest-*/")
    assert report.startswith((work / "report.txt").read_text())
    run(
        "mplan",
        "explain",
        "demo",
        f"--set=cluster.profile={work / 'site.toml'}",
        "--set=cluster.gpus_per_node=1",
    )


def hide_from_n2(folder):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
        pytest.skip("needs a mount namespace")
    folder.mkdir(exist_ok=True)
    hide = f"""unshare --mount sh -c 'mount -t tmpfs none "$0" && exec "$@"' {shlex.quote(str(folder))}"""
    return f'if [[ $SLURMD_NODENAME == n2 ]]; then exec {hide} "$mrun" "$@"; fi'


def test_a_wrong_collective_and_a_folder_that_one_node_cannot_see_are_named(slurm, tmp_path):
    scratch = tmp_path / "scratch"
    plant = f"if ((SLURM_PROCID == 3)); then {PRELOAD} PLANTED_FAULTS=gloo; fi\n{hide_from_n2(scratch)}"
    script = write_script(
        tmp_path, TWO_BY_TWO | {"checkpoint.dir": str(scratch)}, "--no-gpus", before_mrun=plant
    )
    log = submit(slurm, script, "FAILED")
    failed = parts(log, "FAIL")
    assert "rank 3 on n2: collectives give wrong results" in failed["collectives"]
    assert "the all_gather among 2 ranks within a node" in failed["collectives"]
    assert "on 2 nodes" not in failed["collectives"]
    for layout in ("tensor", "tensor overlap"):
        assert re.search(r"after step 1, .*gradients/\S+ differs", failed[layout])
    assert "frame #" not in report_in(log)
    unseen = rf"ranks? [-23]+ on n2: {re.escape(str(scratch))}/\S+ is not the folder that rank 0 sees"
    assert re.search(unseen, failed["save and resume"])
    assert {"data", "pipeline", "context", "experts", "calibration"} < set(parts(log, "pass"))


def test_a_node_that_cannot_see_the_plans_is_named(slurm, tmp_path):
    hide = hide_from_n2(tmp_path / ".mplan-jobs")
    log = submit(slurm, write_script(tmp_path, {"cluster.nodes": 2}, "--no-gpus", before_mrun=hide), "FAILED")
    assert re.search(r"on n2: cannot read \S+/\.mplan-jobs/.*a folder that all nodes share", log)


def test_one_rank_runs_by_bash_alone(tmp_path):
    log = by_bash(write_script(tmp_path, {}, "--no-gpus"), status=0)
    assert list(parts(log, "pass")) == ["save and resume", "speed of data", "calibration"]


def test_a_runs_folder_is_left_alone(tmp_path):
    saves = tmp_path / "saves"
    train(tmp_path / "run", TINY_LLAMA | {"checkpoint.dir": str(saves)})
    before = sorted(saves.rglob("*"))
    script = write_script(tmp_path, {"checkpoint.dir": str(saves)}, "--no-gpus")
    assert f"{saves} holds a run's checkpoints" in by_bash(script, status=1)
    assert sorted(saves.rglob("*")) == before


@pytest.mark.parametrize("setting", ["model.layers=3", "data.paths=[]", "checkpoint.init_from=run"])
def test_only_the_sites_keys_can_be_set(tmp_path, setting):
    result = run("mplan", "selftest", "--set", setting, cwd=tmp_path, status=1)
    assert f"--set cannot change `{setting.split('=')[0]}`" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"cluster.profile": "dgx-a100", "cluster.nodes": 4},
        {"cluster.nodes": 3, "cluster.gpus_per_node": 3},
        {"cluster.nodes": 11},
    ],
)
def test_its_models_suit_any_cluster(tmp_path, settings):
    script = write_script(tmp_path, settings)
    assert f"#SBATCH --nodes={settings['cluster.nodes']}\n" in script.read_text()
    subprocess.run(["bash", "-n", script], check=True)


@pytest.mark.gpu
def test_it_passes_on_a_shared_gpu(tmp_path):
    log = by_bash(write_script(tmp_path, TWO_BY_TWO), "--share-gpu", status=0)
    assert parts(log, "skip") == {}
    assert re.search(r"ranks 0-3 on .*; \d+ kernel cases", log)


@pytest.mark.gpu
def test_a_wrong_kernel_and_a_wrong_collective_are_named_on_a_gpu(tmp_path):
    script = write_script(tmp_path, {"cluster.nodes": 2}, before_mrun=f"{PRELOAD} PLANTED_FAULTS=cublas,nccl")
    failed = parts(by_bash(script, "--share-gpu", status=1), "FAIL")
    assert "GEMMs in bf16: gemm.out" in failed["kernels"]
    assert re.findall(r"the (\w+) among", failed["collectives"]) == ["reduce_scatter"]
    assert "distributed optimizer" in failed
    assert "pipeline" not in failed
