"""What `mplan import` makes of Megatron-LM's flags."""

import json
import os
import re

import pytest

from support.importing import LAUNCH, MOE, SMALL, assert_holds, config_of, import_text, imported, refusal
from support.product import MEGATRON, ROOT, explain, read_metrics, run

COUNTS = json.loads((MEGATRON / "model_counts.json").read_text())
CASES = {case["name"]: case for case in COUNTS["megatron"] + COUNTS["fastmoe"]}


def script_for(case):
    gpus = min(case["world_size"], 8)
    return (
        f"#!/bin/bash\n#SBATCH --nodes={case['world_size'] // gpus}\n"
        f"srun torchrun --nnodes=$SLURM_NNODES --nproc_per_node={gpus} pretrain_gpt.py {case['flags']}\n"
    )


# Against Megatron-LM


@pytest.mark.parametrize("name", CASES)
def test_parameters_equal_megatrons(name, tmp_path):
    case = CASES[name]
    model = case["config"]
    script = script_for(case).replace("pretrain_gpt.py", "pretrain_gpt.py --lr 1e-4")
    if "--tokenizer-type" not in script and "--vocab-file" not in script:
        script = f"{script.rstrip()} --vocab-size {model['vocab_size']}"
    report, _ = imported(tmp_path, script)
    tables = 1 if model.get("tied", True) else 2
    padding = tables * (model["padded_vocab_size"] - model["vocab_size"]) * model["hidden_size"]
    assert report["parameters"] == case["parameters"] - padding
    assert report["world_size"] == case["world_size"]


def test_a_model_that_only_looks_like_llama_is_named(tmp_path):
    _, messages = imported(tmp_path, script_for(CASES["sbatch_70b"]))
    assert "this is not Llama 2 70B: it has 55,518,554,112 parameters and not 68,976,648,192" in messages
    for code in ("biases-on", "dropout-on", "no-checkpoints", "out-of-memory"):
        assert re.search(rf"warning: .*\[{code}\]", messages)
    assert re.search(r"ffn_hidden = 21824 +# Megatron's default", (tmp_path / "run.toml").read_text())

    _, messages = imported(tmp_path, script_for(CASES["true_llama2_70b"]))
    assert "derived-width" not in messages
    assert "biases-on" not in messages


def test_fastmoe_gives_its_preset(tmp_path):
    flags = CASES["fastmoe_4_nodes"]["flags"].replace("--global-batch-size 64", "")
    script = f"python -m torch.distributed.run --nproc_per_node 8 --nnodes $1 pretrain_gpt.py {flags}"
    report, messages = imported(tmp_path, script + " --global-batch-size $((2 * 8 * $1))", 4, 0, "host")
    preset = explain("fastmoe-16e")
    for table in ("model", "train", "optimizer", "parallel"):
        assert report["config"][table] == preset["config"][table]
    assert report["groups"]["ep"] == preset["groups"]["ep"]
    assert "a layer has 512 in all" in messages


def test_an_imported_script_trains_and_resumes(tmp_path):
    run("mdata", "tokenize", ROOT / "LICENSE", "-o", tmp_path / "text")
    flags = SMALL.replace("--mock-data", "").replace("--bf16", "").replace("size 100", "size 257")
    script = f"""#!/bin/bash
OUT=$WORK/checkpoints
ARGS=({flags} --num-layers 2 --global-batch-size 4 --train-iters 30 --lr-decay-style constant)
torchrun --nproc_per_node=1 pretrain_gpt.py "${{ARGS[@]}}" --data-path $(pwd)/text --split 1,0,0 \\
  --save $OUT --load $OUT --save-interval 10
"""
    import_text(tmp_path, script, "-o", "run.toml")
    run("mplan", "compile", "run.toml", cwd=tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"WORK": str(tmp_path)}}
    for stop in (["--stop-after", 10], []):
        run("mrun", "plan.pb", "--device", "cpu", "--metrics", "metrics.jsonl", *stop, **options)
    steps = [record for record in read_metrics(tmp_path / "metrics.jsonl") if "loss" in record]
    assert [record["step"] for record in steps] == list(range(1, 31))
    assert steps[-1]["loss"] < steps[0]["loss"] - 1
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 3


