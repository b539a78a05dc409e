"""Parquet and Arrow files that pyarrow writes, against the same texts as JSONL."""

import gzip
import random
import struct
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from support.product import IS_SANITIZED, run
from support.tokenizing import dataset, peak_mib, refusal, some_texts, write_jsonl


@pytest.fixture(autouse=True)
def _work_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


TEXTS = [*some_texts(1500), "", " padded \r\n", "\ufeffmarked", "zero\0byte"]


def table_of(texts, kind=None):
    """The nested column moves the text's place among Parquet's leaves."""
    about = [{"text": "not this", "score": 0.5}] * len(texts)
    return pa.table({"about": about, "text": pa.array(texts, kind), "id": range(len(texts))})


def write_parquet(table, path, rows=400, **options):
    parquet.write_table(table, path, row_group_size=rows, **options)


def write_ipc(new, table, path, rows=400, **options):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)


WRITERS = {
    "parquet": write_parquet,
    "file": lambda *arguments, **options: write_ipc(pa.ipc.new_file, *arguments, **options),
    "stream": lambda *arguments, **options: write_ipc(pa.ipc.new_stream, *arguments, **options),
}
each_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def assert_same_as_jsonl(texts, *options):
    result = run("mdata", "tokenize", "table", "-o", "ours", *options)
    run("mdata", "tokenize", write_jsonl("texts.jsonl", texts), "-o", "expected")
    assert dataset("ours") == dataset("expected")
    return result.stderr


@each_format
@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int16(), pa.string())],
    ids=str,
)
def test_every_type_of_string(write, kind):
    write(table_of(TEXTS, kind), "table")
    assert "warning" not in assert_same_as_jsonl(TEXTS)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *(("parquet", {"compression": codec}) for codec in ("none", "gzip", "brotli", "zstd", "lz4")),
        ("parquet", {"data_page_version": "2.0", "write_page_checksum": True, "write_page_index": True}),
        ("parquet", {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}),
        ("parquet", {"dictionary_pagesize_limit": 1000, "write_batch_size": 10, "store_schema": False}),
        ("file", {"compression": "lz4"}),
        ("stream", {"compression": "zstd"}),
    ],
    ids=str,
)
def test_codecs_and_encodings(form, options):
    WRITERS[form](table_of(TEXTS), "table", **options)
    assert_same_as_jsonl(TEXTS)


@each_format
def test_a_required_column_of_another_name(write):
    write(pa.table([TEXTS], schema=pa.schema([pa.field("body", pa.string(), nullable=False)])), "table")
    assert "table has no column `text` (it has: body)" in refusal("tokenize", "table", "-o", "out")
    assert "warning" not in assert_same_as_jsonl(TEXTS, "--column", "body")


@each_format
def test_nulls_are_counted(write):
    texts = [None if row % 3 == 0 else text for row, text in enumerate(TEXTS[:900])]
    write(table_of(texts), "table")
    assert "table: `text` is null in 300 rows" in assert_same_as_jsonl(filter(None, texts))


@each_format
@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_lists_of_sentences(write, kind):
    rows = [*(text.split(" ") for text in TEXTS), [], None, ["a", None, ""], [None], ["b"]]
    write(table_of(rows, kind(pa.string())), "table")
    expected = [[sentence or "" for sentence in row or []] for row in rows]
    assert "null in 1 row," in assert_same_as_jsonl(expected)


@each_format
def test_a_shard_without_text_adds_nothing(write):
    write(table_of(TEXTS), "table")
    write(table_of([], pa.string()), "empty")
    write(table_of([None, None]), "untyped")
    assert "untyped: `text` is null in 2 rows" in assert_same_as_jsonl(TEXTS, "empty", "untyped")


