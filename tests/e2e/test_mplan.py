"""mplan as its users run it, and its plans against Megatron-LM's values."""

import json
import os
import re
import shlex
import subprocess

import pytest

from support.product import BIN, MEGATRON, ROOT, TINY_LLAMA, compile_plan, explain, run, sets, write_config


def reference(name, section="cases"):
    return json.loads((MEGATRON / name).read_text())[section]


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def mplan(*arguments, **options):
    return run("mplan", *arguments, **options)


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path, TINY_LLAMA)


# Against Megatron-LM


@by_name([case for case in reference("rank_groups.json") if "refused" not in case])
def test_groups(case, config):
    layout = case["config"]
    settings = {
        "model.layers": 6,
        "model.heads": 12,
        "model.hidden": 48,
        "model.seq_length": 48,
        "model.tie_embeddings": True,
        "train.global_batch": 2 * case["dp"],
        "cluster.gpus_per_node": layout["world_size"],
        "parallel.tensor": layout["tp"],
        "parallel.context": layout["cp"],
        "parallel.pipeline": layout["pp"],
        "parallel.order": layout["order"],
        "parallel.context_inner": (layout["hierarchical_cp"] or [1])[0],
        "parallel.optimizer_instances": layout["optimizer_instances"],
    }
    expected = {name: case["groups"][name] for name in ("tp", "cp", "dp", "dp_cp", "pp", "etp", "ep", "edp")}
    has_experts = layout["ep"] > 1 or layout["etp"] is not None
    if has_experts:
        settings |= {
            "model.moe.experts": 2 * layout["ep"],
            "parallel.expert": layout["ep"],
            "parallel.expert_tensor": layout["etp"],
        }
    if layout["pp"] > 1:
        expected["embedding"] = case["groups"]["embedding"]
    if layout["hierarchical_cp"]:
        expected["cp_inner"], expected["cp_outer"] = case["hierarchical_cp_groups"]
    if layout["optimizer_instances"] > 1:
        instances = case["optimizer_instance_groups"]
        expected["optimizer_shard"] = instances["intra_dp_cp"]
        expected["optimizer_replica"] = instances["inter_edp"]
        if has_experts:
            expected["expert_optimizer_shard"] = instances["intra_edp"]
            expected["expert_optimizer_replica"] = instances["inter_edp"]
            # Megatron-LM has no such groups of its own for the dense weights.
            pieces = len(instances["intra_dp_cp"][0])
            expected["optimizer_replica"] = sorted(
                group[i::pieces] for group in expected["dp_cp"] for i in range(pieces)
            )
    report = explain(config, *sets(settings))
    assert {name: sorted(groups) for name, groups in report["groups"].items()} == expected
    assert (report["world_size"], report["data_parallel"]) == (layout["world_size"], case["dp"])


@by_name(reference("pipeline_order.json"))
def test_pipeline_order(case, config):
    layout = case["config"]
    settings = {
        "model.layers": layout["num_layers"],
        "train.micro_batch": 1,
        "train.global_batch": layout["microbatches"],
        "cluster.gpus_per_node": layout["pp"],
        "parallel.pipeline": layout["pp"],
        "parallel.schedule": layout["schedule"],
        "parallel.virtual_stages": layout["chunks"],
        "parallel.micro_batch_group": layout["group_size"],
    }
    if "refused" in case:
        assert "[micro-batch-count]" in mplan("explain", config, *sets(settings), status=1).stderr
        return
    report = explain(config, *sets(settings))
    assert report["pipeline"] == [rank["ops"] for rank in case["ranks"]]
    assert report["layers"] == [rank["layers"] for rank in case["ranks"]]


@by_name(reference("model_counts.json", "huggingface"))
def test_presets_have_the_published_size(case):
    assert explain(case["name"].replace("_", "-"))["parameters"] == case["parameters"]