# Flags

REAL_DATA = "--drop=mock-data"

TRANSLATIONS = {
    "": {
        "model.norm": "layernorm",
        "model.activation": "gelu_tanh",
        "model.position": "learned",
        "model.ffn_hidden": 256,
        "model.bias": True,
        "model.tie_embeddings": True,
        "model.hidden_dropout": 0.1,
        "model.attention_dropout": 0.1,
        "parallel.distributed_optimizer": False,
        "log.interval": 100,
    },
    "--disable-bias-linear --add-qkv-bias": {"model.activation": "gelu", "model.qkv_bias": True},
    "--num-query-groups 2": {"model.kv_heads": 4},
    "--group-query-attention --num-query-groups 2 --kv-channels 8": {
        "model.kv_heads": 2,
        "model.head_size": 8,
    },
    "--attention-head-type multiquery": {"model.kv_heads": 1},
    "--use-rotary-position-embeddings --rotary-base 500_000 --rotary-percent 1.0 --use-rope-scaling": {
        "model.rope_base": 500000,
        "model.rope_scaling.factor": 8,
    },
    "--normalization rmsnorm --norm_epsilon=1e-6 --adam-beta2 .95 --num-layers 6": {
        "model.norm": "rmsnorm",
        "model.norm_epsilon": 1e-6,
        "optimizer.beta2": 0.95,
        "model.layers": 6,
    },
    f"{MOE} --moe-aux-loss-coeff 1e-2 --moe-z-loss-coeff 1e-3 --expert-model-parallel-size 2": {
        "model.moe.balance_loss": 0.02,
        "model.moe.z_loss": 0.004,
        "parallel.expert": 2,
    },
    f"{MOE} --moe-aux-loss-coeff 1e-2 --moe-router-load-balancing-type none": {"model.moe.balance_loss": 0},
    "--num-experts 1 --moe-loss-coeff 0.01 --deepspeed --zero-stage 1": {
        "model.moe.top_k": None,
        "parallel.distributed_optimizer": True,
    },
    "--use-megatron-fsdp": {"parallel.fsdp": True},
    "--use-megatron-fsdp --data-parallel-sharding-strategy optim": {"parallel.fsdp": False},
    "--use-torch-fsdp2": {"parallel.fsdp": True},
    "--deepspeed --zero-stage 3": {"parallel.fsdp": True},
    "--num-experts 4": {"model.moe.router_bias": True},
    MOE: {"model.moe.router_bias": False},
    "--num-key-value-heads 2 --use-rotary-position-embeddings --rotary-position-embeddings-theta 500": {
        "model.kv_heads": 2,
        "model.rope_base": 500,
    },
    "--disable-bias-linear --use-te-activation-func": {"model.activation": "gelu_tanh"},
    "--grad-reduce-in-bf16 --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16": {
        "optimizer.gradient_precision": "bf16",
        "optimizer.state_precision": "bf16",
    },
    "--main-grads-dtype bf16 --exp-avg-dtype bf16 --main-params-dtype fp16": {
        "optimizer.gradient_precision": "bf16",
        "optimizer.state_precision": "fp32",
        "optimizer.master_weights": True,
    },
    "--main-grads-dtype fp32 --fp8-amax-history-len 1024": {"optimizer.gradient_precision": "fp32"},
    "--eval-iters -1 --eval-interval -1": {"train.eval_steps": 0},
    "--qk-layernorm --position-embedding-type rope --rotary-percent .25": {
        "model.qk_norm": True,
        "model.rope_fraction": 0.25,
    },
    "--reset-position-ids --reset-attention-mask --eod-mask-loss --position-embedding-type rope": {
        "data.documents": {
            "end_token": 99,
            "reset_positions": True,
            "reset_attention": True,
            "mask_end_loss": True,
        }
    },
    "--reset-position-ids": {"data.documents.reset_positions": True, "data.documents.mask_end_loss": False},
    "--reset-position-ids --position-embedding-type rope": {"data.documents.reset_positions": False},
    "--fp8-format e4m3 --fp8-recipe blockwise": {"train.precision": "fp8", "train.fp8_recipe": "blockwise"},
    "--fp8-format hybrid --fp8-param-gather --grad-reduce-in-bf16": {
        "train.precision": "fp8",
        "optimizer.gradient_precision": "bf16",
    },
    "--eval-iters 3": {"train.eval_steps": 3, "train.eval_interval": 1000},
    "--num-layers 6 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 "
    "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split": {
        "parallel.virtual_stages": 2,
        "parallel.stage_layers": [1, 2, 2, 1],
    },
    "--num-layers 11 --pipeline-model-parallel-size 4 --decoder-first-pipeline-num-layers 1 "
    "--decoder-last-pipeline-num-layers 2": {"parallel.stage_layers": [1, 4, 4, 2]},
    "--num-layers 8 --pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2 "
    "--decoder-last-pipeline-num-layers 2": {"parallel.stage_layers": [3, 1, 3, 1]},
    "--tensor-model-parallel-size 2": {"parallel.sequence": False},
    "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1": {
        "parallel.virtual_stages": 2
    },
    "--recompute-activations --distributed-timeout-minutes 60": {
        "train.recompute": "selective",
        "parallel.timeout_seconds": 3600,
    },
    "--rampup-batch-size 8 8 100": {"train.ramp_up": {"start": 8, "increment": 8, "samples": 100}},
    "--train-tokens 5120 --lr-warmup-tokens 64": {
        "train.tokens": 5120,
        "optimizer.warmup_samples": 2,
        "optimizer.decay_samples": 320,
    },
    "--lr-decay-style WSD --lr-wsd-decay-iters 5 --lr-wsd-decay-style minus_sqrt --lr-warmup-iters 2": {
        "optimizer.schedule": "wsd",
        "optimizer.wsd_decay_style": "minus-sqrt",
        "optimizer.warmup_steps": 2,
    },
    "--save out/ --load out --save-interval 5": {
        "checkpoint.dir": "out",
        "checkpoint.interval": 5,
        "checkpoint.keep": 0,
        "checkpoint.init_from": None,
    },
    "--save out --load /base --finetune": {"checkpoint.dir": "out", "checkpoint.init_from": "/base"},
}


