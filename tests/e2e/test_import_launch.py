"""`mplan import` on launches that lie behind `sbatch`, or that start another program than pretrain_gpt.py."""

import pytest

from support.importing import LAUNCH, SMALL, assert_holds, config_of, imported, refusal

HEAD = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=2 --gres=gpu:2\n"
START = f"srun python pretrain_gpt.py {SMALL}"
JOB = f"{HEAD}{START} --seed $SEED\n"


@pytest.mark.parametrize(
    "script",
    [
        f"SEED=7\nsbatch <<END\n{JOB}END",
        f"export SEED=7\nsbatch --parsable <<'END'\n{JOB}END",
        f"SEED=7\ncat <<END | sbatch\n{JOB}END",
        f"SEED=7\ncat > made.sh <<END\n{JOB}END\nsbatch made.sh",
        f"echo '{HEAD}' > job.sbatch; echo '{START} --seed 7' >> job.sbatch; sbatch ./job.sbatch",
        f"sbatch -N 2 --ntasks-per-node 2 --wrap '{START} --seed 7'",
        "SEED=7 sbatch -vJ name --exclusive job.sbatch",
        "export SEED=7; sbatch < job.sbatch",
        "exec env SEED=7 /usr/bin/sbatch $(dirname $0)/job.sbatch",
        "export SEED=1; sbatch --export=SEED=7 job.sbatch",
        "for i in 1 2 3; do ID=$(sbatch --export ALL,SEED=7 -d afterany:$ID job.sbatch); done",
        "sbatch --wrap 'SEED=7 sbatch job.sbatch'",
    ],
)
def test_a_submitted_job_is_followed(script, tmp_path):
    (tmp_path / "job.sbatch").write_text(JOB)
    report, messages = imported(tmp_path, script)
    assert_holds(report["config"], {"train.seed": 7, "cluster.nodes": 2, "cluster.gpus_per_node": 2})
    assert "[late-directive]" not in messages


def test_the_job_gets_its_options_arguments_and_only_exported_variables(tmp_path):
    flags = "--seed ${SEED:-$1} --num-layers $SLURM_NNODES --save saves"
    (tmp_path / "job.sbatch").write_text(f"{HEAD}{START} {flags}")
    expected = {"train.seed": 5, "cluster.nodes": 4, "model.layers": 4, "checkpoint.dir": "/runs/saves"}
    for submit in ("SEED=7; sbatch", "export SEED=7; sbatch --export=NONE"):
        assert_holds(config_of(tmp_path, f"{submit} --nodes 4 -D /runs job.sbatch 5"), expected)
    assert "--env N=VALUE" in refusal(tmp_path, "N=$(count); sbatch --nodes $N job.sbatch 5")


def test_a_fault_is_placed_in_the_job(tmp_path):
    (tmp_path / "job.sbatch").write_text(f"{HEAD}{START} \\\n --xielu")
    assert "job.sbatch:4:2: error: `--xielu`" in refusal(tmp_path, "sbatch job.sbatch")
    assert "run.sh:5:2: error: `--xielu`" in refusal(
        tmp_path, f"sbatch <<END\n{HEAD}{START} \\\n --xielu\nEND"
    )


def test_the_user_chooses_among_jobs(tmp_path):
    (tmp_path / "job.sbatch").write_text(JOB)
    script = "export SEED=7; for nodes in 1 4; do sbatch -N $nodes job.sbatch; done"
    assert "2 different runs" in refusal(tmp_path, script)
    assert config_of(tmp_path, script, "--launch", 2)["cluster"]["nodes"] == 4


@pytest.mark.parametrize("entry", ["pretrain_gpt.py", "train.py"])
def test_a_job_that_submits_itself_again_is_one_run(entry, tmp_path):
    script = f"{HEAD}srun python {entry} {SMALL} --seed ${{1:-7}}\nsbatch $0 8"
    assert config_of(tmp_path, script)["train"]["seed"] == 7


@pytest.mark.parametrize("change", ["sed -i s/7/8/ made.sh", "if probe; then echo x >> made.sh; fi"])
def test_a_job_whose_text_is_not_known_is_not_guessed(change, tmp_path):
    script = f"SEED=7\ncat > made.sh <<END\n{JOB}END\n{change}\nsbatch made.sh"
    assert "hands over to `made.sh`" in refusal(tmp_path, script)


@pytest.mark.parametrize(
    ("start", "name"),
    [
        ("torchrun --nproc-per-node 2 $ROOT/pretrain_llama.py", "pretrain_llama.py"),
        ("python -m torch.distributed.run --nproc-per-node 2 train.py --wandb-project a.py", "train.py"),
        ("torchrun --nproc-per-node 2 -m lab.pretrain", "lab.pretrain"),
    ],
)
def test_a_renamed_entry_point_is_read(start, name, tmp_path):
    report, messages = imported(tmp_path, f"python prepare.py --seed 1\n{start} {SMALL}")
    assert_holds(report["config"], {"model.layers": 4, "cluster.gpus_per_node": 2})
    assert f"run.sh:2:1: warning: `{name}` is read as pretrain_gpt.py" in messages


def test_a_tool_with_megatrons_flags_is_no_second_launch(tmp_path):
    (tmp_path / "job.sbatch").write_text(JOB)
    script = f"python convert.py {SMALL} --seed 1\nSEED=7 sbatch job.sbatch"
    assert config_of(tmp_path, script)["train"]["seed"] == 7


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"torchrun pretrain_bert.py {SMALL}", "`pretrain_bert.py`, which does not pre-train a GPT model"),
        (f"torchrun --nnodes $N $PROGRAM {SMALL}", "--env PROGRAM=VALUE"),
        ("torchrun train.py --config run.yaml", "run.sh:1:1 starts `train.py`, but not with"),
        ("sbatch $0", "found no launch"),
    ],
)
def test_what_is_no_launch_is_pointed_to(script, message, tmp_path):
    assert message in refusal(tmp_path, script)


def test_a_wandb_project_is_pointed_to_mtrack(tmp_path):
    flags = "--wandb-project p --wandb-entity team --wandb-exp-name 'a $b'"
    assert "mtrack FILE --wandb team/p --name 'a $b'`" in imported(tmp_path, f"{LAUNCH} {flags}")[1]
    assert "mtrack" not in imported(tmp_path, LAUNCH)[1]


def test_flags_that_would_be_missed_are_named_with_what_takes_their_place(tmp_path):
    instead = {
        "--log-params-norm": "log.norms_interval",
        "--profile": "mrun --profile",
        "--fp8-dot-product-attention": "train.fp8_attention",
        "--fp8-output-proj": "train.fp8_head",
    }
    notes = imported(tmp_path, f"{LAUNCH} {' '.join(instead)}")[1]
    for flag, other in instead.items():
        assert f"left out `{flag}`; `{other}`" in notes
