"""`mdata tokenize` against the batch encoding of Hugging Face `tokenizers`, and its memory at 10x the input.

Both use every core that this process may use. Our time covers the whole program, from loading the tokenizer
to syncing the output. Theirs covers only `encode_batch_fast`, on text that is already in memory.
Exits with 1 unless ours is faster and its memory is flat.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from programs import BIN, cost_of
from tokenizers import Tokenizer

DOCUMENT_BYTES = 4000
FLAT = 1.1


def read_documents(path: Path, megabytes: float) -> list[str]:
    with (gzip.open if path.suffix in (".gz", ".dz") else open)(path, "rb") as file:
        text = file.read(int(megabytes * 1e6))
    starts = range(0, len(text), DOCUMENT_BYTES)
    return [text[start : start + DOCUMENT_BYTES].decode(errors="ignore") for start in starts]


def run_mdata(tokenizer: str, text: Path, workers: int) -> tuple[float, float]:
    """Returns the seconds and the peak MiB."""
    command = [BIN / "mdata", "tokenize", text, "-o", text.parent / "out", "--force"]
    options = ["--tokenizer", tokenizer, "--eod", "0", "--workers", str(workers)]
    cost = cost_of(*command, *options)
    return cost.wall_seconds, cost.peak_mib


def time_theirs(path: str, documents: list[str]) -> float:
    tokenizer = Tokenizer.from_file(path)
    start = time.perf_counter()
    tokenizer.encode_batch_fast(documents, add_special_tokens=False)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="default: %(default)s")
    parser.add_argument("--file", default="tokenizer.json", help="the model's file that mdata reads")
    parser.add_argument("--text", type=Path, default="/usr/share/dictd/gcide.dict.dz")
    parser.add_argument("--megabytes", type=float, default=8, help="of the text (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=2, help="the fastest counts (default: %(default)s)")
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS=str(cores))
    our_file, their_file = (
        hf_hub_download(arguments.model, name) for name in (arguments.file, "tokenizer.json")
    )
    documents = read_documents(arguments.text, arguments.megabytes)
    megabytes = sum(len(text.encode()) for text in documents) / 1e6

    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = Path(folder) / "1.jsonl", Path(folder) / "10.jsonl"
        lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents).encode()
        once.write_bytes(lines)
        tenfold.write_bytes(lines * 10)
        rounds = [
            (*run_mdata(our_file, once, cores), time_theirs(their_file, documents))
            for _ in range(arguments.runs)
        ]
        ours, peak, theirs = map(min, zip(*rounds, strict=True))
        _, tenfold_peak = run_mdata(our_file, tenfold, cores)

    print(f"{arguments.model}, {megabytes:.1f} MB of text, {cores} cores")
    print(f"mdata {megabytes / ours:.1f} MB/s, tokenizers {megabytes / theirs:.1f} MB/s")
    print(f"speed: {theirs / ours:.2f}x")
    print(f"peak memory: {peak:.1f} MiB at 1x, {tenfold_peak:.1f} MiB at 10x, {tenfold_peak / peak:.2f}x")
    return 0 if ours < theirs and tenfold_peak <= FLAT * peak else 1


if __name__ == "__main__":
    sys.exit(main())