@pytest.mark.parametrize("flags", TRANSLATIONS)
def test_flags_become_keys(flags, tmp_path):
    config = config_of(tmp_path, f"torchrun --nproc_per_node 4 pretrain_gpt.py {SMALL} {flags}")
    assert_holds(config, TRANSLATIONS[flags])


@pytest.mark.parametrize(
    ("flags", "cure", "message"),
    [
        (
            "--use-rotary-position-embeddings --rope-scaling-factor 32",
            "--use-rope-scaling",
            "ignores `--rope",
        ),
        (
            f"{MOE} --moe-aux-loss-coeff 0.01",
            "--moe-router-load-balancing-type seq_aux_loss",
            "pools a micro",
        ),
        (f"{MOE} --moe-aux-loss-coeff 0.01", "--micro-batch-size 1", "[stricter-balance]"),
        ("--reset-position-ids --position-embedding-type rope", "--reset-attention-mask", "positions ignore"),
        ("--fp8-format e4m3", "--fp8-format hybrid", "does not follow: E4M3 gradients"),
        ("--fp8-hybrid --fp8-recipe mxfp8", "--fp8-recipe delayed", "does not follow: `--fp8-recipe`"),
        ("--tokenizer-type Llama2Tokenizer", "--tokenizer-type NullTokenizer", "taken from `--vocab-size`"),
    ],
)
def test_what_differs_from_the_flags_is_warned_of(flags, cure, message, tmp_path):
    assert message in import_text(tmp_path, f"{LAUNCH} {flags}").stderr
    assert message not in import_text(tmp_path, f"{LAUNCH} {flags} {cure}").stderr