@by_name([case for case in reference("model_counts.json", "megatron") if case["config"]["experts"] is None])
def test_parameters_and_flops(case, tmp_path):
    model = case["config"]
    learned = model["position_embedding"] != "rope"
    settings = {
        "model.layers": model["num_layers"],
        "model.hidden": model["hidden_size"],
        "model.heads": model["heads"],
        "model.kv_heads": model["kv_heads"],
        "model.ffn_hidden": model["ffn_hidden_size"],
        # Megatron-LM counts its padding, and we do not.
        "model.vocab": model["padded_vocab_size"],
        "model.seq_length": model["seq_length"],
        "model.activation": "swiglu" if model["swiglu"] else "gelu_tanh",
        "model.norm": model["normalization"],
        "model.bias": model["linear_bias"],
        "model.qkv_bias": model["qkv_bias"],
        "model.position": "learned" if learned else "rope",
        "model.max_positions": model["max_positions"] if learned else None,
        "model.tie_embeddings": model["tied"],
        "cluster.gpus_per_node": case["world_size"],
        "parallel.tensor": model["tp"],
        "parallel.pipeline": model["pp"],
        "train.steps": 1,
        "train.global_batch": model["global_batch_size"],
    }
    report = explain(write_config(tmp_path, settings))
    assert report["parameters"] == case["parameters"]
    flops = report["flops_per_token"] * model["seq_length"] * model["global_batch_size"]
    assert flops == pytest.approx(case["flops_per_iteration"], rel=1e-12)


# Pipelines


def bubble(ranks, micro_batches, **parallel):
    """Idle time, in micro-batches' work. With next to no vocabulary, all stages cost the same."""
    # The first micro-batch would otherwise be cheaper, as it does not read the gradients.
    free_memory = {"cluster.gpu_memory_gb_per_s": 1e6}

    def seconds(batch):
        settings = {"model.layers": 48, "model.vocab": 8, "cluster.nodes": 1, "cluster.gpus_per_node": ranks}
        settings |= {f"parallel.{key}": value for key, value in parallel.items()}
        settings |= {"parallel.pipeline": ranks, "train.global_batch": batch}
        report = explain("llama2-7b", *sets(settings | free_memory | {"cluster.nvlink_gb_per_s": 1e6}))
        return report["step_seconds"] - report["time"]["communication_seconds"]

    alone = {"model.layers": 48 // ranks, "model.vocab": 8, "cluster.nodes": 1, "cluster.gpus_per_node": 1}
    one, two = (
        explain("llama2-7b", *sets(alone | free_memory | {"train.global_batch": n}))["step_seconds"]
        for n in (1, 2)
    )
    work, update = two - one, 2 * one - two
    return (seconds(micro_batches) - update) / work - micro_batches


@pytest.mark.parametrize(
    ("ranks", "micro_batches", "chunks"),
    [(2, 8, 1), (4, 2, 1), (8, 16, 1), (2, 8, 3), (4, 4, 2), (4, 16, 3), (8, 16, 2)],
)
def test_the_bubble_is_what_theory_says(ranks, micro_batches, chunks):
    assert bubble(ranks, micro_batches, virtual_stages=chunks) == pytest.approx(
        (ranks - 1) / chunks, rel=0.02
    )


@pytest.mark.parametrize(("ranks", "micro_batches", "group"), [(2, 11, 3), (4, 16, 8), (4, 12, 6)])
def test_longer_groups_leave_the_bubble_as_it_is(ranks, micro_batches, group):
    idle = bubble(ranks, micro_batches, virtual_stages=2, micro_batch_group=group)
    assert idle == pytest.approx((ranks - 1) / 2, rel=0.02)


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 8), (4, 8), (8, 16)])
def test_zero_bubble_halves_the_bubble(ranks, micro_batches):
    """ZB-H1 idles for (F + B - W) / (F + B + W) of it, and W is over a quarter of this model's work."""
    assert (ranks - 1) / 3 < bubble(ranks, micro_batches, schedule="zero-bubble") < (ranks - 1) / 2


# Commands


