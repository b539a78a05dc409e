"""A folder holds one run, and a branch continues another's without touching it."""

import json
import os
import shutil

import pytest

from support.checkpoints import assert_identical, manifest_of, path_of, published
from support.corpus import first_repeat_while_unread, write_dataset
from support.jobs import fails
from support.product import TINY_LLAMA, compile_plan, run, train, write_config

MAIN = TINY_LLAMA | {
    "model.vocab": 6000,
    "train.steps": 8,
    "train.eval_steps": 0,
    "train.deterministic": True,
    "data.paths": ["web", "books"],
    "data.weights": [3, 1],
    "data.split": [8, 1, 1],
    "checkpoint.dir": "main",
    "checkpoint.interval": 2,
}
BRANCH = MAIN | {"checkpoint.dir": "branch", "checkpoint.branch_from": "main/step-00000004"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    for place, name in enumerate(["web", "books", "code"]):
        write_dataset(folder / name, 2000 * place, seed=place)
    train(folder, MAIN, cwd=folder)
    (folder / "metrics.jsonl").rename(folder / "main.jsonl")
    return folder


@pytest.fixture
def folder(tmp_path, finished, monkeypatch):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(run_folder):
    files = [path for path in run_folder.rglob("*") if path.is_file() and path.name != "lock"]
    return {path: path.read_bytes() for path in files}


def refusal(folder, settings):
    before = contents(folder / "main")
    errors = run("mrun", compile_plan(folder, settings), "--device", "cpu", "--local", status=1).stderr
    assert contents(folder / "main") == before
    return errors


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train.seed": 7}, "`train.seed` is 1234 there and 7 in the plan"),
        ({"data.split": [6, 2, 2]}, "`data.split` is [8.0,1.0,1.0] there and [6.0,2.0,2.0] in the plan"),
        ({"checkpoint.init_from": "other"}, '`checkpoint.init_from` is unset there and "other" in the plan'),
        ({"checkpoint.branch_from": "other"}, "`checkpoint.branch_from` is unset there"),
        ({"data.paths": ["web", "code"]}, "code is not one of its own"),
        ({"data.paths": ["web"], "data.weights": None}, "the plan lacks its dataset"),
        ({"data.paths": None, "data.weights": None, "cluster.gpus_per_node": 2}, "has no `data.paths`"),
    ],
)
def test_another_run_is_refused(folder, change, cause):
    errors = refusal(folder, MAIN | {"train.steps": 20} | change)
    assert errors.count("main/step-00000008 belongs to another run") == 1
    assert cause in errors
    assert '`checkpoint.branch_from` = "main"' in errors


def test_a_rebuilt_dataset_is_refused_and_a_moved_one_is_not(folder):
    (folder / "moved").mkdir()
    for name in ("web.bin", "web.idx", "books.bin", "books.idx"):
        shutil.copy(folder / name, folder / "moved")
    write_dataset(folder / "books", 2000, seed=9)
    assert "books has changed since" in refusal(folder, MAIN | {"train.steps": 10})
    assert "books has been rebuilt since" in refusal(folder, BRANCH | {"train.eval_steps": 1})
    moved = {"data.paths": ["moved/books", "moved/web"], "data.weights": [1, 3], "data.split": [80, 10, 10]}
    assert train(folder, MAIN | moved | {"train.steps": 10}).column("step") == [9, 10]


def test_a_finished_run_takes_no_other_settings_in_silence(folder):
    assert "optimizer.lr: 0.0003 -> 0.01" in refusal(folder, MAIN | {"optimizer.lr": 1e-2})
    assert "train.steps: 8 -> 6" in refusal(folder, MAIN | {"train.steps": 6})
    harmless = {"cluster.gpus_per_node": 2, "log.interval": 1, "train.micro_batch": 1}
    assert "nothing is left to train" in train(folder, MAIN | harmless, "--local").output


