"""Every file that a program reads or writes, under a name that a shell or a format could trip over."""

import json
import os
import shlex
import subprocess

import pytest

from support.processes import clean_environment, free_ports
from support.product import BIN, TINY_LLAMA, read_metrics, run

ODD = "a b 'c' \"d\" é 世界 🌍 #{}%s&;`touch hit`\\*[1]"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / ODD).mkdir()
    return tmp_path / ODD


def write(path, settings):
    lines = (
        f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}\n" for key, value in settings.items()
    )
    path.write_text("".join(lines))
    return path


@pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
def test_from_text_to_a_fine_tuned_model(folder, scheduler):
    def at(name):
        return folder / f"{ODD} {name}"

    at("text.txt").write_text("Some text to learn from.\n\n" * 50)
    run("mdata", "tokenize", at("text.txt"), "-o", at("data"))
    assert json.loads(run("mdata", "inspect", at("data"), "--json").stdout)["prefix"] == str(at("data"))

    write(at("site.toml"), {"gpus_per_node": 1})
    base = write(at("base.toml"), TINY_LLAMA | {"model.vocab": 257, "cluster.profile": at("site.toml").name})
    places = {"data.paths": [at("data")], "checkpoint.dir": at("saved"), "log.tensorboard_dir": at("events")}
    config = write(at("run.toml"), {"extends": base.name, "data.split": [1]} | places)
    run("mplan", "compile", config, "-o", at("plan.pb"))

    # The job script, with stand-ins for the scheduler, and mrun itself under such a name.
    (folder / "bin").mkdir()
    stand_ins = {"srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"', "squeue": "echo NONE"}
    for name, text in stand_ins.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    at("mrun").symlink_to(BIN / "mrun")
    at("nodes").write_text("127.0.0.1\n")
    options = ["--scheduler", scheduler, "--no-gpus", "--mrun", at("mrun")]
    at("job.sh").write_text(run("mplan", "sbatch", at("plan.pb"), *options).stdout)
    job = {
        "PBS_JOBID": 1,
        "PBS_O_WORKDIR": folder,
        "PBS_NODEFILE": at("nodes"),
        "MASTER_PORT": free_ports(1)[0],
    }
    environment = clean_environment(**({"SLURM_JOB_ID": 1} if scheduler == "slurm" else job))
    environment["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    command = ["bash", at("job.sh"), "--metrics", at("metrics"), "--dump-tensors", at("tensors")]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=120)
    assert not (folder / "hit").exists()
    assert read_metrics(at("metrics"))[-1]["checkpoint"] == str(at("saved") / "step-00000003")
    assert os.listdir(at("events"))
    assert os.listdir(at("tensors"))
    if scheduler == "pbs":
        return

    run("mckpt", "verify", at("saved"))
    assert str(at("saved")) in run("mckpt", "list", at("saved")).stdout
    run("mckpt", "export", at("saved"), "-o", at("model"), "--tokenizer", "bytes")
    run("mckpt", "import", at("model"), "-o", at("imported"))
    run("mdata", "tokenize", at("text.txt"), "--tokenizer", at("imported") / "tokenizer", "-o", at("again"))
    assert at("again.bin").read_bytes() == at("data.bin").read_bytes()
    tuning = {"extends": at("imported") / "model.toml", "train.steps": 1, "train.global_batch": 1}
    run("mplan", "compile", write(at("tune.toml"), tuning), "-o", at("tune.pb"))
    assert str(at("imported")) in run("mrun", at("tune.pb"), "--device", "cpu").stdout


def test_reports_and_written_configs(folder):
    config = write(folder / f"{ODD}.toml", TINY_LLAMA | {"data.paths": [ODD]})
    page, trace, best = (folder / f"{ODD} {name}" for name in ("page", "trace", "best.toml"))
    run("mplan", "explain", config, "--html", page, "--trace", trace)
    assert page.stat().st_size > 0
    assert json.loads(trace.read_text())["traceEvents"]
    assert json.loads(run("mplan", "check", config, "--format", "json").stdout)[0]["config"] == str(config)
    run("mplan", "tune", config, "-o", best)
    assert json.loads(run("mplan", "explain", best, "--json").stdout)["config"]["data"]["paths"] == [ODD]


def test_an_imported_scripts_paths(folder):
    (folder / f"{ODD}.env").write_text(f"SAVE={shlex.quote(f'/{ODD}')}\n")
    script = folder / f"{ODD}.sh"
    script.write_text(
        f"source {shlex.quote(f'{ODD}.env')}\n"
        "python pretrain_gpt.py --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16"
        " --max-position-embeddings 16 --micro-batch-size 1 --train-iters 2 --lr 1e-3 --vocab-size 99"
        ' --tokenizer-type NullTokenizer --mock-data --save "$SAVE" --save-interval 1\n'
    )
    run("mplan", "import", script, "-o", folder / f"{ODD}.toml")
    config = json.loads(run("mplan", "explain", folder / f"{ODD}.toml", "--json").stdout)["config"]
    assert config["checkpoint"]["dir"] == f"/{ODD}"


def test_a_name_in_brackets_is_not_a_list(tmp_path):
    write(tmp_path / "[a,b]", TINY_LLAMA)
    assert "[a,b]" in run("mplan", "check", "[a,b]", cwd=tmp_path).stdout
    (tmp_path / "[1,2]").write_text("Some text.\n")
    run("mdata", "tokenize", "[1,2]", "-o", "[out]", cwd=tmp_path)
    assert (tmp_path / "[out].idx").exists()
