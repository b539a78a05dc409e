"""Above 10 GPU-hours, a run without data or without checkpoints must be meant."""

import json

import pytest
import tomllib

from support.importing import LAUNCH, config_of
from support.product import compile_plan, explain, run, write_config

BIG = {"extends": "gpt2-124m", "train.steps": 10**6}
DATA = {"data.paths": ["web"]}
TRIAL = "  trial   ends after 10 minutes"


def faults(folder, settings, *options):
    result = run("mplan", "check", write_config(folder, settings), "--format=json", *options, status=None)
    [report] = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return [(fault["severity"], fault["code"]) for fault in report["diagnostics"]]


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        (DATA, "no-checkpoints"),
        ({"checkpoint.init_from": "llama", "checkpoint.dir": "saves"}, "no-data"),
        ({"checkpoint.branch_from": "main", "checkpoint.dir": "saves"}, "no-data"),
    ],
)
def test_a_likely_mistake_gets_no_plan_but_can_be_studied(tmp_path, settings, code):
    assert faults(tmp_path, BIG | settings) == [("error", code)]
    for command in ("compile", "sbatch"):
        result = run("mplan", command, "run.toml", cwd=tmp_path, status=1)
        assert f"[{code}]" in result.stderr
        assert result.stdout == ""
    assert [path.name for path in tmp_path.iterdir()] == ["run.toml"]
    for command in (["explain"], ["tune"], ["diff", "--set=train.seed=1"]):
        assert run("mplan", *command, "run.toml", cwd=tmp_path).stderr == ""


def test_random_tokens_by_default_make_a_trial(tmp_path):
    assert faults(tmp_path, BIG) == [("warning", "trial")]
    assert faults(tmp_path, BIG, "--warnings-as-errors") == [("error", "trial")]
    for source in (compile_plan(tmp_path, BIG), tmp_path / "run.toml"):
        assert TRIAL in run("mplan", "explain", source).stdout
        assert "ends after 10 minutes" in run("mplan", "sbatch", source, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    "settings",
    [
        DATA | {"checkpoint.dir": "saves"},
        DATA | {"checkpoint.dir": ""},
        {"data.synthetic": True},
        {"data.synthetic": True, "checkpoint.init_from": "llama"},
    ],
)
def test_a_run_that_is_meant_stays_so_when_tuned(tmp_path, settings):
    assert faults(tmp_path, BIG | settings) == []
    run("mplan", "tune", "run.toml", "-o", "best.toml", cwd=tmp_path)
    written = tomllib.loads((tmp_path / "best.toml").read_text())
    assert {key: written[key.split(".")[0]][key.split(".")[1]] for key in settings} == settings
    result = run("mplan", "compile", "best.toml", cwd=tmp_path)
    assert result.stderr == ""
    assert TRIAL not in result.stdout


@pytest.mark.parametrize(
    ("settings", "fault"), [(DATA, ("error", "no-checkpoints")), ({}, ("warning", "trial"))]
)
def test_the_limit_is_ten_predicted_gpu_hours(tmp_path, settings, fault):
    settings = BIG | settings | {"cluster.gpus_per_node": 4}
    steps = int(10 / explain(write_config(tmp_path, settings))["gpu_hours"] * BIG["train.steps"])
    assert faults(tmp_path, settings | {"train.steps": steps}) == []
    assert faults(tmp_path, settings | {"train.steps": steps + 1}) == [fault]


def test_random_tokens_exclude_datasets(tmp_path):
    settings = BIG | DATA | {"checkpoint.dir": "saves"}
    assert faults(tmp_path, settings, "--set=data.synthetic=true") == [("error", "conflicting-keys")]
    assert explain(tmp_path / "run.toml", "--set=data.synthetic=false")["config"]["data"]["paths"] == ["web"]


def test_mock_data_is_imported_as_meant(tmp_path):
    assert config_of(tmp_path, LAUNCH)["data"]["synthetic"] is True
    assert config_of(tmp_path, LAUNCH, "--set=data.paths=web")["data"]["synthetic"] is False