@each_format
@pytest.mark.parametrize("value", [1, [1], [["a"]], {"a": "b"}, [{"a": "b"}]], ids=str)
def test_another_type_is_refused_before_any_work(write, value):
    Path("first.jsonl").write_text('{"text": 1}')
    write(table_of([value]), "table")
    assert "table: the column `text` must hold strings" in refusal(
        "tokenize", "first.jsonl", "table", "-o", "a"
    )


@each_format
def test_bytes_that_are_no_text_are_named_by_their_row(write):
    write(table_of([b"a"] * 500 + [b"caf\xe9"]), "table")
    assert "table, row 501: `text` is not UTF-8" in refusal("tokenize", "table", "-o", "out")


@each_format
def test_a_file_that_is_cut_or_packed_is_refused(write):
    write(table_of(TEXTS), "table")
    whole = Path("table").read_bytes()
    for length in (0, 3, 7, len(whole) // 2, len(whole) - 8, len(whole) - 1):
        Path("cut.parquet").write_bytes(whole[:length])
        message = refusal("tokenize", "cut.parquet", "-o", "out")
        assert "cut.parquet" in message
        assert "truncated" in message
    Path("packed.gz").write_bytes(gzip.compress(whole, 1))
    assert "unpacked and not through a pipe" in refusal("tokenize", "packed.gz", "-o", "out")


def test_a_damaged_length_in_a_stream_is_not_allocated():
    table = pa.table({"text": ["a" * 4000]})
    WRITERS["stream"](table, "table")
    whole = Path("table").read_bytes()
    body = list(pa.ipc.MessageReader.open_stream(whole))[-1].body.size
    Path("bad").write_bytes(whole.replace(struct.pack("<q", body), struct.pack("<q", 2**60), 1))
    assert f"{2**60} bytes for message body" in refusal("tokenize", "bad", "-o", "out")


def test_joined_streams_are_refused():
    WRITERS["stream"](table_of(TEXTS), "table")
    Path("joined").write_bytes(Path("table").read_bytes() * 2)
    assert f"joined cannot be read after row {len(TEXTS)}" in refusal("tokenize", "joined", "-o", "out")


@pytest.mark.parametrize(
    "options", [{"write_page_checksum": True, "compression": "none"}, {"compression": "gzip"}]
)
def test_a_damaged_page_is_named(options):
    write_parquet(table_of(TEXTS), "table", use_dictionary=False, **options)
    chunk = parquet.read_metadata("table").row_group(2).column(2)
    content = bytearray(Path("table").read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size // 2] ^= 1
    Path("table").write_bytes(content)
    assert "table cannot be read after row 800, in row group 3 of 4" in refusal(
        "tokenize", "table", "-o", "out"
    )


@each_format
def test_damage_anywhere_never_crashes(write):
    write(pa.table({"text": ["a", "bc", "def", "ghij"] * 5}), "table", rows=8)
    whole, draw = Path("table").read_bytes(), random.Random(0)
    refused = 0
    for place in draw.sample(range(8, len(whole)), 25):
        Path("bad").write_bytes(whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :])
        result = run("mdata", "tokenize", "bad", "-o", "out", "--force", status=None)
        if result.returncode != 0:
            assert result.returncode == 1
            assert "error: bad" in result.stderr
            refused += 1
    assert refused > 0


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers keep freed memory")
@pytest.mark.parametrize(("form", "rows"), [("parquet", 10**6), ("file", 1000), ("stream", 1000)])
def test_memory_is_flat_at_ten_times_the_size(form, rows):
    """Parquet has it all in one row group."""
    draw, peaks = random.Random(0), []
    for count in (8000, 80_000):
        WRITERS[form](
            pa.table({"text": [draw.randbytes(500).hex() for _ in range(count)]}), "table", rows=rows
        )
        peaks.append(peak_mib("mdata", "tokenize", "table", "-o", "out", "--force", "--workers", 1))
        assert Path("out.bin").stat().st_size == 2 * 1001 * count
    assert peaks[1] < peaks[0] + 4  # The text has grown by 69 MiB.
