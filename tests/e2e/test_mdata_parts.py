"""A corpus that is tokenized in parts and merged, against one task's dataset."""

import gzip
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from support.processes import wait_until
from support.product import BIN, run
from support.slurm import start_slurm
from support.tokenizing import dataset, refusal, some_texts, write_jsonl


@pytest.fixture(autouse=True)
def _work_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_ARRAY_")]:
        monkeypatch.delenv(name)


TEXTS = some_texts(4000)


def make_part(index, count, *arguments, prefix="out"):
    return run("mdata", "tokenize", *arguments, "-o", prefix, "--force", "--parts", count, "--part", index)


def assert_merge_is_whole(*arguments):
    run("mdata", "merge", "out", "-o", "out", "--force")
    run("mdata", "tokenize", *arguments, "-o", "whole", "--force")
    assert dataset("out") == dataset("whole")


def write_ipc(new, path):
    table = pa.table({"text": TEXTS})
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=300)


# Text is cut only between reads of 64 KiB, so these are packed loosely.
FORMATS = {
    "jsonl": lambda path: write_jsonl(path, TEXTS),
    "sentences": lambda path: write_jsonl(path, [text.split() for text in TEXTS]),
    "text": lambda path: Path(path).write_text("\n\n".join(TEXTS)),
    "gzip": lambda path: Path(path).write_bytes(gzip.compress("\n\n".join(TEXTS).encode(), 1)),
    "zstd": lambda path: subprocess.run(
        ["zstd", "--fast=100", "-qo", path], input="\n\n".join(TEXTS).encode(), check=True
    ),
    "parquet": lambda path: parquet.write_table(pa.table({"text": TEXTS}), path, row_group_size=400),
    "lists": lambda path: parquet.write_table(pa.table({"text": [text.split() for text in TEXTS]}), path),
    "arrow": lambda path: write_ipc(pa.ipc.new_file, path),
    "stream": lambda path: write_ipc(pa.ipc.new_stream, path),
}


@pytest.mark.parametrize("name", FORMATS)
def test_one_file_is_shared(name):
    FORMATS[name]("corpus")
    for index in range(3):
        make_part(index, 3, "corpus")
    assert_merge_is_whole("corpus")
    sizes = [path.stat().st_size for path in Path().glob("out.part-*.bin")]
    assert max(sizes) < 0.5 * sum(sizes)


@pytest.mark.parametrize("count", [1, 2, 11])
def test_many_files(count):
    for name, write in FORMATS.items():
        write(name)
    Path("empty").touch()
    arguments = ["empty", *FORMATS, "empty", "--documents", "file"]
    for index in range(count):
        make_part(index, count, *arguments, "--workers", 1 + index % 2)
    assert_merge_is_whole(*arguments)


def test_more_parts_than_bytes():
    Path("a.txt").write_text("a\n\nb")
    for index in range(6):
        make_part(index, 6, "a.txt")
    assert_merge_is_whole("a.txt")


def test_each_null_is_counted_by_one_task():
    parquet.write_table(pa.table({"text": ["a", None] * 500}), "table", row_group_size=300)
    warnings = "".join(make_part(index, 3, "table").stderr for index in range(3))
    assert sum(map(int, re.findall(r"null in (\d+)", warnings))) == 500


def write_tokenizer(path, words=0, **more):
    vocab = {
        token: id for id, token in enumerate(["<|endoftext|>", *(f"w{n}" for n in range(words)), *"0123 the"])
    }
    added = [{"id": 0, "content": "<|endoftext|>"}]
    Path(path).write_text(
        json.dumps({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "added_tokens": added} | more)
    )


def test_ids_of_four_bytes():
    write_tokenizer("own.json", words=70_000)
    arguments = [write_jsonl("a.jsonl", TEXTS), "--tokenizer", "own.json"]
    for index in range(2):
        make_part(index, 2, *arguments)
    assert_merge_is_whole(*arguments)
    assert json.loads(run("mdata", "inspect", "out", "--json").stdout)["min_length"] > 1


@pytest.fixture
def parts():
    write_jsonl("a.jsonl", TEXTS)
    for index in range(4):
        make_part(index, 4, "a.jsonl")
    return [f"out.part-{index:05}-of-00004" for index in range(4)]


