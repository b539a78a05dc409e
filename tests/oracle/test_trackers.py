"""mtrack against a real MLflow server on the loopback, and Weights & Biases' own client in offline mode."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from support.processes import free_ports, wait_until
from support.product import BIN, TINY_LLAMA, compile_plan, read_metrics, run

STEPS = 9
RUN = TINY_LLAMA | {
    "train.steps": STEPS,
    "train.eval_steps": 1,
    "train.eval_interval": 3,
    "train.deterministic": True,
    "log.norms_interval": STEPS,
    "checkpoint.interval": 3,
    "job.environment": ["WANDB_API_KEY=hunter2"],
    "job.directives": ["--export=ALL,HF_TOKEN=hunter2"],
}


@pytest.fixture(scope="module", autouse=True)
def _stay_on_this_machine(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    variables = dict.fromkeys(("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), home)
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    variables |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_ports(1)[0]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/runs.db"]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True) as process:
        try:
            wait_until(listens, 180)
            yield f"http://127.0.0.1:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    """What a run wrote until it was killed in step 6, and what it added from the checkpoint of step 3."""
    folder = tmp_path_factory.mktemp("run")
    settings = RUN | {"checkpoint.dir": str(folder / "saves")}
    train = ("--device=cpu", "--metrics", folder / "metrics")
    run("mrun", compile_plan(folder, settings), *train, "--stop-after=6")
    lines = (folder / "metrics").read_bytes().splitlines(keepends=True)
    # A save's record comes when its write ends, which on a busy machine is after step 6.
    whole = [line for line in lines if json.loads(line)["step"] < 6]
    torn = next(line for line in lines if line not in whole)[:30]
    killed = b"".join(whole) + torn
    (folder / "metrics").write_bytes(killed)
    (folder / "saves/step-00000006").rename(folder / "unfinished")
    run("mrun", compile_plan(folder, settings | {"log.interval": 7}), *train)
    return killed, (folder / "metrics").read_bytes()[len(killed) :]


def command(path, *options):
    return [sys.executable, BIN / "mtrack", path, *options]


def track(path, *options, status=0):
    result = subprocess.run(
        command(path, "--once", *options), cwd=path.parent, capture_output=True, text=True, check=False
    )
    assert result.returncode == status, result.stderr
    return result.stderr


def sent_up_to(path, step):
    return any(
        json.loads(each.read_text())["trained"] == step for each in path.parent.glob("*.mtrack/*.json")
    )


def from_mlflow(uri, name):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("mplan").experiment_id
    (found,) = client.search_runs([experiment], f"run_name = '{name}'")
    points = {
        key: sorted((point.step, point.value) for point in client.get_metric_history(found.info.run_id, key))
        for key in found.data.metrics
    }
    assert found.info.status == "FINISHED"
    assert found.data.tags["log.interval from step 4"] == "7"
    return points, json.dumps([found.data.params, found.data.tags]), found.data.params["model.hidden"]


def from_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    points, config, ids = {}, {}, set()
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, wandb_entries(path.read_bytes())):
            ids |= {record.run.run_id} - {""}
            config |= {item.key: json.loads(item.value_json) for item in record.config.update if item.key}
            row = {
                "/".join(item.nested_key) or item.key: json.loads(item.value_json)
                for item in record.history.item
            }
            for key, value in row.items():
                points.setdefault(key, []).append((row["step"], value))
    assert len(ids) == 1
    assert config["log"]["interval"] == 7
    return points, json.dumps(config), str(config["model"]["hidden"])


def wandb_entries(log):
    """LevelDB's log format, after a header of 7 bytes."""
    block, place, entry = 32768, 7, b""
    while place + 7 <= len(log):
        if block - place % block < 7:
            place += block - place % block
            continue
        size, kind = int.from_bytes(log[place + 4 : place + 6], "little"), log[place + 6]
        entry += log[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):
            yield entry
            entry = b""


@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
@pytest.mark.parametrize("watching", ["all along", "in two goes", "afterwards"])
def test_a_killed_and_resumed_run_arrives_whole_and_once(tmp_path, request, starts, tracker, watching):
    path = tmp_path / "metrics.jsonl"
    target = request.getfixturevalue("server") if tracker == "mlflow" else "project"
    options = (f"--{tracker}", target, "--name", tmp_path.name)
    if watching == "all along":
        with subprocess.Popen(command(path, *options), cwd=tmp_path) as follower:
            try:
                for text, step in zip(starts, (5, STEPS), strict=True):
                    with path.open("ab") as file:
                        file.write(text)
                    wait_until(lambda step=step: sent_up_to(path, step), 120)
                assert "another mtrack" in track(path, *options, status=1)
            finally:
                follower.terminate()
        assert follower.returncode == 0
    else:
        if watching == "in two goes":
            path.write_bytes(starts[0])
            assert "up to step 5" in track(path, *options)
        path.write_bytes(b"".join(starts))
        track(path, *options)

    points, config, hidden = (
        from_mlflow(target, tmp_path.name) if tracker == "mlflow" else from_wandb(tmp_path)
    )
    assert hidden == "32"
    assert "hunter2" not in config
    (tmp_path / "whole").write_bytes(starts[0].rpartition(b"\n")[0] + starts[1])
    records = read_metrics(tmp_path / "whole")
    assert [record["step"] for record in records if "loss" in record].count(5) == 2
    assert points["train/loss"] == sorted(
        {(each["step"], each["loss"]) for each in records if "loss" in each}
    )
    assert [step for step, _ in points["system/tokens_per_s"]] == list(range(1, STEPS + 1))
    for name in ("validation/loss", "checkpoint/bytes"):
        assert [step for step, _ in points[name]] == [3, 6, 9]
    last = next(record for record in records if "layer_grad_norms" in record)
    assert points["grad_norm/layer_1"] == [(STEPS, last["layer_grad_norms"][2])]