def test_compile_writes_a_plan_that_the_other_commands_take(config, tmp_path):
    result = mplan("compile", config, cwd=tmp_path)
    assert "run: 24,032 parameters" in result.stdout
    assert result.stdout.endswith("plan    plan.pb, verified\n")
    assert result.stderr == ""
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plan.pb", "run.toml"]
    plan = tmp_path / "plan.pb"
    assert mplan("verify", plan).stdout.startswith(f"{plan}: verified")
    for command in (["explain"], ["explain", "--json"], ["dump"]):
        assert mplan(*command, plan).stdout == mplan(*command, config).stdout != ""


def test_the_same_input_gives_the_same_bytes(tmp_path):
    settings = TINY_LLAMA | {
        "model.layers": 4,
        "model.tie_embeddings": True,
        "cluster.gpus_per_node": 16,
        "parallel.tensor": 2,
        "parallel.context": 2,
        "parallel.pipeline": 2,
        "parallel.virtual_stages": 2,
        "train.global_batch": 16,
        "train.eval_steps": 1,
    }
    plans = [
        compile_plan(tmp_path / "a", settings),
        compile_plan(tmp_path / "b/c", dict(reversed(settings.items()))),
    ]
    assert plans[0].read_bytes() == plans[1].read_bytes()


@pytest.mark.parametrize("name", ["größe 1.toml", os.fsdecode(b"gr\xf6\xdfe.toml")], ids=["utf-8", "latin-1"])
def test_a_config_may_have_any_name(config, name):
    renamed = config.rename(config.with_name(name))
    assert mplan("compile", renamed, "-o", config.with_name("plan.pb"), errors="replace").stderr == ""
    mplan("verify", config.with_name("plan.pb"))


def test_a_refused_config_leaves_the_old_plan(tmp_path):
    plan = compile_plan(tmp_path, TINY_LLAMA)
    before = plan.read_bytes()
    result = mplan("compile", tmp_path / "run.toml", "-o", plan, "--set", "model.heads=5", status=1)
    assert result.stdout == ""
    assert "[uneven-split]" in result.stderr
    assert plan.read_bytes() == before


@pytest.mark.parametrize("output", ["-", "/dev/stdout"])
def test_a_plan_can_be_piped(tmp_path, output):
    plan = compile_plan(tmp_path, TINY_LLAMA)
    command = [BIN / "mplan", "compile", "run.toml", "-o", output]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert result.stdout == plan.read_bytes()
    assert b"verified" in result.stderr


def test_compile_does_not_overwrite_a_config(config):
    before = config.read_text()
    assert "would overwrite a config" in mplan("compile", config, "-o", config, status=1).stderr
    assert config.read_text() == before


@pytest.mark.parametrize(("output", "cause"), [("missing/plan.pb", "No such file"), (".", "Is a directory")])
def test_an_output_that_cannot_be_written(config, tmp_path, output, cause):
    result = mplan("compile", config, "-o", output, cwd=tmp_path, status=1)
    assert f"cannot write {output}: {cause}" in result.stderr
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize("command", ["verify", "explain", "dump"])
def test_a_bad_plan_is_refused_by_name(tmp_path, command):
    good = compile_plan(tmp_path, TINY_LLAMA).read_bytes()
    for name, content, words in [
        ("cut.pb", good[:-1], "cut.pb is truncated or altered"),
        ("altered.pb", good.replace(b"layers.1", b"layers.2"), "altered.pb is truncated or altered"),
        ("empty.pb", b"", "empty.pb is not a plan"),
        ("text.pb", b"[model]\n", "text.pb is not a plan"),
        ("missing.pb", None, "cannot read missing.pb: No such file"),
    ]:
        if content is not None:
            (tmp_path / name).write_bytes(content)
        result = mplan(command, name, cwd=tmp_path, status=1)
        assert result.stderr.startswith(f"mplan: error: {words}")
        assert result.stdout == ""


