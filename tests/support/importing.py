"""`mplan import` on scripts that a test writes."""

from support.product import explain, run

SMALL = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 "
    "--micro-batch-size 2 --global-batch-size 16 --train-iters 20 --lr 0.01 --bf16 "
    "--tokenizer-type NullTokenizer --vocab-size 100 --mock-data"
)
LAUNCH = f"torchrun --nproc_per_node 1 pretrain_gpt.py {SMALL}"
MOE = "--num-experts 4 --disable-bias-linear"


def import_text(folder, text, *options, **keywords):
    (folder / "run.sh").write_text(text)
    return run("mplan", "import", "run.sh", *options, cwd=folder, **keywords)


def imported(folder, text, *options):
    """What `mplan explain` says of the imported config, and the import's own messages."""
    result = import_text(folder, text, "-o", "run.toml", *options)
    return explain(folder / "run.toml"), result.stderr


def config_of(folder, text, *options):
    return imported(folder, text, *options)[0]["config"]


def refusal(folder, text, *options):
    result = import_text(folder, text, "-o", "refused.toml", *options, status=1, timeout=60)
    assert result.stdout == ""
    assert not (folder / "refused.toml").exists()
    return result.stderr


def at(config, key):
    for part in key.split("."):
        config = config.get(part) if config is not None else None
    return config


def assert_holds(config, expected):
    assert {key: at(config, key) for key in expected} == expected
