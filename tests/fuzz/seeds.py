"""Valid inputs for each fuzzer to start from. Usage: python -m fuzz.seeds FOLDER"""

import gzip
import io
import json
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import sentencepiece
from oracle import test_bash
from pyarrow import parquet
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from support.importing import LAUNCH, SMALL
from support.product import MEGATRON, ROOT, TINY_LLAMA, run, sets

STORED = ROOT / "tests/data/compatibility"
TEXT = "One paragraph, with 12 caf\u00e9s\r\nand \u6f22\u5b57.\n\nIt's another.  <|endoftext|>\n"

FP8 = {"train.precision": "fp8", "model.head_size": 16}
PHASES = """
[[phase]]
name = "longer"
train.steps = 2
model.seq_length = 32

[[phase]]
train.tokens = 1e3
optimizer.schedule = "linear"
"""
FEATURES = {
    "dense": {},
    "experts": {"model.moe.experts": 4, "cluster.gpus_per_node": 2, "parallel.expert": 2},
    "fp8": {"train.precision": "fp8", "model.qk_norm": True, "train.recompute": "full"},
    "context": {"cluster.gpus_per_node": 2, "parallel.context": 2, "train.precision": "fp16"},
    "capture": {"model.moe.experts": 2, "capture.hooks": ["router-summary", "hidden-states"]},
    "fp8-options": FP8 | {"train.fp8_attention": True, "train.fp8_head": True, "model.vocab": 128},
    "blockwise": FP8 | {"train.fp8_recipe": "blockwise", "model.moe.experts": 2},
    "latent": {
        "model.head_size": 16,
        "model.mla.kv_rank": 16,
        "model.mla.rope_size": 8,
        "model.mtp.layers": 1,
        "model.moe.experts": 4,
        "model.moe.scoring": "sigmoid",
        "model.moe.groups": 2,
        "model.moe.top_groups": 1,
        "model.moe.shared_ffn_hidden": 16,
    },
    "hybrid": {
        "model.layer_types": ["linear_attention", "sliding_attention"],
        "model.window": 4,
        "model.attention_sinks": True,
        **{f"model.delta_net.{key}": 2 for key in ("key_heads", "value_heads")},
        **{f"model.delta_net.{key}": 8 for key in ("key_size", "value_size")},
        "data.documents.end_token": 0,
        "data.documents.reset_attention": True,
    },
    "muon": {"optimizer.kind": "muon", "optimizer.qk_clip": 50, "cluster.gpus_per_node": 2},
    "sharded": {
        "cluster.gpus_per_node": 2,
        "parallel.fsdp": True,
        "optimizer.offload": True,
        "train.offload_activations": True,
        "train.precision": "bf16",
    },
    "zb-v": {
        "model.layers": 4,
        "cluster.gpus_per_node": 4,
        "parallel.tensor": 2,
        "parallel.tensor_overlap": True,
        "parallel.pipeline": 2,
        "parallel.schedule": "zb-v",
    },
    "woven": {
        "model.moe.experts": 4,
        "cluster.gpus_per_node": 2,
        "parallel.expert": 2,
        "parallel.expert_dispatch": "overlapped",
        "train.micro_batch": 1,
    },
    "measured": {
        "cluster.gpus_per_node": 2,
        "parallel.pipeline": 2,
        "cluster.measured.kernels": ["gemm bf16 plain 1 32 32 32 6144 5.5"],
        "cluster.measured.collectives": ["send 2 1 1024 9"],
    },
}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def pack(files):
    """As driver/files.h reads it."""
    return b"".join(f"\n=== {name}\n".encode() + as_bytes(content) for name, content in files.items())


def toml(settings):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def configs():
    for path in [*ROOT.glob("presets/*.toml"), *STORED.glob("*/run.toml")]:
        yield pack({"run.toml": path.read_text()})
    for settings in FEATURES.values():
        yield pack({"run.toml": toml(TINY_LLAMA | settings), "set": "train.steps=5\n"})
    yield pack({"run.toml": toml(TINY_LLAMA) + PHASES})
    yield pack(
        {
            "run.toml": "\ufeffextends = 'base.toml'\r\ncluster = {profile = 'site.toml'}\r\n".encode(),
            "base.toml": toml(TINY_LLAMA | {"train.global_batch": 8}).encode("utf-16"),
            "site.toml": (ROOT / "presets/clusters/snellius.toml").read_text(),
        }
    )