def test_a_branch_with_the_same_settings_is_its_parent(folder):
    before = contents(folder / "main")
    assert train(folder, BRANCH, "--stop-after", 6).column("step") == [5, 6]
    assert "resuming from branch/step-00000006" in train(folder, BRANCH).output
    assert_identical(folder / "branch", folder / "main")
    assert contents(folder / "main") == before


def test_a_branch_reads_what_is_unread_and_sizes_new_data_for_what_remains(folder):
    sources = [
        write_dataset(folder / name, 2000 * place, 8, place) for place, name in enumerate(["x", "y", "z"])
    ]
    parent = MAIN | {
        "data.paths": ["x", "y"],
        "data.split": [1],
        "train.steps": 40,
        "checkpoint.dir": "parent",
    }
    train(folder, parent, "--stop-after", 2)
    branch = parent | {
        "data.paths": ["x", "z"],
        "checkpoint.dir": "child",
        "checkpoint.branch_from": "parent",
    }
    train(folder, branch | {"model.rope_base": 5e4, "train.seed": 5, "train.steps": 10})
    lines = run("mdata", "samples", "plan.pb", "--count", 40).stdout.splitlines()
    assert first_repeat_while_unread([json.loads(line) for line in lines], sources, 8) is None

    # One epoch of these holds a few steps, and far less than the whole run.
    late = {"data.paths": ["y", "z"], "data.weights": None, "checkpoint.branch_from": "main"}
    late |= {"data.split": [1], "train.steps": 10, "checkpoint.dir": "late"}
    assert train(folder / "anneal", MAIN | late).column("step") == [9, 10]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data.split": [6, 2, 2]}, "mixes trained text with held-out text"),
        ({"checkpoint.dir": "main"}, "give it a folder of its own"),
        ({"train.steps": 4}, "leaves the branch nothing to train"),
        ({"model.heads": 2}, "Give the branch its parent's [model]"),
        ({"checkpoint.branch_from": "mian"}, "`checkpoint.branch_from`: mian does not exist"),
    ],
)
def test_a_branch_that_would_mislead_is_refused(folder, change, cause):
    assert cause in refusal(folder, BRANCH | change)


def test_the_origin_is_that_of_the_config_nearest_to_the_user(folder):
    write_config(folder / "cool", BRANCH)
    tuned = {"extends": "cool/run.toml", "checkpoint.init_from": "main", "checkpoint.dir": "tuned"}
    assert train(folder, tuned, "--stop-after", 1).column("step") == [1]
    assert "resuming from" in train(folder, tuned | {"checkpoint.init_from": "./main/"}).output


def test_tokenizers_are_never_mixed(folder):
    (folder / "text.txt").write_text("Some words. " * 200)
    for name in ("bytes", "other"):
        run("mdata", "tokenize", "text.txt", "-o", name)
    record = json.loads((folder / "other.mdata").read_text())
    record["tokenizer"] = {"name": "models/other", "fingerprint": "0123"}
    (folder / "other.mdata").write_text(json.dumps(record))
    settings = MAIN | {"data.paths": ["bytes", "web"], "data.split": [1], "checkpoint.dir": "first"}
    assert "the blend mixes tokenizers" in refusal(folder, settings | {"data.paths": ["bytes", "other"]})

    train(folder, settings, "--stop-after", 1)
    assert manifest_of(path_of(folder / "first"))["tokenizer"]["name"] == "bytes"
    settings |= {"data.paths": ["other", "web"], "checkpoint.dir": "second"}
    for key in ("checkpoint.init_from", "checkpoint.branch_from"):
        errors = refusal(folder, settings | {key: "first"})
        assert "go with the tokenizer bytes, and the data was made with models/other" in errors


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dataset_that_changes_under_a_run_ends_it(folder, job, ranks):
    settings = MAIN | {"train.steps": 10**4, "checkpoint.dir": "long", "checkpoint.interval": 10**4}
    process = job.start(compile_plan(folder, settings | {"cluster.gpus_per_node": ranks}), "--local")
    job.await_step()
    os.truncate(folder / "web.bin", 0)
    assert "web.bin changed its size while the run was reading it" in fails(process)
    assert published(folder / "long") == []
