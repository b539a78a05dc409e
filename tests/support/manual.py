"""The manual's examples, and a folder with the files that they name."""

import re
import shutil
import subprocess
import textwrap
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import parquet

from support.product import BIN, ROOT, TINY_LLAMA, run, write_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?ms)^(?:<!-- not run: ([^\n]+) -->\n+)?( *)```(\w*)\n(.*?)^ *```$")


@dataclass
class Block:
    place: str
    language: str
    text: str
    excuse: str | None


def blocks_of(page):
    text = page.read_text()
    for match in BLOCK.finditer(text):
        line = text.count("\n", 0, match.start(3)) + 1
        yield Block(f"{page.name}:{line}", match[3], textwrap.dedent(match[4]), match[1])


# The examples' PATH has only these, so that none downloads, installs or submits anything.
REAL_PROGRAMS = ["mplan", "mdata", "mckpt"]
REAL_TOOLS = ["bash", "cat", "cp", "grep", "head", "ls", "mkdir", "sed"]
STAND_INS = {
    # The examples' plans are for clusters, so this takes their options to a tiny one.
    "mrun": """
        for word; do
          shift
          if [[ $word == *.pb ]]; then set -- "$@" "$SAMPLES/tiny.pb"; else set -- "$@" "$word"; fi
        done
        exec "$REAL/mrun" "$@"
    """,
    "sbatch": 'while [[ $1 == -* ]]; do shift; done; bash -n "$1" && mrun plan.pb "${@:2}" >> job.out',
    "srun": 'while [[ $1 == -* ]]; do shift; done; exec "$@"',
    "tail": 'cat "${@:2}"',
    "hf": """
        mkdir -p "${!#}"
        if [[ $* == *dataset* ]]; then files=("$SAMPLES/sample"); else files=("$SAMPLES"/models/gpt2/*); fi
        cp -r "${files[@]}" "${!#}"
    """,
    # tests/oracle loads exported models.
    "python": '"$PYTHON" -c "import ast, sys; ast.parse(sys.argv[1])" "$2"',
}

MEGATRON_SCRIPT = """#!/bin/bash
#SBATCH --nodes=1
torchrun --nproc-per-node 8 pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 \\
  --seq-length 16 --max-position-embeddings 16 --micro-batch-size 1 --train-iters 2 --lr 1e-3 \\
  --tokenizer-type NullTokenizer --vocab-size 99 --data-path $DATA/text --split 98,1,1
"""

# What a fragment of a config is laid over.
BASE = """
model = {layers = 8, hidden = 256, heads = 8, ffn_hidden = 512, vocab = 1024, seq_length = 256}
train = {steps = 1000, global_batch = 256}
cluster = {gpus_per_node = 8}
"""


def make_tools(folder):
    folder.mkdir()
    for name in REAL_PROGRAMS:
        (folder / name).symlink_to(BIN / name)
    for name in REAL_TOOLS:
        (folder / name).symlink_to(shutil.which(name))
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!{shutil.which('bash')}\nset -eu\n{text}\n")
        (folder / name).chmod(0o755)


def make_samples(folder):
    for name in ("books", "sample/10BT", "configs"):
        (folder / name).mkdir(parents=True)
    (folder / "books/one.txt").write_text("Some text to learn from.\n\n" * 50)
    (folder / "text.jsonl").write_text('{"text": "Some text to learn from."}\n' * 50)
    subprocess.run(["zstd", "-q", "text.jsonl", "-o", "web.jsonl.zst"], cwd=folder, check=True)
    pages = pa.table({"text": ["Some text to learn from."] * 50})
    parquet.write_table(pages, folder / "sample/10BT/000_00000.parquet")
    for name in ("pretrain.sbatch", "run.sh"):
        (folder / name).write_text(MEGATRON_SCRIPT)

    tiny = TINY_LLAMA | {"model.vocab": 257}
    run("mplan", "compile", write_config(folder, tiny), "-o", folder / "tiny.pb")
    run("mplan", "compile", "run.toml", "--set=checkpoint.dir=checkpoints", cwd=folder)
    run("mrun", "plan.pb", "--device", "cpu", cwd=folder)
    run("mckpt", "export", "checkpoints", "-o", "models/gpt2", "--tokenizer", "bytes", cwd=folder)