def scripts():
    for text in test_bash.SCRIPTS.values():
        yield pack(
            {"run.sh": text, "words": "", "arguments": "\n".join(test_bash.ARGUMENTS), **test_bash.FILES}
        )
    yield pack({"run.sh": SMALL})
    for model_type in ("llama", "qwen3", "mixtral", "gpt2"):
        yield pack({"run.sh": json.dumps({"model_type": model_type, "num_hidden_layers": 2})})
    for directives in (
        "#SBATCH --nodes=2 --gres=gpu:4 -t 1-02:00\n#SBATCH -J 'a name'",
        "#PBS -l select=2:ngpus=4\n#PBS -l walltime=01:00:00",
        "#COBALT -n 2 -t 30",
    ):
        yield pack({"run.sh": f"#!/bin/bash\n{directives}\nexport NCCL_DEBUG=WARN\n{LAUNCH}\n"})
    files = "--tokenizer-type GPT2BPETokenizer --vocab-file vocab.json --merge-file merges.txt"
    real = SMALL.replace("--tokenizer-type NullTokenizer --vocab-size 100 --mock-data", files)
    more = (
        "--data-path 0.5 a 0.5 b --split 9,1 --num-experts 2 --eod-mask-loss --save saved --save-interval 5"
    )
    yield pack({"run.sh": f"{real} {more}", "vocab.json": '{"a": 0, "<|endoftext|>": 1}'})
    with_model = real.replace(files, "--tokenizer-type Llama2Tokenizer --tokenizer-model tokenizer.model")
    yield pack({"run.sh": f"{with_model} --mock-data", "tokenizer.model": sentencepiece_model()})
    dump = "".join(
        f"0:   {flag.replace('-', '_')} ...... {value or True}\n"
        for flag, value in re.findall(r"--(\S+) ?([^-\s]*)", SMALL + " --world-size 1")
    )
    yield pack({"run.sh": f"------ arguments ------\n{dump}------ end of arguments ------\n"})


def plans():
    with tempfile.TemporaryDirectory() as folder:
        config, plan = Path(folder, "run.toml"), Path(folder, "plan.pb")
        for path in sorted(ROOT.glob("tests/data/**/*.pb")):
            yield path.read_bytes()
            run("mplan", "compile", path, "-o", plan)
            yield plan.read_bytes()
        config.write_text(toml(TINY_LLAMA))
        for settings in FEATURES.values():
            run("mplan", "compile", config, *sets(settings), "-o", plan)
            yield plan.read_bytes()
        config.write_text(toml(TINY_LLAMA) + PHASES)
        run("mplan", "compile", config, "-o", plan)
        yield plan.read_bytes()


def datasets():
    for name in ("tiny_i32", "tiny_u16_b"):
        yield pack({f"set.{end}": (MEGATRON / f"data/{name}.{end}").read_bytes() for end in ("idx", "bin")})
    lines = "".join(
        json.dumps({"id": [1, {}, float("nan"), "\ud83d"], "text": part}) + "\n"
        for part in TEXT.split("\n\n")
    )
    for name, text in (("text", TEXT), ("text.jsonl", lines)):
        packed = subprocess.run(["zstd", "-c"], input=text.encode(), capture_output=True, check=True).stdout
        for content in (text, text.encode("utf-16"), gzip.compress(text.encode(), mtime=0), packed):
            yield pack({name: content})
    for texts in (TEXT.splitlines(), [line.split() for line in TEXT.splitlines()]):
        table = pa.table({"id": range(len(texts)), "text": texts})
        for new_writer in (parquet.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream):
            content = io.BytesIO()
            with new_writer(content, table.schema) as writer:
                writer.write_table(table)
            yield pack({"text": content.getvalue()})


def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=45,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