def test_a_mask_that_megatrons_kernels_ignore_is_warned_of(tmp_path):
    script = f"{LAUNCH} --reset-attention-mask"
    assert "`--drop reset-attention-mask`" in import_text(tmp_path, script).stderr
    report, messages = imported(tmp_path, script, "--drop", "reset-attention-mask")
    assert "[stricter-mask]" not in messages
    assert_holds(report["config"], {"data.documents.reset_attention": False})


def test_an_early_exit_and_the_null_tokenizers_last_token_are_warned_of(tmp_path):
    messages = import_text(tmp_path, f"{LAUNCH} --exit-interval 5 --data-path text", REAL_DATA).stderr
    assert "mrun --stop-after" in messages
    assert "one token more than `--vocab-size`" in messages


def test_a_feature_is_refused_once(tmp_path):
    flags = "--goldfish-loss --goldfish-k 50 --goldfish-h 50"
    errors = refusal(tmp_path, f"{LAUNCH} {flags} --phase-transition-iterations 3,4")
    assert re.findall(r"error: (\S+)", errors) == ["`--goldfish-loss`", "`--phase-transition-iterations`"]


@pytest.mark.parametrize("steps", [[3], [3, 4]])
def test_iterations_to_skip_keep_their_numbers(tmp_path, steps):
    config = config_of(tmp_path, f"{LAUNCH} --iterations-to-skip {' '.join(map(str, steps))}")
    assert config["train"]["skip_steps"] == steps


def test_a_batch_schedule_becomes_phases(tmp_path):
    launch = LAUNCH.replace("--global-batch-size 16 --train-iters 20", "--train-samples 100")
    # At 32 tokens a sample, the thresholds are 10 and 31 samples, and the last lies beyond the run.
    report, _ = imported(tmp_path, f"{launch} --step-batch-size-schedule '0:4 320:8,1K:16 1M:32'")
    phases = [(phase["steps"], phase["config"]["train"]["global_batch"]) for phase in report["phases"]]
    assert phases == [(3, 4), (3, 8), (4, 16)]
    assert "TOKENS:BATCH" in refusal(tmp_path, f"{launch} --step-batch-size-schedule 5K:4 6K:8")
    assert "gives the batch" in refusal(tmp_path, f"{LAUNCH} --step-batch-size-schedule 0:4 1K:8")
    assert re.search(
        r"run.sh:1:.*batch of 5", refusal(tmp_path, f"{launch} --step-batch-size-schedule 0:4 1K:5")
    )


def test_paths_keep_their_variables_and_their_folder(tmp_path):
    script = (
        f"""cd /runs\n{LAUNCH} --data-path 0.3 $DATA/a .7 'b "$c' --split "'98,2'" --tensorboard-dir ~/tb"""
    )
    expected = {
        "data.paths": ["${DATA}/a", '/runs/b "$$c'],
        "data.weights": [0.3, 0.7],
        "log.tensorboard_dir": "${HOME}/tb",
    }
    config = config_of(tmp_path, script, REAL_DATA)
    assert_holds(config, expected)
    assert config["data"]["split"][:2] == [98, 2]


def test_the_cyclic_loader(tmp_path):
    config = config_of(tmp_path, f"{LAUNCH} --data-path text --dataloader-type cyclic", REAL_DATA)
    assert config["data"]["order"] == "cyclic"


def test_megatrons_checkpoints_are_warned_of(tmp_path):
    _, messages = imported(tmp_path, f"{LAUNCH} --save out --load out")
    assert "will refuse `out` if it holds Megatron-LM's checkpoints" in messages


@pytest.mark.parametrize("per_token", [False, True])
def test_another_mean_of_the_masked_loss_is_noted(per_token, tmp_path):
    script = f"{LAUNCH} --eod-mask-loss {'--calculate-per-token-loss' * per_token}"
    assert ("the loss differs slightly" in imported(tmp_path, script)[1]) != per_token


