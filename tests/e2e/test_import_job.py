"""How `mplan import` reads a job's directives and launchers."""

import re

import pytest
import tomllib

from support.importing import LAUNCH, SMALL, assert_holds, config_of, import_text, imported
from support.product import run

JOBS = {
    "#SBATCH -N 2 -p gpu -A lab # why\n#SBATCH -C a&b --time=1-00:00:00 --gres=gpu:a100:4 -c 32\n"
    "srun torchrun --nnodes $(wc -l <hosts) --nproc-per-node gpu": {
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 4,
        "job.partition": "gpu",
        "job.account": "lab",
        "job.time_limit": "1-00:00:00",
        "job.cpus_per_task": 8,
        "job.directives": ["--constraint=a&b"],
    },
    "#SBATCH -N1 --mem=512000 -q long --exclusive -x n[1-2] --comment 'a b' -o log\nsrun --mem=1G python": {
        "job.memory_gib": 500,
        "job.qos": "long",
        "job.exclusive": True,
        "job.directives": ['--comment="a b"', "--exclude=n[1-2]"],
    },
    "#SBATCH -N1 --mem 0 --exclusive=user\nsrun --exclusive python": {
        "job.exclusive": False,
        "job.directives": ["--exclusive=user", "--mem=0"],
    },
    "#SBATCH -N1 --mem=1TB --qos=debug\nsrun python": {"job.memory_gib": 1024, "job.qos": "debug"},
    "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=1\n#SBATCH --gpus-per-node=mi250:8\n"
    "srun python -m torch.distributed.run --nnodes=2 --nproc_per_node=2": {
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 2,
    },
    "#SBATCH --nodes=2 --ntasks-per-node=4\n##SBATCH --nodes=3\ndate\n#SBATCH --nodes=9\nsrun python": {
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 4,
    },
    "#SBATCH -N2 --ntasks-per-node=1 --gpus-per-node=4 -c 32\nsrun launch.sh": {
        "cluster.gpus_per_node": 4,
        "job.cpus_per_task": 8,
    },
    "#SBATCH -N2 -n8\nsrun python": {"cluster.nodes": 2, "cluster.gpus_per_node": 4},
    "#PBS -l select=2:ncpus=64:ngpus=4,walltime=01:30:00\n#PBS -q debug\nmpiexec -n $(count) python": {
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 4,
        "job.time_limit": "01:30:00",
        "job.partition": "debug",
    },
    "#COBALT -n 4 -t 60 -A lab\n"
    "mpirun -np $((COBALT_JOBSIZE * 2)) --map-by ppr:2:node -x NCCL_DEBUG=INFO python": {
        "cluster.nodes": 4,
        "cluster.gpus_per_node": 2,
        "job.environment": ["NCCL_DEBUG=***"],
    },
    "deepspeed --num_nodes 2 --num_gpus=4": {"cluster.nodes": 2, "cluster.gpus_per_node": 4},
    "srun --container-image $(pwd)/a.sqsh --container-mounts=$DATA:/data,/x python": {
        "job.container_runtime": "pyxis",
        "job.container_image": "${PWD}/a.sqsh",
        "job.container_mounts": ["${DATA}:/data", "/x"],
    },
    "srun singularity exec --nv -B /a --pwd /w --bind /b:/c m.sif python": {
        "job.container_runtime": "apptainer",
        "job.container_image": "m.sif",
        "job.container_mounts": ["/a", "/b:/c"],
    },
}


@pytest.mark.parametrize("start", JOBS, ids=range(len(JOBS)))
def test_the_job_comes_from_directives_and_launchers(start, tmp_path):
    assert_holds(config_of(tmp_path, f"#!/bin/bash\n{start} pretrain_gpt.py {SMALL}"), JOBS[start])


@pytest.mark.parametrize(
    ("start", "nodes", "gpus", "warning"),
    [
        ("srun torchrun --nnodes 2 --nproc_per_node 4", 2, 4, None),
        ("srun torchrun $OPTIONS", 2, 4, None),
        ("torchrun --standalone --nproc_per_node 4", 1, 4, "idle-gpus"),
        ("srun torchrun --nnodes 2", 2, 1, "idle-gpus"),
        ("python", 1, 1, "idle-gpus"),
        ("srun --ntasks-per-node=1 python", 2, 1, "idle-gpus"),
        ("#SBATCH --ntasks-per-node=4\nsrun -n4 python", 2, 2, "idle-gpus"),
        ("#SBATCH --ntasks-per-node=1\nmpirun -np 8 python", 2, 4, None),
        ("#SBATCH --ntasks-per-node=1\nmpirun -np $(count) python", 2, 4, "guessed-cluster"),
        ("srun -n2 launch.sh python", 2, 4, "guessed-cluster"),
    ],
)
def test_only_the_ranks_that_start_count(start, nodes, gpus, warning, tmp_path):
    script = f"#!/bin/bash\n#SBATCH -N2 --gpus-per-node=4\n{start} pretrain_gpt.py {SMALL}"
    report, messages = imported(tmp_path, script, "--drop=global-batch-size")
    expected = {"cluster.nodes": nodes, "cluster.gpus_per_node": gpus, "train.global_batch": 2 * nodes * gpus}
    assert_holds(report["config"], expected)
    assert re.findall(r"\[(idle-gpus|guessed-cluster)\]", messages) == ([warning] if warning else [])


def test_a_hostfile_may_name_any_number_of_nodes(tmp_path):
    script = f"deepspeed --hostfile hosts --num_gpus 8 pretrain_gpt.py {SMALL}"
    assert "[guessed-cluster]" in import_text(tmp_path, script).stderr


def test_exported_nccl_settings_reach_the_job_script(tmp_path):
    script = f"export NCCL_IB_HCA='^mlx5_0' OTHER=1\nNCCL_LOCAL=1\n{LAUNCH}\nexport NCCL_LATE=1"
    import_text(tmp_path, script, "-o", "run.toml")
    job = run("mplan", "sbatch", "run.toml", cwd=tmp_path).stdout
    assert re.findall(r"^export '?((?:NCCL|OTHER)[^'\n]*)", job, re.MULTILINE) == ["NCCL_IB_HCA=^mlx5_0"]


@pytest.mark.parametrize("prefix", ["APPTAINERENV_", "SINGULARITYENV_"])
def test_settings_for_the_container_are_carried_over(prefix, tmp_path):
    script = f"""export NCCL_DEBUG=WARN {prefix}NCCL_DEBUG=INFO {prefix}NCCL_ALGO=Tree {prefix}NCCL_KEY=hush
{prefix}FI_PROVIDER=cxi apptainer exec --env NCCL_ALGO=Ring image.sif {LAUNCH}
"""
    expected = ["FI_PROVIDER=cxi", "NCCL_ALGO=Ring", "NCCL_DEBUG=INFO"]
    assert tomllib.loads(import_text(tmp_path, script).stdout)["job"]["environment"] == expected