def test_a_batch_that_mlflow_has_changes_nothing(tmp_path, server, starts):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + b"".join(starts).replace(b"\n", b"\r\n"))
    track(path, "--mlflow", server, "--name=twice")
    before = from_mlflow(server, "twice")
    (noted,) = tmp_path.glob("*.mtrack/*.json")
    noted.write_text(json.dumps({"run": json.loads(noted.read_text())["run"]}))
    track(path, "--mlflow", server, "--name=twice")
    assert from_mlflow(server, "twice") == before


def test_scores_in_any_order_and_a_second_run_in_the_file_all_arrive(tmp_path, server):
    from mlflow import MlflowClient

    sources = ["${DATA}/en/web", "${DATA}/en_web", "../web"]
    records = [{"step": 1, "loss": 5.0, "config": {"lr": 1}}]
    records += [
        {"step": step, "split": "test", "source": source, "eval_loss": step}
        for step in (9, 3)
        for source in sources
    ]
    records += [{"step": 1, "loss": 7.0, "config": {"lr": 2}}]
    (tmp_path / "metrics").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "another run" in track(tmp_path / "metrics", "--mlflow", server, "--name=two")
    client = MlflowClient(server)
    first, second = client.search_runs(
        [client.get_experiment_by_name("mplan").experiment_id], "run_name = 'two'", order_by=["params.lr"]
    )
    assert (first.data.metrics["train/loss"], second.data.metrics) == (5, {"train/loss": 7})
    for name in ("DATA/en/web", "DATA/en_web", "web"):
        points = client.get_metric_history(first.info.run_id, f"test_by_source/{name}")
        assert sorted(point.step for point in points) == [3, 9]


def test_a_branch_in_its_parents_file_is_a_run_of_its_own(tmp_path, server):
    from mlflow import MlflowClient

    def start(steps, loss, **checkpoint):
        first, *rest = ({"step": step, "loss": loss} for step in steps)
        return [first | {"config": {"checkpoint": checkpoint}}, *rest]

    records = start([1, 2, 3], 5, dir="main") + start([3, 4], 7, dir="cool", branch_from="main/2")
    records += start([4], 5, dir="main") + start([5], 5, dir="moved")
    (tmp_path / "metrics").write_text("".join(json.dumps(record) + "\n" for record in records))
    track(tmp_path / "metrics", "--mlflow", server, "--name=branched")
    client = MlflowClient(server)
    runs = client.search_runs([client.get_experiment_by_name("mplan").experiment_id], "run_name = 'branched'")
    assert sorted(
        sorted(
            (point.value, point.step) for point in client.get_metric_history(each.info.run_id, "train/loss")
        )
        for each in runs
    ) == [[(5, step) for step in range(1, 6)], [(7, 3), (7, 4)]]


def test_what_wandbs_client_held_at_a_kill_is_sent_again(tmp_path, starts):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"".join(starts))
    with subprocess.Popen(command(path, "--wandb=project"), cwd=tmp_path, start_new_session=True) as follower:
        try:
            wait_until(lambda: sent_up_to(path, STEPS), 120)
        finally:
            os.killpg(follower.pid, signal.SIGKILL)
    shutil.rmtree(tmp_path / "wandb")
    track(path, "--wandb=project")
    assert [step for step, _ in from_wandb(tmp_path)[0]["train/loss"]] == list(range(1, STEPS + 1))
    assert "sent 0 records" in track(path, "--wandb=project")


def test_a_login_in_the_uri_is_not_printed_and_makes_no_second_run(tmp_path, server, starts):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"".join(starts))
    with_login = server.replace("//", "//bob:hunter2@") + "/"
    result = subprocess.run(command(path, "--once", "--mlflow", with_login), capture_output=True, check=True)
    assert b"hunter2" not in result.stdout + result.stderr
    assert "sent 0 records" in track(path, "--mlflow", server)
    assert "http://" in track(path, "--mlflow", server.removeprefix("http://"), status=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "has no record yet"),
        ("step 1 | loss 3.0\n", "the line at byte 0"),
        ("[1]\n", "not a record"),
    ],
)
def test_another_file_is_refused_before_a_run_is_made(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "metrics").write_text(text)
    assert cause in track(tmp_path / "metrics", "--wandb=project", status=1)
    assert not (tmp_path / "wandb").exists()