def test_the_ways_to_name_parts(parts):
    assert_merge_is_whole("a.jsonl")
    Path(f"{parts[0]}.bin.123.partial").touch()
    for names in (parts[::-1], list(Path().glob("out.part-*")), [f"{part}.idx" for part in parts]):
        run("mdata", "merge", *names, "-o", "named", "--force")
        assert dataset("named") == dataset("whole")
    assert "out.bin exists already" in refusal("merge", "out", "-o", "out")
    assert "would replace it" in refusal("merge", "out", "-o", parts[1], "--force")
    assert "whole is a whole dataset" in refusal("merge", "whole", "-o", "new")
    assert "no other.part-*.idx" in refusal("merge", "other", "-o", "new")


def test_missing_and_doubled_parts(parts):
    assert "missing: 0,2-3; make them with `--parts 4`" in refusal("merge", parts[1], "-o", "new")
    for ending in ("bin", "idx", "mdata"):
        shutil.copy(f"{parts[2]}.{ending}", f"copy.{ending}")
    assert f"part 2 is given twice, as {parts[2]} and as copy" in refusal("merge", "out", "copy", "-o", "new")
    Path(f"{parts[3]}.idx").unlink()
    assert "missing: 3;" in refusal("merge", "out", "-o", "new")


@pytest.mark.parametrize(
    ("count", "arguments", "difference"),
    [
        (5, ["a.jsonl"], "the number of parts (4 and 5)"),
        (4, ["a.jsonl", "a.jsonl"], "the inputs (1 of"),
        (4, ["a.jsonl", "--eod", 0], "the end-of-document token (256 and 0)"),
        (4, ["a.jsonl", "--format", "text"], "`--format` (auto and text)"),
        (4, ["a.jsonl", "--documents", "line"], "`--documents` (paragraph and line)"),
    ],
)
def test_a_part_of_another_command(parts, count, arguments, difference):
    make_part(1, count, *arguments)
    message = refusal("merge", "out", "-o", "new")
    assert f"{parts[0]} and out.part-00001-of-{count:05} differ in {difference}" in message


def test_tokenizers_that_differ_only_in_their_rules():
    for index, more in enumerate([{}, {"normalizer": {"type": "NFD"}}]):
        write_tokenizer("own.json", **more)
        make_part(index, 2, write_jsonl("a.jsonl", TEXTS), "--tokenizer", "own.json")
    assert "differ in the tokenizer" in refusal("merge", "out", "-o", "new")


@pytest.mark.parametrize(("ending", "place"), [("bin", 50_001), ("idx", 50), ("idx", -80), ("mdata", 0)])
def test_a_damaged_part(parts, ending, place):
    path = Path(f"{parts[2]}.{ending}")
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    assert parts[2] in refusal("merge", "out", "-o", "new")


def array(task, first, last, count=None):
    numbers = {"ID": task, "MIN": first, "MAX": last, "COUNT": count or last - first + 1}
    return os.environ | {f"SLURM_ARRAY_TASK_{name}": str(number) for name, number in numbers.items()}


def test_an_array_is_split_only_on_request():
    command = ["tokenize", write_jsonl("a.jsonl", TEXTS), "-o", "out"]
    assert "no task of a Slurm array" in refusal(*command, "--array")
    assert "`--parts`" in refusal(*command, "--array", env=array(3, 3, 4))
    assert "`--parts`" in refusal(*command, "--array", env=array(0, 0, 4, count=3))
    assert "only 4 parts" in refusal(*command, "--parts", 4, env=array(5, 0, 7))
    assert "0 to 3" in refusal(*command, "--parts", 4, "--part", 4)
    assert "standard input cannot be split" in refusal(
        "tokenize", "-", "-o", "out", "--array", env=array(0, 0, 1)
    )
    assert "wrote out.bin and out.idx: 4,000 documents" in run("mdata", *command, env=array(1, 0, 3)).stdout


def test_a_slurm_array_with_a_task_run_again():
    write_jsonl("corpus/a.jsonl", TEXTS)
    with start_slurm() as slurm:

        def submit(tasks, *options):
            command = f"{BIN}/mdata tokenize corpus -o out {' '.join(options)}"
            job = slurm.run("sbatch", "--parsable", "--mem=1G", f"--array={tasks}", "--wrap", command)
            assert job.returncode == 0, job.stderr
            wait_until(lambda: not slurm.run("squeue", "--noheader").stdout, 120)

        submit("1-3", "--array")
        Path("out.part-00002-of-00003.idx").unlink()
        assert "`sbatch --array=2`" in refusal("merge", "out", "-o", "out")
        submit("2", "--parts=3", "--force")
    assert_merge_is_whole("corpus")
