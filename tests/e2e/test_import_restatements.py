"""`mplan import` on flags whose value asks for what the run does anyway."""

import pytest

from support.importing import LAUNCH, config_of, refusal

MOE = "--num-experts 4"
TYPES, WEIGHTS = "--moe-router-load-balancing-type", "--moe-aux-loss-coeff"
DECAY = "--weight-decay-incr-style linear --start-weight-decay 0.01 --end-weight-decay"


@pytest.mark.parametrize(
    ("context", "flag", "idle", "meant"),
    [
        ("", "--embedding-init-method-std", "2e-2", "0.5"),
        ("--init-method-std 0.5", "--embedding-init-method-std", ".5", "0.02"),
        ("", DECAY, "0.01", "0.1"),
        ("", "--eval-global-batch-size", "16", "8"),
        ("", "--mid-level-dataset-surplus", "5e-3", "0.1"),
        (MOE, "--moe-expert-capacity-factor", "-1", "1"),
        (MOE, "--moe-input-jitter-eps", "0.0", "0.1"),
        (MOE, "--moe-router-num-groups 2 --moe-router-group-topk", "2", "1"),
        (MOE, f"{TYPES} global_aux_loss {WEIGHTS}", "0", "0.1"),
        (f"{MOE} {WEIGHTS} 0.1", f"{TYPES} global_aux_loss aux_loss {WEIGHTS}", "0 0.1", "0.1 0.1"),
    ],
)
def test_only_the_value_that_changes_nothing_is_accepted(context, flag, idle, meant, tmp_path):
    launch = f"{LAUNCH} {context}"
    assert config_of(tmp_path, f"{launch} {flag} {idle}") == config_of(tmp_path, launch)
    assert "[unsupported-flag]" in refusal(tmp_path, f"{launch} {flag} {meant}")


@pytest.mark.parametrize(
    ("context", "flags"),
    [
        ("", "--window-size 31,0"),
        ("", "--window-size '(-1, 0)'"),
        ("", "--window-size 8,0 --window-attn-skip-freq 1"),
        ("", "--no-rope-freq '[0]*4'"),
        (MOE, "--moe-layer-freq '([1]*1+[1])*2'"),
    ],
)
def test_a_pattern_that_changes_no_layer_gives_the_same_run(context, flags, tmp_path):
    assert config_of(tmp_path, f"{LAUNCH} {context} {flags}") == config_of(tmp_path, f"{LAUNCH} {context}")


@pytest.mark.parametrize(
    ("flags", "context"),
    [("--apply-wd-to-qk-layernorm", "--qk-layernorm"), ("--valid-data-path /v", "--eval-iters 1")],
)
def test_a_flag_that_has_nothing_to_act_on_is_accepted(flags, context, tmp_path):
    launch = f"{LAUNCH} --eval-iters 0"
    assert config_of(tmp_path, f"{launch} {flags}") == config_of(tmp_path, launch)
    assert "[unsupported-flag]" in refusal(tmp_path, f"{launch} {flags} {context}")


def test_other_spellings_and_idle_flags_give_the_same_run(tmp_path):
    script = LAUNCH.replace("--num-layers ", "--encoder-num-layers=").replace("--seq-", "--encoder-seq-")
    script = script.replace("--global-batch-size ", "--step-batch-size-schedule 0:")
    script += " --disable-align-grad-reduce --no-tp-comm-bulk-wgrad --disable-tp-comm-bulk-dgrad"
    script += " --sgd-momentum 0.5 --kv-lora-rank=32 --high-priority-stream-groups dp tp"
    assert config_of(tmp_path, script) == config_of(tmp_path, LAUNCH)
    assert "[unknown-flag]" in refusal(tmp_path, f"{LAUNCH} --num-attention 4")


def test_null_tokenizers_end_token(tmp_path):
    config = config_of(tmp_path, f"{LAUNCH} --eod-mask-loss --null-tokenizer-eod-id 3")
    assert config["data"]["documents"]["end_token"] == 3