def test_a_plan_is_not_a_config(tmp_path):
    plan = compile_plan(tmp_path, TINY_LLAMA)
    assert "--set cannot change" in mplan("explain", plan, "--set", "train.steps=1", status=1).stderr
    assert "--after needs its config" in mplan("dump", plan, "--after", "fuse", status=1).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "compil demo",
        "compile",
        "compile demo --sett a=1",
        "check",
        "check demo --format xml",
        "dump demo --after nothing",
        "verify a.pb b.pb",
    ],
)
def test_a_wrong_command_line(arguments, tmp_path):
    result = mplan(*arguments.split(), cwd=tmp_path, status=2)
    assert result.stdout == ""
    assert "--help" in result.stderr


def test_a_misspelt_command_is_named():
    error = mplan("compil", "demo", status=2).stderr
    assert error.startswith("`compil` is not a command; the commands are compile, check, ")


def test_help_lists_the_commands():
    listed = re.findall(r"^  ([a-z]+)  ", mplan("--help").stdout, re.MULTILINE)
    assert {"compile", "check", "explain", "verify", "dump", "presets"} <= set(listed)


def test_presets():
    names = re.findall(r"^  (\S+)", mplan("presets").stdout, re.MULTILINE)
    assert sorted(names) == sorted(path.stem for path in (ROOT / "presets").rglob("*.toml"))
    assert mplan("presets", "llama2-7b").stdout == (ROOT / "presets/llama2-7b.toml").read_text()
    assert "no preset or cluster profile `llama9`" in mplan("presets", "llama9", status=1).stderr


def test_every_preset_fits_and_warns_only_of_its_random_tokens():
    names = [path.stem for path in (ROOT / "presets").glob("*.toml")]
    result = mplan("check", *names)
    assert re.findall(r"^(\S+): ok", result.stdout, re.MULTILINE) == names
    assert set(re.findall(r"\[([\w-]+)\]$", result.stderr, re.MULTILINE)) == {"trial"}


@pytest.fixture
def check(tmp_path):
    """Checks a good config, a misspelt one and another good one."""
    write_config(tmp_path, TINY_LLAMA)
    (tmp_path / "bad, 100%.toml").write_text('extends = "run.toml"\n[train]\nsead = 1\n')

    def check(*arguments):
        result = mplan("check", "run.toml", "bad, 100%.toml", "demo", *arguments, cwd=tmp_path, status=1)
        assert len(list(tmp_path.iterdir())) == 2
        return result

    return check


def test_check_as_text(check):
    result = check()
    assert re.findall(r"^(\S+): ok, [\d,]+ parameters", result.stdout, re.MULTILINE) == ["run.toml", "demo"]
    assert result.stderr.startswith("bad, 100%.toml:3:1: error: ")


def test_check_as_json(check):
    result = check("--format", "json")
    good, bad, preset = json.loads(result.stdout)
    assert good == {"config": "run.toml", "ok": True, "diagnostics": []}
    assert (bad["ok"], preset["ok"], result.stderr) == (False, True, "")
    (fault,) = bad["diagnostics"]
    place = [fault[field] for field in ("severity", "code", "file", "line", "column")]
    assert place == ["error", "unknown-key", "bad, 100%.toml", 3, 1]
    assert "seed" in fault["hints"][0]


def test_check_says_that_a_model_could_not_be_exported(config):
    odd = sets({"model.attention_sinks": True})
    assert (
        "note: this model cannot be exported" in mplan("check", config, *odd, "--warnings-as-errors").stderr
    )
    (report,) = json.loads(mplan("check", config, *odd, "--format", "json").stdout)
    assert "`model.attention_sinks`" in report["export_refusal"]


def test_check_as_github_annotations(check):
    (line,) = check("--format", "github").stdout.splitlines()
    assert re.fullmatch(
        r"::error file=bad%2C 100%25.toml,line=3,col=1,title=unknown-key::.*%0Ahelp: .*seed.*", line
    )


