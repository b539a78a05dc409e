"""mdata, run as a user runs it. Its files are read back with NumPy, from the format's description."""

import bz2
import gzip
import io
import json
import math
import os
import pty
import random
import re
import resource
import shutil
import signal
import struct
import subprocess
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest

from support.product import BIN, MEGATRON, cap_memory

DOCUMENTS = ["First line,\n  and a second.", "Grüße, 世界 🌍"]
TEXT = "\n\n".join(DOCUMENTS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


@pytest.fixture(autouse=True)
def _work_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mdata(*arguments, status=0, **options):
    command = [BIN / "mdata", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)
    assert result.returncode == status, result.stderr
    return result


def read_documents(prefix="out"):
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, dtype, count, bounds = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, dtype, bounds) == (b"MMIDIDX\0\0", 1, 8, count + 1)
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // 2
    assert np.frombuffer(index, "<i8", -1, 34 + 12 * count).tolist() == list(range(count + 1))
    tokens = np.fromfile(f"{prefix}.bin", "<u2")
    assert len(tokens) == lengths.sum()
    assert (tokens[starts + lengths - 1] == 256).all()
    spans = zip(starts, starts + lengths - 1, strict=True)
    return [tokens[start:end].astype("u1").tobytes().decode(errors="replace") for start, end in spans]


def tokenize(name, content, *options):
    Path(name).write_bytes(content)
    mdata("tokenize", name, "-o", "out", "--force", *options)
    return read_documents()


def folder_contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def zstd(content, *options):
    return subprocess.check_output(["zstd", "-c", *options], input=content)


SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 4) + b"size"

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "blank-lines": lambda text: ("\n \t\n" + text + "\n\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "gzip-members": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "zstd": lambda text: zstd(text.encode("utf-16")),
    "zstd-frames": lambda text: b"".join(
        SKIPPABLE_FRAME + zstd(part.encode()) for part in (text[:9], "", text[9:])
    ),
    "zstd-long-window": lambda text: zstd(text.encode(), "--long=31"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("text", [TEXT, JSONL], ids=["text", "jsonl"])
def test_the_way_a_file_was_saved_changes_nothing(text, saved_as):
    assert tokenize("corpus", SAVED_AS[saved_as](text)) == DOCUMENTS


@pytest.mark.parametrize("saved_as", ["crlf", "utf-16", "zstd"])
def test_characters_and_line_ends_survive_any_buffer_boundary(saved_as):
    text = "\n".join(["🌍a"] * 300_000)
    assert tokenize("long.txt", SAVED_AS[saved_as](text)) == [text]


def test_documents_option():
    content = b"\na\nb\n\n\nc\n\n"
    assert tokenize("a.txt", content, "--documents", "line") == ["a", "b", "c"]
    assert tokenize("a.txt", content, "--documents", "file") == ["a\nb\n\n\nc"]


def test_format_and_key_options():
    content = b'{"body": "a\\u00e9"}\n{"body": ""}\n'
    assert tokenize("a.txt", content, "--format", "jsonl", "--json-key", "body") == ["aé"]
    assert tokenize("a.jsonl", content, "--format", "text") == [content.decode().strip()]


def test_jsonl_as_python_writes_it():
    extras = [math.nan, math.inf, -math.inf, 10**400, "cut \ud83d", "\udc00\ud83d", {"\ud800": [math.nan]}]
    texts = ["NaN 1e999", '\\ud83d "Infinity', "🌍", "half \ud83d", "\udc00\ud83d🌍"]
    lines = [
        json.dumps({"before": extra, "text": text, "after": extra}) for extra in extras for text in texts
    ]
    lines.append('{"tiny": 1e-999, "huge": -1E+999, "text": "first", "text": "last"}')
    expected = [re.sub("[\ud800-\udfff]", "\ufffd", json.loads(line)["text"]) for line in lines]
    assert tokenize("a.jsonl", "\n".join(lines).encode()) == expected


def test_each_listed_sentence_is_a_sequence():
    texts = [["a", "", "bc", ""], [], [""], "d"]
    mdata("tokenize", "-", "-o", "out", input="".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert np.fromfile("out.bin", "<u2").tolist() == [97, 98, 99, 256, 100, 256]
    index = Path("out.idx").read_bytes()
    assert np.frombuffer(index, "<i4", 3, 34).tolist() == [1, 3, 2]
    assert np.frombuffer(index, "<i8", -1, 34 + 12 * 3).tolist() == [0, 2, 3]


def test_jsonl_is_recognised_under_any_name():
    assert tokenize("a.txt", JSONL.encode()) == DOCUMENTS
    for length in range(65_515, 65_527):
        texts = ["a" * length, "b"]
        assert tokenize("a.txt", "\n".join(json.dumps({"text": text}) for text in texts).encode()) == texts


ROWS = [{"id": number, "text": f"Row {number}, with a comma"} for number in range(3000)]
STRUCTURED = {
    "one-column.csv": ("text\nhello\n", "a table"),
    "commas.txt": ('id,text\n1,"Hello, ""you""\nthere"\n2,\n3,plain\n', 'sep=","'),
    "titled": ("Export\n\nid;text\r\n1;a b\r\n2;c, d\r\n", 'sep=";"'),
    "tabs.txt": ("".join(f"{row['id']}\t{row['text']}\n" for row in ROWS), 'sep="\\t"'),
    "array.txt": (json.dumps(ROWS), "jq -c '.[]'"),
    "indented.dat": (json.dumps([*ROWS[:2], math.nan], indent=1), "a JSON array"),
    "columns.json": (json.dumps({"rows": ROWS}, indent=1), "one JSON object of many lines"),
    "titled.txt": ("Export\n" + JSONL, "titled.txt:1:1: not valid JSON"),
    "printed.txt": ("\n".join(map(str, ROWS)), "json.dumps"),
    "dump.txt": ('<?xml version="1.0"?>\n<page>a</page>', "XML"),
    "crawl.wet": ("WARC/1.0\nWARC-Type: warcinfo", "a web archive"),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_a_structured_file_is_prose_only_on_request(name):
    content, message = STRUCTURED[name]
    Path(name).write_text(content)
    refusal = mdata("tokenize", name, "-o", "out", status=1).stderr
    assert message in refusal
    assert "`--format text`" in refusal
    expected = content.replace("\r", "").rstrip()
    assert tokenize(name, content.encode(), "--format", "text", "--documents", "file") == [expected]


def tar_of(content):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("a.txt")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


NOT_TEXT = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "in its footer": b"PAR1\x15\x04",
    "tar -xOf": tar_of(b"text"),
    "bzcat": bz2.compress(b"text", 1),
    "a dataset's index": b"MMIDIDX\0\0",
}


@pytest.mark.parametrize("message", NOT_TEXT)
def test_a_later_input_that_is_no_text_is_refused_before_any_work(message):
    Path("first.jsonl").write_text('{"text": 1}')
    Path("last.txt").write_bytes(NOT_TEXT[message])
    assert message in mdata("tokenize", "first.jsonl", "last.txt", "-o", "out", status=1).stderr


def test_a_datasets_tokens_are_no_text():
    Path("a.bin").write_bytes(b"abcd")
    Path("a.idx").touch()
    assert "a.bin holds a dataset's tokens" in mdata("tokenize", "a.bin", "-o", "out", status=1).stderr


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, moon\nWelcome, sun",
        "Roses are red,\nViolets are blue,\nSugar is sweet,",
        "\tAn indented line.\n\tAnd another;\n\tand a third;",
        "It cost 1,000 pounds.\nNobody paid.\nThen it cost 2,000.\nAnd so on.",
        "[1] A footnote.\n[2] Another.",
        "[1]\nA numbered verse.",
        '["Enter," he said.]\n"Yes," she said.\n"No," he said.',
        "{{Infobox}}\nAn article about JSON, such as\n" + '{"a": 1}\nand more.',
    ],
)
def test_prose_that_resembles_a_structure(text):
    assert tokenize("a.txt", text.encode()) == [text]


@pytest.mark.parametrize("name", ["out.bin", "out.idx", "out.mdata"])
def test_nothing_is_replaced_without_force(name):
    Path(name).write_text("mine")
    # The input is bad, which would be found only by working on it.
    assert f"{name} exists already" in mdata("tokenize", "-", "-o", "out", input='{"', status=1).stderr
    assert folder_contents() == {name: b"mine"}
    assert tokenize("a.txt", b"new") == ["new"]


def test_a_dataset_that_appears_during_the_run_is_kept():
    command = [BIN / "mdata", "tokenize", "-", "-o", "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        # More than a pipe holds, so the run is under way when the write returns.
        process.stdin.write(TEXT.encode() * 50_000)
        process.stdin.flush()
        tokenize("a.txt", b"other")
        assert b"exists already" in process.communicate()[1]
    assert read_documents() == ["other"]


def test_the_tokenizers_record_counts_only_beside_its_own_pair():
    def recorded(prefix):
        return json.loads(mdata("inspect", prefix, "--json").stdout).get("tokenizer")

    tokenize("a.txt", b"abc")
    for ending in ("bin", "idx", "mdata"):
        shutil.copy(f"out.{ending}", f"copy.{ending}")
    # Stored checkpoints hold this value.
    assert recorded("copy") == {"name": "bytes", "fingerprint": "90f07e244ba86f36"}
    assert "tokenizer        bytes" in mdata("inspect", "copy").stdout
    np.array([97, 98, 100, 256], "<u2").tofile("copy.bin")
    assert recorded("copy") is None
    assert recorded(MEGATRON / "data/tiny_u16") is None
    Path("out.mdata").write_text("{")
    assert "out.mdata should say which tokenizer" in mdata("inspect", "out", status=1).stderr


def test_inputs_are_joined_in_order_into_a_new_folder():
    Path("a.txt").write_text("last")
    result = mdata("tokenize", "-", "a.txt", "-o", "new folder/out.bin", input=JSONL)
    assert read_documents("new folder/out") == [*DOCUMENTS, "last"]
    assert "3 documents" in result.stdout


def test_another_encoding_gets_one_warning():
    Path("a.txt").write_bytes("plain\ncafé au lait\nthé\n".encode("cp1252"))
    warnings = mdata("tokenize", "a.txt", "-o", "out").stderr.splitlines()
    assert len(warnings) == 1
    assert "a.txt:2: the text is not UTF-8" in warnings[0]


BAD_INPUTS = {
    "syntax.jsonl": (b'{"text": "a"}\n\n{"text": "b\n', "syntax.jsonl:3:12: not valid JSON"),
    "key.jsonl": (b'{"body": "a"}\n', "key.jsonl:1: the object has no key `text` (it has: body)"),
    "null.jsonl": (b'{"text": null}\n', "null.jsonl:1: `text` must be a string"),
    "array.json": (b'[{"text": "a"}]\n', "array.json looks like a JSON array"),
    "arrays.jsonl": (b'["a"]\n["b"]\n', "arrays.jsonl:1: found a JSON array"),
    "list.jsonl": (b'{"text": ["a", 1]}\n', "list.jsonl:1: `text` must be a string or a list of strings"),
    "nan.jsonl": (b'{"a": NaN, "b": nan}\n', "nan.jsonl:1:18: not valid JSON"),
    "cut.gz": (gzip.compress(TEXT.encode())[:-9], "cut.gz is a truncated gzip file"),
    "sum.gz": (gzip.compress(TEXT.encode())[:-8] + bytes(8), "sum.gz is a damaged gzip file"),
    "cut16.txt": (TEXT.encode("utf-16")[:-1], "cut16.txt starts as UTF-16"),
    "a.xz": (b"\xfd7zXZ\0", "a.xz is an xz file"),
    "binary": (b"a\nb\0", "binary:2: there is a zero byte"),
    "blank.txt": (b"\n\n", "there is no text in blank.txt"),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_is_named_and_the_earlier_output_survives(name):
    content, message = BAD_INPUTS[name]
    tokenize("good.txt", TEXT.encode())
    Path(name).write_bytes(content)
    before = folder_contents()
    assert message in mdata("tokenize", name, "-o", "out", "--force", status=1).stderr
    assert folder_contents() == before


def test_a_broken_zstd_file_is_named():
    packed = zstd(TEXT.encode())
    for content, cause in [
        (packed[:-2], "truncated"),
        (packed + packed[:9], "truncated"),
        (packed[:-4] + bytes(4), "damaged"),
    ]:
        Path("a.zst").write_bytes(content)
        assert f"a.zst is a {cause} zstd file" in mdata("tokenize", "a.zst", "-o", "out", status=1).stderr
        assert list(folder_contents()) == ["a.zst"]


def test_the_number_of_workers_changes_nothing():
    generator = random.Random(0)
    texts = [generator.randbytes(generator.choice([1, 50, 5000])).hex() for _ in range(1000)]
    content = zstd("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    for workers in (1, 2, 7):
        assert tokenize("a.jsonl.zst", content, "--workers", workers) == texts


@pytest.mark.parametrize("workers", [1, 7])
@pytest.mark.parametrize("distance", [0, 5000])
def test_the_first_bad_line_is_the_one_reported(workers, distance):
    Path("a.jsonl").write_text(JSONL * 5000 + "{\n" + JSONL * distance + "[]\n\0")
    assert (
        "a.jsonl:10001:" in mdata("tokenize", "a.jsonl", "-o", "out", "--workers", workers, status=1).stderr
    )


def test_a_terminal_gets_a_bar():
    Path("a.txt").write_text(TEXT)
    screen, terminal = pty.openpty()
    command = [BIN / "mdata", "tokenize", "a.txt", "-o", "out"]
    subprocess.run(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}, check=True)
    os.close(terminal)
    assert re.match(rb"\[#+\] 100%, 49 tokens", os.read(screen, 1000))
    os.close(screen)


def test_a_log_gets_plain_lines():
    command = [BIN / "mdata", "tokenize", "-", "-o", "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdin.write(TEXT * 5000)
        time.sleep(2.1)  # A shorter run is silent.
        assert re.fullmatch(r"(tokenizing: [\d,]+ tokens, [\d.]+M/s\n)+", process.communicate()[1])


VOCAB = '{"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}'
BAD_TOKENIZERS = {
    "holds no tokenizer.json": {},
    "tokenizer.json is not valid JSON": {"tokenizer.json": '{"model": {'},
    "not a tokenizer.json": {"tokenizer.json": VOCAB},
    "Git LFS pointer": {"tokenizer.model": "version https://git-lfs.github.com/spec/v1\n"},
    "tokenizer.model: it is neither JSON nor": {"tokenizer.model": "IQ== 0\nIg== 1\n"},
    "spiece.model: it is neither JSON nor": {"spiece.model": ""},
    "own is a tiktoken vocabulary": {"tiktoken.model": "IQ== 0\nIg== 1\n"},
    "cannot read own/merges.txt": {"vocab.json": VOCAB},
    "merges.txt holds no merges": {"vocab.json": VOCAB, "merges.txt": "#version: 0.2\n"},
    "merges.txt:2: a merge must be": {"vocab.json": VOCAB, "merges.txt": "a b\na\n"},
    "says `qwen2`": {"vocab.json": VOCAB, "merges.txt": "a b\n", "config.json": '{"model_type": "qwen2"}'},
}


@pytest.mark.parametrize("message", BAD_TOKENIZERS)
def test_a_bad_tokenizer_is_named(message):
    Path("own").mkdir()
    for name, content in BAD_TOKENIZERS[message].items():
        Path("own", name).write_text(content)
    assert message in mdata("tokenize", "-", "-o", "out", "--tokenizer", "own", input="a", status=1).stderr


def test_text_that_a_trained_tokenizer_cannot_take_is_refused():
    Path("gpt2-vocab.json").write_text(VOCAB)
    Path("gpt2-merges.txt").write_text("a b\n")
    command = ["tokenize", "a.txt", "-o", "out", "--tokenizer", "gpt2-vocab.json"]
    Path("a.txt").write_bytes(b"ab\n\xed\xa0\x80\n")
    assert "a.txt:2: the text is not UTF-8" in mdata(*command, status=1).stderr
    Path("a.txt").write_bytes(gzip.compress((b"a" * 2**20 + b"\n") * 66, 1))
    assert "use `--documents line`" in mdata(*command, status=1).stderr


def test_sentencepiece_cannot_bind_to_our_protobuf():
    exported = subprocess.check_output(["nm", "-DC", "--defined-only", BIN / "mdata"], text=True)
    assert "google::protobuf" not in exported


def test_bad_paths_are_refused_before_any_work():
    Path("a.bin").write_text("text")
    assert "cannot read b.txt" in mdata("tokenize", "a.bin", "b.txt", "-o", "out", status=1).stderr
    assert "is a folder" in mdata("tokenize", ".", "-o", "out", status=1).stderr
    missing = mdata("tokenize", "a.bin", "-o", "out", "--tokenizer", "gpt2", status=1)
    assert "cannot read the tokenizer gpt2" in missing.stderr
    assert "names a folder" in mdata("tokenize", "a.bin", "-o", "out/", status=1).stderr
    assert "would replace it" in mdata("tokenize", "a.bin", "-o", "a", status=1).stderr
    assert folder_contents() == {"a.bin": b"text"}


def test_a_failed_write_leaves_the_earlier_output():
    tokenize("good.txt", TEXT.encode())
    before = folder_contents()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    result = mdata(
        "tokenize", "-", "-o", "out", "--force", input=TEXT * 100, preexec_fn=limit_file_size, status=1
    )
    assert "cannot write out." in result.stderr
    assert folder_contents() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_earlier_output(number):
    tokenize("good.txt", TEXT.encode())
    before = folder_contents()
    command = [BIN / "mdata", "tokenize", "-", "-o", "out", "--force"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        # More than a pipe holds, so the run is under way when the write returns.
        process.stdin.write(TEXT.encode() * 50_000)
        process.stdin.flush()
        process.send_signal(number)
        assert process.wait(timeout=60) == -number
    after = folder_contents()
    if number == signal.SIGKILL:
        after = {name: content for name, content in after.items() if not name.endswith(".partial")}
    assert after == before


def test_memory_does_not_grow_with_the_input():
    def limit_memory():
        cap_memory((40 + 21) << 20)  # Loading Arrow reserves 21 MiB of addresses.

    text = ("x" * 99 + "\n") * 500_000
    mdata("tokenize", "-", "-o", "out", "--workers", 2, input=text, preexec_fn=limit_memory)
    assert Path("out.bin").stat().st_size == 2 * len(text)


def test_inspect_agrees_with_megatron():
    for expected in json.loads((MEGATRON / "indexed_datasets.json").read_text())["files"]:
        prefix = MEGATRON / expected["prefix"]
        report = json.loads(mdata("inspect", f"{prefix}.idx", "--json").stdout)
        for key in ("dtype", "documents", "sequences", "tokens"):
            assert report[key] == expected[key]
        ids, counts = np.unique(np.fromfile(f"{prefix}.bin", expected["dtype"]), return_counts=True)
        shares = counts / counts.sum()
        assert report["unigram_entropy"] == pytest.approx(-(shares * np.log(shares)).sum())
        assert (report["min_token"], report["max_token"], report["distinct_tokens"]) == (
            ids[0],
            ids[-1],
            len(ids),
        )


def test_inspect_prints_the_entropy_and_refuses_damage():
    tokenize("a.txt", b"abc")
    assert f"unigram entropy  {math.log(4):.4f} nats" in mdata("inspect", "out").stdout
    os.truncate("out.bin", 6)
    assert "out.bin is truncated" in mdata("inspect", "out", status=1).stderr


def test_samples_are_megatrons():
    case = json.loads((MEGATRON / "dataset_samples.json").read_text())["cases"][0]
    Path("run.toml").write_text(
        """
        [model]
        layers = 1
        hidden = 16
        heads = 2
        ffn_hidden = 32
        vocab = 50257
        seq_length = 16
        [train]
        steps = 100
        global_batch = 1
        eval_interval = 30
        eval_steps = 2
        seed = 1234
        [data]
        paths = ["${CORPUS}"]
        split = [949, 50, 1]
        eval_mode = "blend"
        """
    )
    subprocess.run([BIN / "mplan", "compile", "run.toml", "-o", "plan.pb"], check=True)
    assert "CORPUS, which is not set" in mdata("samples", "plan.pb", status=1, env={}).stderr
    env = {**os.environ, "CORPUS": str(MEGATRON / "data/tiny_u16")}
    for split, key in [("train", "train"), ("validation", "valid"), ("valid", "valid"), ("test", "test")]:
        expected = case[key]["first_samples"]
        lines = mdata("samples", "plan.pb", "--split", split, "--count", len(expected), env=env).stdout
        assert [json.loads(line) for line in lines.splitlines()] == expected
    assert "has 188 samples" in mdata("samples", "plan.pb", "--count", 189, status=1, env=env).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "frobnicate",
        "tokenize a.txt",
        "tokenize a -o b --workers 0",
        "samples p --split dev",
        "samples p --count -1",
    ],
)
def test_a_wrong_command_line_has_status_2(arguments):
    result = mdata(*arguments.split(), status=2)
    assert result.stderr
    assert not result.stdout
