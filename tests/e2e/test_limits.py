"""Input past each limit of docs/limits.md, under a cap on memory and processor time."""

import gzip
import json
import os
import resource
import shutil
import struct
from pathlib import Path

import pytest

from support.product import IS_SANITIZED, ROOT, cap_memory, run

MIB = 1 << 20
DEEP_JSON = '{"a":' + "[" * 500_000 + "]" * 500_000 + "}"
STORED = ROOT / "tests/data/compatibility/dense"
LAUNCH = "python pretrain_gpt.py --num-layers 2"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capped(program, *arguments, status=1, mebibytes=256):
    def cap():
        cap_memory(mebibytes * MIB)
        seconds = 200 if IS_SANITIZED else 20
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

    return run(program, *arguments, status=status, preexec_fn=cap).stderr


def sparse(path, size, start=b""):
    Path(path).write_bytes(start)
    os.truncate(path, size)
    return path


def check(text, **options):
    Path("run.toml").write_text(text)
    return capped("mplan", "check", "run.toml", **options)


CONFIGS = {
    "bytes": (lambda: "#" * (16 * MIB + 1), "at most 16 MiB"),
    "lines": (lambda: "\n" * (16 * MIB), "run.toml:250001:1: error: a config has at most 250,000 lines"),
    "keys": (
        lambda: "".join(f"k{i} = 1\n" for i in range(200_000)),
        "run.toml:1001:1: error: a config has at most 1,000",
    ),
    "tables": (lambda: "".join(f"[t{i}]\n" for i in range(200_000)), "at most 1,000 keys"),
    "items": (lambda: f"data.weights = [{'1,' * 8_000_000}]", "at most 250,000 items"),
    "long key": (lambda: "k" * (8 * MIB) + " = 1", "at most 1 MiB"),
    "long value": (lambda: f"data.weights = '{'1,' * 8_000_000}'", "at most 1 MiB"),
    "dotted key": (lambda: "a." * 400_000 + "a = 1", "32 levels"),
    "dotted header": (lambda: "[" + "'a'." * 200_000 + "a]", "32 levels"),
    "lists": (lambda: "a = " + "[" * 1_000_000, "32 levels"),
    "inline tables": (lambda: "a = " + "{a=" * 1_000_000, "32 levels"),
    "behind mended quotes": (lambda: "a = {b = \u201c#\u201d, " + "c." * 400_000 + "c = 1}", "error"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit(name):
    make, message = CONFIGS[name]
    assert message in check(make())


FAULTY = {
    "items": lambda: f"data.weights = [{'true,' * 200_000}]",
    "long keys": lambda: "".join(f"{'k' * 5000}{i} = 1\n" for i in range(1000)),
    "syntax, in a long file": lambda: "".join(f"k{i} = a b\n" for i in range(1000)) + "#" * (8 * MIB),
    "keys, on a long line": lambda: (
        "model = {" + ",".join(f"k{i}=1" for i in range(990)) + "}#" + "c" * (8 * MIB)
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_many_faults_within_the_limits_are_reported_quickly(name):
    assert "run.toml:1:" in check(FAULTY[name]())


def test_text_and_comments_count_as_no_structure():
    noise = "[{.=," * 1100
    paths = [f'"\\"{noise}"', f"'{noise}'", f'"""{noise}""""', f"'''\n{noise}'''"]
    text = f'extends = "demo" # {noise}\ndata.paths = [{", ".join(paths)}]\n'
    assert "error" not in check(text, status=0)


def test_the_largest_blend_compiles_and_a_larger_one_is_refused():
    def blend(count):
        paths = "".join(f'"data/part-{i}",\n' for i in range(count))
        weights = "0.5,\n" * count
        Path("run.toml").write_text(f'extends = "demo"\n[data]\npaths = [{paths}]\nweights = [{weights}]\n')
        capped("mplan", "compile", "run.toml", status=0)
        return capped("mdata", "samples", "plan.pb")

    assert "data/part-0.idx and data/part-0.bin do not exist" in blend(65_535)
    assert "names 65,536 datasets, and the limit is 65,535" in blend(65_536)


def test_a_chain_of_extends():
    for link in range(32):
        Path(f"{link}.toml").write_text(f'extends = "{link + 1}.toml"' if link < 31 else 'extends = "demo"')
    capped("mplan", "check", "1.toml", status=0)
    assert "31.toml:1:11: error: a chain of `extends` has at most 32" in capped("mplan", "check", "0.toml")


@pytest.mark.parametrize(
    "setting", ["a." * 60_000 + "a=1", "model={" + "a." * 60_000 + "a=1}"], ids=["key", "value"]
)
def test_a_deep_override(setting):
    assert capped("mplan", "check", "demo", "--set", setting).startswith("--set: error: ")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.layers=10001"], "from 1 to 10000"),
        (["model.moe.experts=4097"], "to 4096"),
        (["cluster.nodes=131073", "cluster.gpus_per_node=8"], "at most 1048576 GPUs"),
        (["train.global_batch=16777232"], "to 16777216"),
        (
            ["train.global_batch=16777216", "train.micro_batch=1"],
            "a step has at most 1,048,576 micro-batches",
        ),
        (
            [
                "train.global_batch=1e6",
                "train.steps=1e6",
                "train.ramp_up={start=16, increment=16, samples=1e10}",
            ],
            "together have at most 33,554,432 micro-batches",
        ),
        (["model.moe.experts=4096", "model.layers=10000"], "at most 262,144 experts in all"),
        (["model.hidden=1048576", "model.layers=128"], "one GPU would need over 4 PiB"),
    ],
)
def test_a_run_past_a_limit(settings, message):
    errors = capped("mplan", "check", "demo", *(f"--set={setting}" for setting in settings))
    assert message in errors
    assert errors.startswith(("--set", "preset demo"))


@pytest.mark.parametrize("command", [("mplan", "verify"), ("mrun",), ("mdata", "samples")], ids=" ".join)
def test_a_plan_past_its_limit(command):
    sparse("plan.pb", 1024 * MIB + 1, (STORED / "plan.pb").read_bytes())
    assert "plan.pb is larger than a plan's limit of 1 GiB" in capped(*command, "plan.pb", mebibytes=1000)


def test_an_index_past_its_limit():
    count = 1 << 32
    sparse("data.idx", 34 + 12 * count + 8, b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, 1))
    Path("data.bin").touch()
    assert "data.idx lists 4,294,967,296 sequences, and the limit is" in capped("mdata", "inspect", "data")


def test_a_line_past_its_limit():
    Path("text.gz").write_bytes(gzip.compress(b"a" * MIB) * 4096)
    errors = capped("mdata", "tokenize", "text.gz", "-o", "out", "--workers", 1, mebibytes=768)
    assert "text.gz:1: the line is longer than the limit of 256 MiB" in errors


def test_a_record_may_nest_up_to_the_limit():
    def tokenize(levels, status):
        record = f'{{"text": "\\"{"[" * 2000}", "tree": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'
        Path("text.jsonl").write_text(record)
        return capped(
            "mdata", "tokenize", "text.jsonl", "-o", "out", "--force", "--workers", 1, status=status
        )

    tokenize(1000, status=0)
    assert "text.jsonl:1: its JSON nests deeper than the limit of 1,000 levels" in tokenize(1001, status=1)


@pytest.mark.parametrize("program", ["mdata", "mckpt"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "deep.json"])
def test_a_tokenizer_past_a_limit(program, name):
    if name == "deep.json":
        Path(name).write_text(DEEP_JSON)
    else:
        sparse(name, 1 << 40)
    Path("text.txt").write_text("text")
    start = ("tokenize", "text.txt") if program == "mdata" else ("export", STORED / "checkpoints")
    errors = capped(program, *start, "-o", "out", "--tokenizer", name, mebibytes=384)
    assert name in errors
    assert ("1,000 levels" if name == "deep.json" else "larger than the limit of 128 MiB") in errors


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("config.json", lambda path: sparse(path, 1 << 40), "limit of 128 MiB"),
        ("config.json", lambda path: path.write_text(DEEP_JSON), "1,000 levels"),
        (
            "model.safetensors",
            lambda path: sparse(path, 1 << 40, struct.pack("<Q", 1 << 39)),
            "at most 100 MB",
        ),
        (
            "model.safetensors",
            lambda path: path.write_bytes(struct.pack("<Q", len(DEEP_JSON)) + DEEP_JSON.encode()),
            "1,000 levels",
        ),
    ],
)
def test_a_model_folder_past_a_limit(name, write, message):
    run("mckpt", "export", STORED / "checkpoints", "-o", "model")
    assert json.loads(Path("model/config.json").read_text())["model_type"] == "llama"
    write(Path("model") / name)
    errors = capped("mckpt", "import", "model", "-o", "out")
    assert name in errors
    assert message in errors


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: sparse(path, 1 << 40), "larger than a manifest's limit of 1 GiB"),
        (lambda path: path.write_text(DEEP_JSON), "1,000 levels"),
    ],
)
def test_a_manifest_past_a_limit(write, message):
    shutil.copytree(STORED / "checkpoints", "checkpoints")
    write(next(Path("checkpoints").glob("*/manifest.json")))
    errors = capped("mckpt", "verify", "checkpoints")
    assert "manifest.json is damaged" in errors
    assert message in errors


SCRIPTS = {
    "bytes": (lambda: "#" * (16 * MIB), "too long for a script"),
    "nesting": (lambda: "echo " + "$(" * 1_000_000, "nests too deeply"),
    "value": (lambda: "A=a; while true; do A=$A$A; done", "grows beyond 4 MiB"),
    "steps": (lambda: "while true; do :; done", "too many steps"),
    "flags": (lambda: LAUNCH + " --bf16" * 5000 + "\nexit", "over 5,000 flags"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_past_a_limit(name):
    make, message = SCRIPTS[name]
    Path("run.sh").write_text(f"{make()}\n{LAUNCH}\n")
    assert message in capped("mplan", "import", "run.sh")