def byte_level_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    pattern = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|[\x{4e00}-\u9fa5!-/]+|\s+(?!\S)|\s+"
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.Digits()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(use_regex=False)])
    trainer = trainers.BpeTrainer(vocab_size=50, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens([AddedToken("with", lstrip=True, rstrip=True)])
    return tokenizer.to_str()


def unigram_json():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("▁", -2), ("a", -3), ("▁an", -1)], 0, False))
    # A double array of one unit, which holds no rule.
    empty_map = struct.pack("<II", 4, 0) + b"\0"
    steps = [normalizers.Precompiled(empty_map), normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")]
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Prepend("▁")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer.to_str()


def tokenizer_folders():
    settings = {
        "tokenizer_config.json": json.dumps(
            {"eos_token": "<|endoftext|>", "added_tokens_decoder": {"3": {"content": "<|endoftext|>"}}}
        ),
        "config.json": json.dumps({"model_type": "gpt2", "eos_token_id": 3}),
    }
    gpt2 = {"vocab.json": '{"a": 0, "n": 1, "an": 2, "<|endoftext|>": 3}', "merges.txt": "#version\na n\n"}
    for files in ({"tokenizer.json": byte_level_json()}, gpt2, gpt2 | settings):
        yield pack(files | {"text": TEXT})
        yield pack(files | {"export": next(iter(files))})
    model = {"tokenizer.model": sentencepiece_model()}
    yield pack(model | {"text": TEXT})
    yield pack(model | {"export": "tokenizer.model"})
    llama = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    added = {"tokenizer_config.json": json.dumps(llama), "added_tokens.json": '{"with": 45}'}
    yield pack(model | added | {"text": TEXT})
    yield pack({"tokenizer.json": unigram_json(), "text": TEXT})


def split_safetensors(stem, content):
    (length,) = struct.unpack_from("<Q", content)
    return {f"{stem}.header": content[8 : 8 + length], f"{stem}.safetensors": content[8 + length :]}


def weights():
    step = STORED / "dense/checkpoints/step-00000002"
    rest = (step / "manifest.json").read_text().split("\n", 1)[1]
    rest = re.sub(r'(?<="header_checksum":")\w+', "HEADER_CHECKSUM", rest)
    shard = split_safetensors("rank-00000", (step / "rank-00000.safetensors").read_bytes())
    yield pack({"manifest.rest": rest, "step-00000002.damaged/a": ""} | shard)
    for name in ("dense", "parallel"):
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model")
            run("mckpt", "export", STORED / name / "checkpoints", model)
            config = {"config.json": json.dumps(json.loads((model / "config.json").read_text()))}
            tensors = (model / "model.safetensors").read_bytes()
        yield pack(config | split_safetensors("model", tensors))
        part = split_safetensors("part", tensors)
        names = json.loads(part["part.header"]).keys() - {"__metadata__"}
        index = json.dumps({"weight_map": dict.fromkeys(sorted(names), "part.safetensors")})
        yield pack(config | part | {"model.safetensors.index.json": index})


def surroundings():
    conf = {
        "slurm.conf": "# A comment\nInclude more.conf\nNodeName=cpu[1-2] \\\n NodeHostname=host[1-2]\n",
        "more.conf": 'NodeName=gpu[08-11] NodeAddr="ib[1-4]"\n',
    }
    for variables in (
        "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3 "
        "SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1 "
        "SLURM_STEP_NODELIST=gpu[08-11],r[0-1]n[1,3] SLURM_RESTART_COUNT=1",
        "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=node MASTER_PORT=29500 TORCHELASTIC_RUN_ID=a",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=7 SLURM_JOB_NODELIST=cpu[1-2]",
    ):
        yield pack({"variables": variables.replace(" ", "\n")} | conf)
    notes = ["H|1|2|job|node|plan.pb|ab", "R|cd||1", "W|0|word", "W|0|", "S|why|3", "O|4", "O|5"]
    notes += ["C|0a|1b", "P|2c|3d", "E|4e", "?|key|1", "=|00|1|key", "?|other|", "=|ff||key", "+", ":|6f6b|1"]
    yield pack({"notes": "".join(note.replace("|", "\x1f") + "\0" for note in notes)})
    yield pack({"paths": "~/data\n${HOME}/a$$b/$HOME\n"})
    yield pack({"flags": "yes\nfolder\nloss-summary\nmodel\n[::1]\n8123\ndatabase\ntable\nuser\n1\nca.pem\n"})
    yield pack({"reply": "200\n3\tCode: 241, e.what()\n4\t\n"})
    server = {"host": "h", "port": 8123, "tls": False, "ca_file": "", "user": "u", "database": "d"}
    yield pack(
        {
            "run.json": json.dumps({"model_id": "m", "table": "t"} | server),
            "attempt-1": "",
            "rank-0/lost-12": "34",
            "rank-1/lost-12": "5",
            "rank-1/tensors-12-3-ab.spool": "rows",
        }
    )


SEEDS = {
    "config": configs,
    "import": scripts,
    "plan": plans,
    "data": datasets,
    "tokenizer": tokenizer_folders,
    "weights": weights,
    "job": surroundings,
}


def assignments(schema, prefix=""):
    for name, entry in schema.get("properties", {}).items():
        yield from assignments(entry, f"{prefix}{name}.")
        if "properties" not in entry:
            for value in entry.get("enum", [True] if entry.get("type") == "boolean" else [2]):
                yield f"\n{prefix}{name} = {json.dumps(value)}\n"


def dictionaries():
    """Words that the seeds lack, and that a fuzzer would take long to spell."""
    flags = re.findall(r"--[\w-]+", run("mplan", "import", "--list-flags").stdout)
    return {
        "config": list(assignments(json.loads(run("mplan", "schema").stdout))),
        "import": [f" {flag} {value}" for flag in sorted(set(flags)) for value in ("", "2 ")],
    }


def write_seeds(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, seed in enumerate(SEEDS[name]()):
        paths.append(folder / f"seed-{index}")
        paths[-1].write_bytes(seed)
    return paths


def main(root):
    words = dictionaries()
    for name in SEEDS:
        write_seeds(name, root / name)
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words.get(name, ["-1"]))
        (root / f"{name}.dict").write_text("".join(f'"{word}"\n' for word in escaped))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
