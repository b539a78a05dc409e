"""Folders as inputs of `mdata tokenize`, against their files named one by one."""

import os
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from support.product import run
from support.tokenizing import dataset, refusal, some_texts, write_jsonl


@pytest.fixture(autouse=True)
def _work_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_as_named(folder, files):
    result = run("mdata", "tokenize", folder, "-o", "ours")
    run("mdata", "tokenize", *files, "-o", "expected")
    assert dataset("ours") == dataset("expected")
    return result.stderr


def test_the_order_is_that_of_the_names():
    names = ["10.jsonl", "2.jsonl", "B/z.jsonl", "_x.jsonl", "a/deep/é.jsonl", "a/state.json", "a-b.jsonl"]
    for name in sorted(names, key=lambda name: name[::-1]):
        write_jsonl(f"corpus/{name}", [name])
    assert (
        assert_same_as_named("corpus/", [f"corpus/{name}" for name in names])
        == "note: found 7 files in corpus/\n"
    )


def test_what_is_left_out_is_named():
    Path("corpus/train").mkdir(parents=True)
    parquet.write_table(pa.table({"text": some_texts(9)}), "corpus/train/part-0.parquet")
    others = ["README.md", "LICENSE", ".gitattributes", "train/_SUCCESS", "train/dataset_info.json"]
    others += ["train/state.json", "train/cache-0123456789abcdef.arrow"]
    for name in others:
        write_jsonl(f"corpus/{name}", ["Not for training."])
    write_jsonl("corpus/.cache/download.jsonl", ["Nor this."])
    note = assert_same_as_named("corpus", ["corpus/train/part-0.parquet"])
    assert sorted(note.strip().split(": ")[-1].split(", ")) == sorted(
        f"corpus/{name}" for name in [*others, ".cache"]
    )
    assert "1 document," in run("mdata", "tokenize", "corpus/README.md", "-o", "named").stdout


def test_links_are_followed_and_no_folder_is_read_twice():
    write_jsonl("blobs/0123", ["linked"])
    write_jsonl("corpus/b/own.jsonl", ["own"])
    Path("corpus/a.jsonl").symlink_to("../blobs/0123")
    Path("corpus/b/up").symlink_to("..")
    Path("corpus/latest").symlink_to("b")
    assert "corpus/latest (a folder" in assert_same_as_named("corpus", ["blobs/0123", "corpus/b/own.jsonl"])
    Path("blobs/0123").unlink()
    assert "cannot read corpus/a.jsonl" in refusal("tokenize", "corpus", "-o", "out")


def test_plain_text_is_a_corpus_only_among_its_like():
    Path("corpus").mkdir()
    Path("corpus/readme-of-a-king.txt").write_text("A book.")
    assert_same_as_named("corpus", ["corpus/readme-of-a-king.txt"])
    write_jsonl("corpus/data/web.jsonl", ["A page."])
    assert "king.txt is plain text in a folder of" in refusal("tokenize", "corpus", "-o", "out")


def test_refusals():
    write_jsonl("corpus/.hidden.jsonl", ["a"])
    assert "corpus holds no file to read" in refusal("tokenize", "corpus", "-o", "out")
    write_jsonl("corpus/a.jsonl", ["a"])
    assert "the output would be in it" in refusal("tokenize", "corpus", "-o", "corpus/new/out")
    os.mkfifo("corpus/pipe")
    assert "corpus/pipe is a pipe" in refusal("tokenize", "corpus", "-o", "out")