def test_a_tensor_group_across_nodes_gets_a_warning(config, tmp_path):
    layout = {"cluster.nodes": 2, "cluster.gpus_per_node": 2}
    assert mplan("check", config, *sets(layout | {"parallel.tensor": 2})).stderr == ""
    result = mplan("compile", config, *sets(layout | {"parallel.tensor": 4}), cwd=tmp_path)
    assert re.search(r"warning: .*\[tensor-across-nodes\]", result.stderr)
    assert (tmp_path / "plan.pb").exists()


# Memory

TOO_LARGE = {
    "activations": ("llama2-7b", {"train.micro_batch": 8}),
    "optimizer": ("llama2-7b", {"parallel.distributed_optimizer": False}),
    "70B on two GPUs": (
        "llama2-70b",
        {"cluster.nodes": 1, "cluster.gpus_per_node": 2, "parallel.tensor": 2, "parallel.pipeline": 1},
    ),
    "interleaved": ("llama2-70b", {"cluster.profile": "aws-p4d", "parallel.virtual_stages": 4}),
    "listed stages": ("llama2-70b", {"cluster.profile": "aws-p4d", "parallel.stage_layers": [5, 5, 10, 60]}),
}


@pytest.mark.parametrize(("preset", "settings"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_config_that_does_not_fit(preset, settings, tmp_path):
    arguments = [preset, *sets(settings)]
    refusal = mplan("compile", *arguments, cwd=tmp_path, status=1).stderr
    assert list(tmp_path.iterdir()) == []
    assert re.search(
        r"error: the run needs [\d.]+ .iB on a GPU that has [\d.]+ GiB \[out-of-memory\]", refusal
    )
    assert re.search(r"iB weights, .*iB gradients, .*iB optimizer, .*iB activations", refusal)
    changes = re.findall(r"help: `(--set .*)` fits, in (\S+ .iB)", refusal)
    assert changes, refusal
    for change, size in changes:
        assert f"{size} on the fullest GPU" in mplan("check", *arguments, *shlex.split(change)).stdout

    assert "DOES NOT FIT" in mplan("explain", *arguments).stdout
    memory = explain(*arguments)["memory"]
    assert not memory["fits"]
    assert memory["arena_bytes"] + memory["reserve_bytes"] > memory["device_bytes"]


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_full_recomputation_saves_most_of_the_activations(schedule):
    none, full = (
        explain("llama2-70b", *sets({"parallel.schedule": schedule, "train.recompute": recompute}))["memory"]
        for recompute in ("none", "full")
    )
    assert full["activation_bytes"] < none["activation_bytes"] / 4


def test_auto_recomputes_as_little_as_fits(tmp_path):
    def choice(gib, recompute="auto"):
        settings = {"model.layers": 8, "train.micro_batch": 4, "train.recompute": recompute}
        arguments = ["llama2-7b", *sets(settings | {"cluster.gpu_memory_gib": gib})]
        memory = explain(*arguments)["memory"]
        words = re.search("recomputation (.*)", mplan("explain", *arguments).stdout)[1]
        return words, (memory["arena_bytes"] + memory["reserve_bytes"]) / 2**30, memory["fits"]

    # Each GPU leaves just less than 1 GiB beside the choice before, so every step must show up, in order.
    steps = []
    words, gib, fits = choice(1000)
    while not steps or gib < steps[-1][1]:
        steps.append((words, gib))
        assert fits
        assert choice(gib + 1 + 1e-6) == (words, gib, True)
        words, gib, fits = choice(gib + 1 - 1e-6)
    assert words == "full"
    assert steps[:2] == [choice(1000, "none")[:2], choice(1000, "selective")[:2]]
    layers = [int(re.search(r"first (\d+) layer", words)[1]) for words, _ in steps[2:] if words != "full"]
    assert layers == list(range(1, len(layers) + 1))
    assert len(layers) >= 7
    assert gib <= choice(1000, "full")[1]


def test_presets_with_experts():
    four_nodes = reference("model_counts.json", "fastmoe")[0]
    shape = four_nodes["config"]
    padding = (shape["padded_vocab_size"] - shape["vocab_size"]) * shape["hidden_size"]
    assert explain("fastmoe-16e")["parameters"] == four_nodes["parameters"] - padding == 51_743_325_184
    assert explain("mixtral-8x7b")["parameters"] == 46_702_792_704
    assert (
        "experts 128 in each of 24 layers"
        in mplan("explain", "fastmoe-16e", "--set", "cluster.nodes=1").stdout
    )


def test_attention_without_cudnn_counts_its_scores(config):
    def reserve(precision):
        return explain(config, *sets({"train.precision": precision, "model.seq_length": 8192}))["memory"][
            "reserve_bytes"
        ]

    scores = 2 * 4 * 8192**2 * 4
    assert reserve("fp32") - reserve("bf16") == 7 * scores


def test_no_hint_for_a_model_that_does_not_fit_changes_the_model():
    larger = ["fastmoe-16e", "--set", "model.moe.experts_per_rank=24"]
    hints = json.loads(run("mplan", "check", *larger, "--format=json", status=1).stdout)[0]["diagnostics"][0][
        "hints"
    ]
    for change in re.findall("`(--set .*)` fits", "\n".join(hints)):
        assert explain(*larger, *change.split())["parameters"] == explain(*larger)["parameters"]
    assert not any("parallel.pipeline" in hint for hint in hints)


def test_the_experts_fallback_is_in_the_reserve():
    fast, slow = (
        explain("mixtral-8x7b", f"--set=model.ffn_hidden={width}")["memory"] for width in (14336, 14340)
    )
    assert slow["reserve_bytes"] - fast["reserve_bytes"] > 2**30


@pytest.mark.parametrize(("mean", "window"), [(100, None), (1170, None), (1170, 500), (10**6, None)])
def test_flops_count_the_keys_that_documents_of_a_mean_length_see(mean, window):
    length, layers, heads, size = 8192, 32, 32, 128
    settings = {"data.documents.end_token": 1, "data.documents.reset_attention": True}
    if window:
        settings["model.window"] = window

    def seen(chance):
        """A key at some distance is seen if none of the tokens between ends a document."""
        return sum((1 - distance / length) * (1 - chance) ** distance for distance in range(window or length))

    whole = explain("llama3-8b", *sets(settings))
    packed = explain("llama3-8b", *sets(settings | {"data.documents.mean_length": mean}))
    saved = 12 * layers * heads * size * (seen(0) - seen(1 / mean))
    assert whole["flops_per_token"] - packed["flops_per_token"] == pytest.approx(saved, rel=2e-3)
    assert packed["step_seconds"] < whole["step_seconds"]


@pytest.mark.parametrize("preset", ["deepseek-v3", "gpt-oss-20b", "olmo3-32b", "qwen3.5-35b-a3b"])
@pytest.mark.parametrize("packed", [False, True])
def test_todays_models_have_no_fallback(preset, packed):
    documents = {"data.documents.end_token": 1, "data.documents.reset_attention": True}
    assert explain(preset, *sets(documents if packed else {}))["fallbacks"] == []


def test_a_prediction_says_when_it_lacks_the_documents_length():
    packed = ["llama3-8b", *sets({"data.documents.end_token": 1, "data.documents.reset_attention": True})]
    assert "mean_length" in mplan("explain", *packed).stdout
    assert "mean_length" not in mplan("explain", *packed, "--set=data.documents.mean_length=900").stdout
    assert "mean_length" not in mplan("explain", "llama3-8b").stdout


def test_fsdp_is_named_where_it_shards_and_warned_of_where_it_does_not():
    fsdp = ["llama3-8b", "--set=parallel.fsdp=true"]
    assert "with FSDP" in mplan("explain", *fsdp).stdout
    idle = mplan("explain", *fsdp, "--set=parallel.optimizer_instances=8")
    assert "with FSDP" not in idle.stdout
    assert "[no-effect]" in idle.stderr
