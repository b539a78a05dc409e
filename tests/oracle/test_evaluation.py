"""Each source's loss, and `mrun --evaluate`, against transformers."""

import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.corpus import write_dataset
from support.oracle import cross_entropy
from support.product import TINY_LLAMA, Run, compile_plan, explain, read_metrics, run, train

SOURCES = ["$DATA/web", "$DATA/code.bin", "$DATA/exam"]
EACH = 8
RUN = TINY_LLAMA | {
    "model.vocab": 3000,
    "model.seq_length": 8,
    "model.init_std": 0.2,
    "train.steps": 4,
    "train.micro_batch": 1,
    "train.eval_steps": 2,
    "train.eval_interval": 2,
    "optimizer.lr": 1e-2,
    "data.paths": SOURCES[:2],
    "data.weights": [3, 1],
    "data.split": [7, 2, 1],
    "data.validation_paths": SOURCES[2:],
}


@pytest.fixture(scope="module", autouse=True)
def _datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for k, name in enumerate(["web", "code", "exam"]):
        write_dataset(folder / name, 1000 * k, 50, seed=k)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA", str(folder))
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, _datasets):
    folder = tmp_path_factory.mktemp("trained")
    ours = train(folder, RUN | {"checkpoint.dir": str(folder / "saves"), "checkpoint.interval": 2})
    run("mckpt", "export", folder / "saves", "-o", folder / "exported")
    return ours


def losses(records, step, split="validation"):
    chosen = [record for record in records if (record["step"], record["split"]) == (step, split)]
    return {record.get("source"): record["eval_loss"] for record in chosen}


def evaluate(folder, plan, *weights):
    metrics = folder / "scores.jsonl"
    metrics.unlink(missing_ok=True)
    output = run(
        "mrun", plan, "--local", "--device", "cpu", "--metrics", metrics, "--evaluate", *weights
    ).stdout
    return read_metrics(metrics), output


@pytest.mark.parametrize(("split", "sources"), [("validation", SOURCES), ("test", SOURCES[:2])])
@torch.no_grad()
def test_each_sources_loss_is_that_of_transformers(trained, split, sources):
    model = AutoModelForCausalLM.from_pretrained(trained.folder / "exported", dtype=torch.float32)
    samples = torch.from_numpy(trained.samples(split, EACH * len(sources))).view(len(sources), EACH, -1)
    assert [set((own // 1000).flatten().tolist()) for own in samples] == [{k} for k in range(len(sources))]
    expected = [cross_entropy(model(own[:, :-1]).logits, own).item() for own in samples]
    assert np.diff(sorted(expected)).min() > 1e-2
    expected = dict(zip(sources, expected, strict=True)) | {None: np.mean(expected)}
    assert losses(trained.evaluations, 4, split) == pytest.approx(expected, abs=1e-4)


def test_validations_read_the_same_samples_whatever_the_blend(tmp_path):
    still = RUN | {"optimizer.lr": 0}
    ours = train(tmp_path / "ours", still)
    first = losses(ours.evaluations, 2)
    assert losses(ours.evaluations, 4) == first
    assert not np.isin(ours.samples("validation", 3 * EACH), ours.samples("train", 16)).any()
    other = train(tmp_path / "other", still | {"data.weights": [1, 9], "train.steps": 3})
    assert losses(other.evaluations, 3) == first
    alone = train(
        tmp_path / "alone",
        still | {"data.paths": SOURCES[1:2], "data.weights": None, "data.validation_paths": None},
    )
    assert losses(alone.evaluations, 2) == {SOURCES[1]: first[SOURCES[1]]}

    megatrons = train(tmp_path / "blend", still | {"data.eval_mode": "blend", "data.validation_paths": None})
    assert list(losses(megatrons.evaluations, 2)) == [None]
    assert losses(megatrons.evaluations, 2) != losses(megatrons.evaluations, 4)


def test_a_phase_with_another_batch_validates_on_the_same_samples(tmp_path):
    compile_plan(tmp_path, RUN | {"optimizer.lr": 0, "train.steps": 2})
    with (tmp_path / "run.toml").open("a") as file:
        file.write("[[phase]]\ntrain.steps = 2\ntrain.global_batch = 3\ndata.weights = [1, 5]\n")
    run("mplan", "compile", "run.toml", cwd=tmp_path)
    output = run("mrun", "plan.pb", "--device", "cpu", "--metrics", "metrics.jsonl", cwd=tmp_path).stdout
    records = Run(tmp_path, output).evaluations
    assert len(losses(records, 2)) == 4
    assert losses(records, 4) == pytest.approx(losses(records, 2), abs=1e-5)


def test_evaluate_scores_checkpoints_and_folders_and_writes_nothing(trained, tmp_path):
    saves, plan = trained.folder / "saves", trained.folder / "plan.pb"
    before = {path: path.stat().st_mtime_ns for path in saves.rglob("*")}
    for weights, step, own_step in [
        ((), 4, 4),
        ((saves / "step-00000002",), 2, 2),
        ((trained.folder / "exported",), 0, 4),
    ]:
        records, _ = evaluate(tmp_path, plan, *weights)
        assert len(records) == 4
        assert losses(records, step) == losses(trained.evaluations, own_step)
    assert {path: path.stat().st_mtime_ns for path in saves.rglob("*")} == before


@pytest.mark.parametrize(
    ("layout", "tolerance"),
    [
        ({"parallel.tensor": 2}, 1e-4),
        ({"parallel.pipeline": 2, "optimizer.offload": True}, 1e-4),
        ({"parallel.fsdp": True}, 1e-4),
        ({"train.precision": "bf16"}, 2e-2),  # Eight bits of each activation.
    ],
)
def test_evaluate_takes_any_layout(trained, tmp_path, layout, tolerance):
    plan = compile_plan(tmp_path, RUN | layout | {"cluster.gpus_per_node": 2})
    records, _ = evaluate(tmp_path, plan, trained.folder / "saves")
    assert losses(records, 4) == pytest.approx(losses(trained.evaluations, 4), abs=tolerance)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_evaluate_needs_no_memory_for_the_optimizer(tmp_path, precision):
    settings = RUN | {"train.precision": precision, "checkpoint.dir": str(tmp_path / "saves")}
    ours = train(tmp_path, settings | {"model.hidden": 128, "model.seq_length": 16})
    records, output = evaluate(tmp_path, tmp_path / "plan.pb")
    assert losses(records, 4) == losses(ours.evaluations, 4)
    memory = explain(tmp_path / "plan.pb")["memory"]
    size, unit = re.search(r"arena ([\d.]+) (\w+)", output).groups()
    arena = float(size) * {"KiB": 2**10, "MiB": 2**20}[unit]
    assert memory["weight_bytes"] < arena <= memory["weight_bytes"] + memory["activation_bytes"]


def test_what_cannot_be_evaluated_is_refused(trained, tmp_path):
    def refusal(settings, *arguments):
        return run(
            "mrun", compile_plan(tmp_path, RUN | settings), "--device", "cpu", *arguments, status=1
        ).stderr

    saves = trained.folder / "saves"
    assert "name the weights" in refusal({}, "--evaluate")
    assert "nowhere" in refusal({}, "--evaluate", "nowhere")
    assert "`model.hidden` is 32 there" in refusal({"model.hidden": 64}, "--evaluate", saves)
    assert "has no evaluation" in refusal({"train.eval_steps": 0}, "--evaluate", saves)
    assert "which the run trains on" in refusal({"data.validation_paths": ["$DATA/code"]})