def test_each_refused_flag_is_named_at_its_line_and_can_be_dropped(tmp_path):
    script = f"""ARGS=(
  --xielu
  --window-size 64
)
MORE="--optimizer ademamix
  --swigloo 1 2"
echo "not --xielu"
{LAUNCH} ${{ARGS[@]}} $MORE \\
  --fim-data
"""
    lines = {"xielu": 2, "window-size": 3, "optimizer": 5, "swigloo": 6, "fim-data": 9}
    errors = refusal(tmp_path, script)
    assert {
        flag: int(line) for line, flag in re.findall(r"run.sh:(\d+):\d+: error: `--(.*?)`", errors)
    } == lines
    assert "did you mean `--swiglu`?" in errors
    text = import_text(tmp_path, script, *(f"--drop=--{flag}" for flag in lines)).stdout
    assert "# Without --xielu, --window-size, --optimizer, --swigloo, --fim-data." in text


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{LAUNCH} --position-embedding-type alibi", "`--position-embedding-type` is not supported"),
        (f"{LAUNCH} {MOE} --moe-router-load-balancing-type sinkhorn", "balancing other than"),
        (f"DMI_ENABLE=1 {LAUNCH}", "`router-summary`, needs a model with experts"),
        (f"{LAUNCH} --dataloader-type external", "a loader other than"),
        (f"{LAUNCH} --fp8-format e5m2", "needs `hybrid` or `e4m3`"),
        (f"{LAUNCH} --eod-mask-loss --tokenizer-type HuggingFaceTokenizer", "[unknown-end-token]"),
        (f"{LAUNCH} --fp16", "exclude each other"),
        (f"{LAUNCH} --seed", "`--seed` needs a value"),
        (f"{LAUNCH} '--seed 1'", "as one word"),
        (f"{LAUNCH} --swiglu true", "belongs to no flag"),
        (f"{LAUNCH} \\ \n --swiglu", "a space after a backslash"),
        (f"{LAUNCH} \\\n --num-layers many", "run.sh:2:2: error: `model.layers`"),
        (f"{LAUNCH} \\\n --num-attention-heads 5", "run.sh:2:2"),
        (LAUNCH.replace("--lr 0.01", ""), "the launch has no `--lr`"),
    ],
)
def test_a_faulty_launch_is_refused(script, message, tmp_path):
    errors = refusal(tmp_path, script)
    assert message in errors
    assert "imported.toml" not in errors


def test_set_replaces_what_the_script_says(tmp_path):
    options = ["--set", "train.tokens=1e6", "--set", "model.hidden=128", "--set", "cluster.profile=thetagpu"]
    config = config_of(tmp_path, f"{LAUNCH} --train-iters $(steps)", *options)
    assert_holds(config, {"train.tokens": 1000000, "model.ffn_hidden": 512, "cluster.profile": "thetagpu"})


def test_the_manual_lists_the_flag_table():
    page = ROOT / "docs/migration.md"
    marker = "<!-- Generated from here to the end of the page. -->\n\n"
    expected = page.read_text().split(marker)[0] + marker + run("mplan", "import", "--list-flags").stdout
    if os.environ.get("MPLAN_UPDATE_DOCS"):
        page.write_text(expected)
    assert page.read_text() == expected


def test_each_flag_has_one_verdict():
    rows = run("mplan", "import", "--list-flags").stdout.splitlines()
    flags = [
        flag for row in rows if row.startswith("| `") for flag in re.findall(r"`(--.*?)`", row.split("|")[1])
    ]
    assert len(flags) == len(set(flags)) > 300


# Other inputs


def test_a_list_of_flags_on_standard_input(tmp_path):
    flags = "# mine\n" + SMALL.replace(" --", "\n--") + " \\\n --pipeline-model-parallel-size 2"
    result = run("mplan", "import", "-", "-o", tmp_path / "run.toml", input=flags)
    assert "[guessed-cluster]" in result.stderr
    assert explain(tmp_path / "run.toml")["world_size"] == 2


