"""Job scripts, run by bash against stand-ins for the scheduler's programs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import clean_environment, free_ports
from support.product import BIN, TINY_LLAMA, compile_plan, read_metrics, run, write_config

TWO_BY_TWO = TINY_LLAMA | {"cluster.nodes": 2, "cluster.gpus_per_node": 2, "parallel.tensor": 2}
AWKWARD = "a b 'c' \"d\" $(touch hit) `touch hit` \\ ; * ! é"


def stand_in(folder, name, text):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin" / name).write_text(text)
    (folder / "bin" / name).chmod(0o755)


def execute(folder, script, *arguments, **variables):
    (folder / "job.sh").write_text(script)
    environment = clean_environment(**{"MPLAN_CACHE": folder / "cache"} | variables)
    environment["PATH"] = f"{folder}/bin:{environment['PATH']}"
    return subprocess.run(
        ["bash", "job.sh", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def srun_call(folder, settings, *arguments, **variables):
    """What the script gives srun: the words after its own options, and the environment."""
    stand_in(
        folder,
        "srun",
        f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))",
    )
    script = run(
        "mplan", "sbatch", compile_plan(folder, TINY_LLAMA | settings), "--mrun", "/opt/my mrun"
    ).stdout
    result = execute(folder, script, *arguments, **variables)
    assert result.returncode == 0, result.stderr
    assert not (folder / "hit").exists()
    words, environment = json.loads(result.stdout)
    assert words[:4] == [
        "--kill-on-bad-exit=1",
        "--distribution=block",
        "--cpu-bind=none",
        f"--cpus-per-task={variables.get('SLURM_CPUS_PER_TASK', 1)}",
    ]
    return words[4:], environment


def copy_in(folder):
    [copy] = (folder / ".mplan-jobs").iterdir()
    return str(copy)


def directives(script, prefix):
    """Schedulers stop reading at the first command."""
    head = script[: script.index("\nset ")].splitlines()
    return [line.removeprefix(f"{prefix} ") for line in head if line.startswith(prefix)]


@pytest.mark.parametrize(
    ("scheduler", "prefix", "expected"),
    [
        (
            "slurm",
            "#SBATCH",
            {
                "--nodes=2",
                "--ntasks-per-node=2",
                "--gpus-per-node=2",
                "--cpus-per-task=6",
                "--partition=gpu",
                "--account=lab",
                "--time=1-02:30",
                "--open-mode=append",
                "--mem=8G",
            },
        ),
        ("pbs", "#PBS", {"-l select=2:ncpus=12:mem=8gb:ngpus=2", "-l walltime=26:30:00", "-q gpu", "-A lab"}),
        ("cobalt", "#COBALT", {"-n 2", "-t 1590", "-q gpu", "-A lab"}),
    ],
)
def test_the_script_asks_for_the_plans_nodes(tmp_path, scheduler, prefix, expected):
    job = {"job.partition": "gpu", "job.account": "lab", "job.time_limit": "1-02:30", "job.cpus_per_task": 6}
    plan = compile_plan(tmp_path, TWO_BY_TWO | job)
    assert expected <= set(directives(run("mplan", "sbatch", plan, "--scheduler", scheduler).stdout, prefix))
    assert "gpus" not in " ".join(
        directives(run("mplan", "sbatch", plan, "--scheduler", scheduler, "--no-gpus").stdout, prefix)
    )


def request(folder, settings, scheduler="slurm", **variables):
    plan = compile_plan(folder, TWO_BY_TWO | settings)
    script = run("mplan", "sbatch", plan, "--scheduler", scheduler, env=clean_environment(**variables)).stdout
    return directives(script, {"slurm": "#SBATCH", "pbs": "#PBS", "cobalt": "#COBALT"}[scheduler])


def test_a_large_model_gets_memory_for_its_checkpoint_and_cores_for_its_threads(tmp_path):
    options = ["--set=checkpoint.dir=saves", "--set=data.synthetic=true"]
    script = run("mplan", "sbatch", "llama2-70b", *options, cwd=tmp_path).stdout
    # Each of eight ranks has 12.1 GiB of a checkpoint, and 4 GiB for its libraries.
    assert {"--mem=130G", "--cpus-per-task=8"} <= set(directives(script, "#SBATCH"))
    errors = run(
        "mplan", "sbatch", "llama2-70b", *options, "--set=job.memory_gib=90", cwd=tmp_path, status=1
    ).stderr
    assert "set it to 130, or leave it out" in errors


def test_the_memory_covers_the_order_of_a_whole_corpus_and_capture(tmp_path):
    # Empty files the size of 2^30 documents and 2^30 samples, which take 4.5 and 12 bytes each.
    for ending, size in (("idx", 20 << 30), ("bin", 2 * 16 << 30)):
        with (tmp_path / f"corpus.{ending}").open("w") as file:
            file.truncate(size)
    assert "--mem=25G" in request(tmp_path, {"data.paths": ["$DATA/corpus"]}, DATA=tmp_path)
    capture = {"capture.hooks": ["hidden-states"], "capture.host_gib": 3, "train.global_batch": 1 << 22}
    assert "--mem=14G" in request(tmp_path, capture)


def test_the_config_adds_to_the_request_and_overrules_it(tmp_path):
    assert {"--mem=1536M", "--qos=long"} <= set(request(tmp_path, {"job.memory_gib": 1.5, "job.qos": "long"}))
    assert {"--mem=0", "--exclusive"} <= set(request(tmp_path, {"job.exclusive": True}))
    more = ["--mem-per-gpu=9G", "--gpus-per-node=", "--gres=gpu:2", '--comment="$(touch hit)"']
    lines = request(tmp_path, {"job.directives": more})
    assert [line for line in lines if line.startswith(("--mem", "--g", "--com"))] == [more[0], *more[2:]]
    lines = request(
        tmp_path, {"job.exclusive": True, "job.directives": ["-l filesystems=home", "-j eo"]}, "pbs"
    )
    assert lines[2:] == ["-l place=scatter:excl", "-V", "-l filesystems=home", "-j eo"]
    assert request(tmp_path, {"job.directives": ["--attrs a=b"]}, "cobalt")[-1] == "--attrs a=b"
    config = write_config(tmp_path, TINY_LLAMA | {"job.directives": ["--hold\ntouch hit"]})
    assert "job.directives" in run("mplan", "sbatch", config, cwd=tmp_path, status=1).stderr


def test_text_stays_text(tmp_path):
    folder = tmp_path / f"{AWKWARD}\r\n#SBATCH x"
    words, environment = srun_call(
        folder, {"job.environment": [f"NOTE={AWKWARD}"]}, "--metrics", AWKWARD, SLURM_CPUS_PER_TASK=6, RANK=5
    )
    assert words == ["/opt/my mrun", copy_in(folder), "--device", "cuda", "--metrics", AWKWARD]
    assert environment["NOTE"] == AWKWARD
    assert environment["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert environment["SLURM_EXPORT_ENV"] == "ALL"
    assert "RANK" not in environment


CONTAINER = {
    "job.container_image": "~/my $$image's.sqsh",
    "job.container_mounts": ["${SPACE}/in $(touch hit)", "$SPACE:/data:ro"],
    "job.environment": ["NCCL_DEBUG=INFO"],
}


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_containers_expand_variables_as_data_paths_do(tmp_path, runtime):
    settings = CONTAINER | {"job.container_runtime": runtime}
    words, _ = srun_call(tmp_path, settings, SPACE="/a b", HOME="/home/me")
    plan, image = copy_in(tmp_path), "/home/me/my $image's.sqsh"
    mounts = [
        f"{tmp_path}:{tmp_path}",
        f"{plan}:{plan}",
        "/a b/in $(touch hit):/a b/in $(touch hit)",
        "/a b:/data:ro",
    ]
    outside = {
        "pyxis": [
            f"--container-image={image}",
            "--container-readonly",
            f"--container-mounts={','.join(mounts)}",
            f"--container-workdir={tmp_path}",
        ],
        "apptainer": ["apptainer", "exec", "--nv", "--pwd", str(tmp_path), "--bind", ",".join(mounts), image],
    }
    restore = 'export NCCL_DEBUG="$MRUN_SET_NCCL_DEBUG" && exec "$@"'
    assert words == [*outside[runtime], "sh", "-c", restore, "sh", "/opt/my mrun", plan, "--device", "cuda"]


def test_a_containers_library_path_keeps_its_own_folders(tmp_path):
    settings = CONTAINER | {"job.container_runtime": "apptainer", "job.environment": ["LD_LIBRARY_PATH=/efa"]}
    words, environment = srun_call(tmp_path, settings, SPACE="/a", HOME="/home/me")
    inside = [*words[words.index("sh") :][:4], "printenv", "LD_LIBRARY_PATH"]
    found = subprocess.check_output(inside, env=environment | {"LD_LIBRARY_PATH": "/driver"}, text=True)
    assert found == "/efa:/driver\n"


def test_the_submitting_allocations_memory_does_not_reach_srun(tmp_path):
    _, environment = srun_call(tmp_path, {}, SLURM_MEM_PER_CPU=1000, SLURM_MEM_PER_GPU=1000)
    assert not {"SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"} & environment.keys()


def mounts_of(words):
    """Beyond the working folder and the plan."""
    [option] = [word for word in words if word.startswith("--container-mounts=")]
    return option.partition("=")[2].split(",")[2:]


PYXIS = {"job.container_runtime": "pyxis", "job.container_image": "image.sqsh"}


def test_a_container_gets_every_folder_that_the_run_uses(tmp_path):
    work, far = tmp_path / "work", tmp_path / AWKWARD
    for name in (
        "data/a.bin",
        "data/a.idx",
        "linked/b.bin",
        "linked/b.idx",
        "hub/blobs/1",
        "hub/model/config.json",
    ):
        (far / name).parent.mkdir(parents=True, exist_ok=True)
        (far / name).touch()
    (far / "hub/model/model.safetensors").symlink_to("../blobs/1")
    (far / "logs").mkdir()
    work.mkdir()
    (work / "near").symlink_to(far / "linked")
    settings = PYXIS | {
        "job.container_mounts": ["/elsewhere:/given"],
        "checkpoint.dir": "$FAR/runs/saves",
        "checkpoint.init_from": "$FAR/hub/model",
        "log.tensorboard_dir": "../events",
        "data.cache_dir": "/given/order",
        "data.paths": ["$FAR/data/a", "near/b.idx", "$THE_IMAGES/c"],
    }
    arguments = ["--metrics", far / "logs/metrics", f"--capture-dir={far}/rows", "--dump-tensors", "tensors"]
    words, environment = srun_call(
        work, settings, *arguments, FAR=far, SLURM_JOB_ID=5, MPLAN_CACHE=far / "cache"
    )
    names = ["hub/model", "hub/blobs", "data", "linked", "logs", "rows", "cache"]
    folders = [far / "runs/saves", tmp_path / "events", *(far / name for name in names)]
    assert mounts_of(words) == [*(f"{folder}:{folder}" for folder in folders), "/elsewhere:/given"]
    assert all(folder.is_dir() for folder in [*folders, work / "tensors"])
    assert environment["MPLAN_CACHE"] == str(far / "cache")


@pytest.mark.parametrize(
    ("name", "message"), [("a,b", "a comma or a colon"), ("file/saves", "cannot be made")]
)
def test_a_job_that_would_save_inside_its_container_does_not_start(tmp_path, name, message):
    (tmp_path / "file").touch()
    plan = compile_plan(tmp_path / "work", TINY_LLAMA | PYXIS | {"checkpoint.dir": str(tmp_path / name)})
    stand_in(plan.parent, "srun", "#!/bin/sh\n")
    result = execute(plan.parent, run("mplan", "sbatch", plan).stdout, SLURM_JOB_ID=5)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("has_devices", "given", "expected"), [(True, "", "all"), (False, "", "none"), (True, "0,1", "0,1")]
)
def test_pyxis_is_told_of_infiniband_where_there_is_any(tmp_path, has_devices, given, expected):
    stand_in(tmp_path, "ls", f"#!/bin/sh\nexit {0 if has_devices else 2}\n")
    _, environment = srun_call(tmp_path, PYXIS, MELLANOX_VISIBLE_DEVICES=given)
    assert environment["MELLANOX_VISIBLE_DEVICES"] == expected


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "cobalt"])
def test_each_job_draws_a_secret_that_only_its_ranks_see(tmp_path, scheduler):
    plan = compile_plan(
        tmp_path, TWO_BY_TWO | {"job.container_runtime": "apptainer", "job.container_image": "a.sif"}
    )
    script, variables = script_for(tmp_path, plan, "--scheduler", scheduler)
    (tmp_path / "nodes").write_text("127.0.0.1\nlocalhost\n")
    stand_in(tmp_path, "apptainer", '#!/bin/bash\necho "$@"\necho "$MRUN_SECRET" >>secrets\n')
    stand_in(tmp_path, "ssh", '#!/bin/bash\necho "$@"\nexec env -i "PATH=$PATH" "${@:4}"\n')
    stand_in(tmp_path, "scontrol", "#!/bin/sh\necho NodeAddr=127.0.0.1\n")
    variables |= {"SLURM_PROCID": 0, "SLURMD_NODENAME": "n1", "SHELLOPTS": "xtrace", "MRUN_SECRET": "stale"}
    drawn = set()
    for _ in range(2):
        result = execute(tmp_path, script, **variables)
        assert result.returncode == 0, result.stderr
        secret, *others = (tmp_path / "secrets").read_text().splitlines()
        assert others == ([] if scheduler == "slurm" else [secret])
        assert len(bytes.fromhex(secret)) == 32
        assert secret not in result.stdout + result.stderr
        drawn.add(secret)
        (tmp_path / "secrets").unlink()
    assert len(drawn) == 2


@pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
def test_a_run_whose_checkpoints_vanish_does_not_start_again_unasked(tmp_path, scheduler):
    plan = compile_plan(tmp_path, TINY_LLAMA | {"checkpoint.dir": "saves"})
    script, variables = script_for(tmp_path, plan, "--scheduler", scheduler)
    assert execute(tmp_path, script, "--stop-after=1", SLURM_JOB_ID=5, **variables).returncode == 0
    shutil.rmtree(tmp_path / "saves")
    result = execute(tmp_path, script, SLURM_JOB_ID=6, **variables)
    [mark] = tmp_path.glob(".mrun-resumes-*")
    assert result.returncode == 1
    assert f"to start again from step 0, remove {mark}" in result.stderr
    mark.unlink()
    assert execute(tmp_path, script, SLURM_JOB_ID=7, **variables).returncode == 0
    assert not list(tmp_path.glob(".mrun-*"))


def test_a_variable_beats_the_images_and_stays_off_the_command_line(tmp_path):
    settings = CONTAINER | {"job.container_runtime": "pyxis", "job.environment": [f"NOTE={AWKWARD}"]}
    words, environment = srun_call(tmp_path, settings, SPACE="/a b")
    assert not any(AWKWARD in word for word in words)
    inside = [*words[words.index("sh") : words.index("/opt/my mrun")], "printenv", "NOTE"]
    environment["NOTE"] = "the image's"
    assert subprocess.check_output(inside, env=environment, cwd=tmp_path, text=True) == f"{AWKWARD}\n"


def test_an_unset_variable_stops_the_script(tmp_path):
    plan = compile_plan(tmp_path, TINY_LLAMA | CONTAINER | {"job.container_runtime": "pyxis"})
    stand_in(tmp_path, "srun", "#!/bin/sh\n")
    result = execute(tmp_path, run("mplan", "sbatch", plan).stdout, SPACE="")
    assert result.returncode == 1
    assert "SPACE" in result.stderr
    assert "Pyxis is a Slurm plugin" in run("mplan", "sbatch", plan, "--scheduler", "pbs", status=1).stderr


@pytest.mark.parametrize(("folder", "sign"), [("a,b", "comma"), ("12:30", "colon")])
def test_a_plan_that_no_container_can_mount_is_refused(tmp_path, folder, sign):
    plan = compile_plan(tmp_path / folder, TINY_LLAMA | CONTAINER | {"job.container_runtime": "apptainer"})
    assert f"because of its {sign}" in run("mplan", "sbatch", plan, status=1).stderr


def script_for(folder, source, *options):
    """With what a job of one node needs under any of the schedulers."""
    stand_in(folder, "srun", '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec "$@"\n')
    (folder / "nodes").write_text("127.0.0.1\n")
    variables = {"PBS_O_WORKDIR": folder}
    for scheduler in ("PBS", "COBALT"):
        variables |= {f"{scheduler}_NODEFILE": folder / "nodes", f"{scheduler}_JOBID": "5"}
    return run("mplan", "sbatch", source, "--no-gpus", *options, cwd=folder).stdout, variables


@pytest.mark.parametrize(
    ("scheduler", "source"),
    [("slurm", "plan.pb"), ("slurm", "run.toml"), ("pbs", "plan.pb"), ("cobalt", "run.toml")],
)
def test_a_job_runs_the_plan_that_its_script_was_written_for(tmp_path, scheduler, source):
    compile_plan(tmp_path, TINY_LLAMA | {"train.steps": 2})
    script, variables = script_for(tmp_path, source, "--scheduler", scheduler)
    assert str(BIN.resolve() / "mrun") in script
    compile_plan(tmp_path, TINY_LLAMA | {"train.steps": 5})
    script_for(tmp_path, source, "--scheduler", scheduler)
    for _ in ("after another compile", "with the files gone"):
        result = execute(tmp_path, script, "--metrics", "metrics", **variables)
        assert result.returncode == 0, result.stderr
        for name in ("plan.pb", "run.toml"):
            (tmp_path / name).unlink(missing_ok=True)
    assert [record["step"] for record in read_metrics(tmp_path / "metrics")] == [1, 2, 1, 2]


def test_a_job_whose_copy_is_lost_or_replaced_runs_nothing(tmp_path):
    plan = compile_plan(tmp_path, TINY_LLAMA)
    script, _ = script_for(tmp_path, plan)
    copy = Path(copy_in(tmp_path))
    for spoil in (lambda: run("mplan", "compile", "demo", "-o", copy), copy.unlink):
        spoil()
        result = execute(tmp_path, script)
        assert result.returncode == 1
        assert "is not the plan that this script was written for" in result.stderr
        assert script_for(tmp_path, plan)[0] == script
        assert copy.read_bytes() == plan.read_bytes()


def test_a_jobs_copy_gives_no_script_without_its_variables(tmp_path):
    run("mplan", "sbatch", compile_plan(tmp_path, TINY_LLAMA | {"job.environment": ["A=b"]}))
    assert "lacks the value of `A`" in run("mplan", "sbatch", copy_in(tmp_path), status=1).stderr


def test_a_plan_in_a_read_only_folder_is_copied_to_the_working_one(tmp_path):
    plan = compile_plan(tmp_path / "theirs", TINY_LLAMA)
    plan.parent.chmod(0o555)
    bound_by_modes = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    script = subprocess.check_output(
        [*bound_by_modes, BIN / "mplan", "sbatch", plan], cwd=tmp_path, text=True
    )
    assert f"plan={copy_in(tmp_path)}\n" in script


def run_over_ssh(folder, scheduler, nodes, ssh='cd / && exec env -i PATH=/usr/bin:/bin "${@:4}"'):
    """Like the real one, this ssh keeps neither the folder nor the variables."""
    plan = compile_plan(
        folder, TWO_BY_TWO | {"data.paths": ["$CORPUS/text"], "data.split": [1, 0, 0], "model.vocab": 257}
    )
    (folder / "text.txt").write_text("Some words to train on. " * 100)
    run("mdata", "tokenize", folder / "text.txt", "-o", folder / "text")
    stand_in(folder, "ssh", f"#!/bin/bash\n{ssh}\n")
    (folder / "nodes").write_text("".join(f"{node}\n" for node in nodes))
    variables = {
        f"{scheduler.upper()}_NODEFILE": folder / "nodes",
        f"{scheduler.upper()}_JOBID": "5.server",
        "PBS_O_WORKDIR": folder,
    }
    script = run("mplan", "sbatch", plan, "--scheduler", scheduler, "--no-gpus").stdout
    return execute(
        folder, script, "--metrics", AWKWARD, CORPUS=".", MASTER_PORT=free_ports(1)[0], **variables
    )


@pytest.mark.parametrize("scheduler", ["pbs", "cobalt"])
def test_pbs_and_cobalt_scripts_train(tmp_path, scheduler):
    folder = tmp_path / AWKWARD
    result = run_over_ssh(folder, scheduler, ["127.0.0.1", "127.0.0.1", "localhost", "localhost"])
    assert result.returncode == 0, result.stderr
    assert [record["step"] for record in read_metrics(folder / AWKWARD)] == [1, 2, 3]


def test_too_few_nodes_or_an_unreachable_one_end_the_job(tmp_path):
    result = run_over_ssh(tmp_path / "few", "pbs", ["127.0.0.1"])
    assert (result.returncode, result.stderr) == (1, "the plan is for 2 nodes, but this job has 1\n")
    assert run_over_ssh(tmp_path / "down", "pbs", ["127.0.0.1", "localhost"], ssh="exit 255").returncode == 1


def test_a_margin_that_fills_the_time_limit_is_refused(tmp_path):
    settings = {"checkpoint.dir": "saves", "checkpoint.margin_seconds": 900, "job.time_limit": "10"}
    errors = run("mplan", "sbatch", compile_plan(tmp_path, TINY_LLAMA | settings), status=1).stderr
    assert "leaves nothing of `job.time_limit`" in errors


@pytest.mark.parametrize("scheduler", ["pbs", "cobalt"])
def test_a_time_limit_of_zero_is_none(tmp_path, scheduler):
    def script(limit):
        plan = compile_plan(tmp_path, TINY_LLAMA | {"checkpoint.dir": "saves", "job.time_limit": limit})
        text = run("mplan", "sbatch", plan, "--scheduler", scheduler).stdout
        return [line for line in text.splitlines() if not line.startswith(("plan=", "if [[ $(od "))]

    assert script("0") == script(None) != script("10")
