"""Which files a command replaces."""

import json
import shutil
import subprocess

import pytest
from safetensors.numpy import load_file, save_file

from support.importing import LAUNCH
from support.product import BIN, MEGATRON, TINY_LLAMA, compile_plan, read_metrics, run

MRUN = ["mrun", "plan.pb", "--device", "cpu"]
TEXTS = {
    "import": ["mplan", "import", "run.sh", "-o"],
    "tune": ["mplan", "tune", "run.toml", "-o"],
    "page": ["mplan", "explain", "run.toml", "--html"],
    "predicted trace": ["mplan", "explain", "run.toml", "--trace"],
    "measured trace": [*MRUN, "--profile", "--trace"],
}
WRITERS = TEXTS | {"compile": ["mplan", "compile", "run.toml", "-o"], "metrics": [*MRUN, "--metrics"]}
EVERY_WRITER = WRITERS | {
    "words": ["mplan", "import", "run.sh", "--words", "-o"],
    "calibrate": [*MRUN, "--calibrate"],
}


@pytest.fixture
def folder(tmp_path):
    compile_plan(tmp_path, TINY_LLAMA)
    (tmp_path / "run.sh").write_text(LAUNCH)
    return tmp_path


def assert_refused(folder, command, name, words):
    before = (folder / name).read_bytes()
    result = run(*command, name, cwd=folder, status=1)
    assert f"{name} would" in result.stderr
    assert f"{words}; choose another name, or add --force" in result.stderr
    assert result.stdout == ""
    assert (folder / name).read_bytes() == before


@pytest.mark.parametrize("writer", EVERY_WRITER)
def test_a_dataset_is_kept(folder, writer):
    for extension in ("bin", "idx"):
        shutil.copy(MEGATRON / f"data/tiny_u16.{extension}", folder / f"web.{extension}")
    assert_refused(folder, EVERY_WRITER[writer], "web.bin", "a dataset")


@pytest.mark.parametrize("writer", WRITERS)
def test_another_file_takes_force_and_an_earlier_output_does_not(folder, writer):
    text = b'{"text": "A corpus."}\n'
    (folder / "out").write_bytes(text)
    assert_refused(folder, WRITERS[writer], "out", "does not know as its own")
    run(*WRITERS[writer], "out", "--force", cwd=folder)
    assert (folder / "out").read_bytes() != text
    (folder / "out").write_bytes(b"")
    for _ in range(2):
        run(*WRITERS[writer], "out", cwd=folder)


@pytest.mark.parametrize("writer", TEXTS)
def test_an_edited_output_is_kept(folder, writer):
    run(*TEXTS[writer], "out", cwd=folder)
    text = (folder / "out").read_text()
    for edited in (text.replace("2", "3", 1), f"{text}# A note.\n"):
        (folder / "out").write_text(edited)
        assert_refused(folder, TEXTS[writer], "out", "wrote it")


def test_one_command_keeps_the_output_of_another(folder):
    run(*TEXTS["import"], "imported.toml", cwd=folder)
    assert_refused(folder, TEXTS["tune"], "imported.toml", "a config")
    run(*TEXTS["measured trace"], "trace.json", cwd=folder)
    assert json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert_refused(folder, TEXTS["predicted trace"], "trace.json", "does not know as its own")


def test_tune_replaces_its_own_input_only_by_force(folder):
    run(*TEXTS["tune"], "best.toml", cwd=folder)
    again = ["mplan", "tune", "best.toml", "--set=train.steps=7", "-o"]
    assert_refused(folder, again, "best.toml", "a config")
    run(*again, "best.toml", "--force", cwd=folder)
    assert "steps = 7\n" in (folder / "best.toml").read_text()


def test_two_outputs_never_share_a_file(folder):
    for command in ([*TEXTS["page"], "out", "--trace"], [*WRITERS["metrics"], "out", "--profile", "--trace"]):
        assert "both name out" in run(*command, "./out", cwd=folder, status=1).stderr
    assert not (folder / "out").exists()


def test_each_rank_keeps_the_file_that_its_trace_would_replace(tmp_path):
    compile_plan(tmp_path, TINY_LLAMA | {"cluster.gpus_per_node": 2})
    (tmp_path / "trace.rank-1.json").write_text("{}")
    result = run(*MRUN, "--local", "--profile", cwd=tmp_path, status=1)
    assert "trace.rank-1.json would overwrite" in result.stderr
    assert (tmp_path / "trace.rank-1.json").read_text() == "{}"


def test_metrics_follow_a_torn_record_and_may_go_to_the_log(folder):
    (folder / "torn").write_text('{"st')
    for _ in range(2):
        run(*WRITERS["metrics"], "torn", cwd=folder)
    (folder / "whole").write_text((folder / "torn").read_text().removeprefix('{"st\n'))
    assert [record["step"] for record in read_metrics(folder / "whole")] == [1, 2, 3, 1, 2, 3]

    with (folder / "log").open("a") as log:
        print("The job has started.", file=log, flush=True)
        subprocess.run(
            [BIN / "mrun", *MRUN[1:], "--metrics", "/dev/stdout"], cwd=folder, stdout=log, check=True
        )
    assert (folder / "log").read_text().count('{"step":') == 3


def test_metrics_do_not_take_a_lone_brace_for_a_torn_record(folder):
    (folder / "config.json").write_text(json.dumps({"step": 1}, indent=2))
    assert_refused(folder, WRITERS["metrics"], "config.json", "does not know as its own")


def test_a_dump_replaces_only_an_unedited_dump(folder):
    dump = [*MRUN, "--dump-tensors", "tensors"]
    path = folder / "tensors/step-2.rank-0.safetensors"
    for _ in range(2):
        run(*dump, cwd=folder)
    original = path.read_bytes()
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, folder / "saved")
    for edited in ((folder / "saved").read_bytes(), original[:-1] + bytes([original[-1] ^ 1])):
        path.write_bytes(edited)
        assert f"{path.name} would overwrite" in run(*dump, cwd=folder, status=1).stderr
        assert path.read_bytes() == edited
    run(*dump, "--force", cwd=folder)
    assert path.read_bytes() == original