def log_of(arguments):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in sorted(arguments.items())]
    lines = ["using world size: 16", f"{'-' * 24} arguments {'-' * 24}", *lines]
    lines += [f"{'-' * 20} end of arguments {'-' * 21}", " > padded vocab (size: 1000) with 24 dummy tokens"]
    return "".join(f" 0: {line}\n" for line in lines)


def test_a_log_gives_what_its_script_gives(tmp_path):
    arguments = {
        "num_layers": 4,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "kv_channels": 16,
        "num_query_groups": 1,
        "group_query_attention": False,
        "seq_length": 32,
        "max_position_embeddings": 32,
        "micro_batch_size": 2,
        "global_batch_size": 32,
        "train_iters": 20,
        "train_samples": None,
        "lr": 0.01,
        "lr_warmup_iters": 0,
        "lr_warmup_samples": 0,
        "lr_warmup_fraction": 0.1,
        "bf16": True,
        "fp16": False,
        "add_bias_linear": False,
        "layernorm_epsilon": 1e-6,
        "data_path": ["1", "a, b", "3", "c"],
        "split": "969, 30, 1",
        "fp8": None,
        "fp8_amax_history_len": 1,
        "moe_router_topk": 2,
        "main_grads_dtype": "torch.float32",
        "exp_avg_dtype": "torch.bfloat16",
        "exp_avg_sq_dtype": "torch.bfloat16",
        "num_key_value_heads": 2,
        "ademamix_alpha": 5,
        "img_h": 224,
        "world_size": 16,
    }
    flags = "--global-batch-size 32 --lr-warmup-fraction .1 --disable-bias-linear --norm-epsilon 1e-6"
    flags += " --vocab-size 1000 --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --num-key-value-heads 2"
    script = (
        f"torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py {SMALL} {flags} --data-path 1 'a, b' 3 c"
    )
    report, messages = imported(tmp_path, log_of(arguments))
    assert report["config"] == config_of(tmp_path, script, REAL_DATA)
    assert "[unjudged-settings]" in messages
    assert "`--fp4-format` is not supported" in refusal(tmp_path, log_of(arguments | {"fp4": "e2m1"}))
    assert "ends in the middle" in refusal(tmp_path, log_of(arguments)[:600])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_gives_the_same(encoding, tmp_path):
    script = f"#!/bin/bash\n#SBATCH -N 2\n{LAUNCH} \\\n  --swiglu\n"
    clean = import_text(tmp_path, script).stdout
    (tmp_path / "run.sh").write_bytes(script.replace("\n", "\r\n").encode(encoding))
    assert run("mplan", "import", "run.sh", cwd=tmp_path).stdout == clean


def test_bytes_that_are_no_text_are_not_taken_for_an_unknown(tmp_path):
    word = os.fsdecode(b"\xff\xb0\x8e\xbb")
    script = 'python pretrain_gpt.py "$1" "$GIVEN"'
    words = json.loads(import_text(tmp_path, script, word, "--env", f"GIVEN={word}", "--words").stdout)
    assert words == [words[0]] * 2
    assert set(words[0]) == {"\N{REPLACEMENT CHARACTER}"}


def test_the_command_line(tmp_path):
    words = import_text(tmp_path, 'python pretrain_gpt.py "$@"', "a", "--words", "--", "--b", "[1,2]").stdout
    assert json.loads(words) == ["a", "--b", "[1,2]"]
    for options in (["--env", "A"], ["--assume", "3=maybe"], ["--launch", "0"]):
        import_text(tmp_path, LAUNCH, *options, status=2)
    run("mplan", "import", status=2)
    assert "cannot read" in run("mplan", "import", tmp_path / "none.sh", status=1).stderr
    assert "would overwrite" in import_text(tmp_path, LAUNCH, "-o", "./run.sh", status=1).stderr
    assert (tmp_path / "run.sh").read_text() == LAUNCH
