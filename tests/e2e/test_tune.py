"""`mplan tune`, against searches that know nothing of its shortcuts."""

import itertools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.importing import assert_holds
from support.product import BIN, explain, run, sets, write_config

SMALL = {
    "model.layers": 4,
    "model.hidden": 2048,
    "model.heads": 16,
    "model.ffn_hidden": 5632,
    "model.vocab": 8192,
    "model.seq_length": 4096,
    "cluster.nodes": 2,
    "cluster.gpus_per_node": 2,
    "train.steps": 10,
    "train.global_batch": 4,
}
SMALL_MEMORY = {
    "optimizer.state_precision": "bf16",
    "optimizer.gradient_precision": "bf16",
    "optimizer.master_weights": False,
}

# The network is far faster than its rate says for small buckets, and slower for large ones.
MEASURED = {
    "cluster.network_gbit_per_s": 25,
    "cluster.measured.kernels": [
        "gemm bf16 transpose_b 1 4096 4096 2048 67108864 90",
        "gemm bf16 transpose_b 1 1024 1024 2048 10485760 40",
    ],
    "cluster.measured.collectives": [
        f"{kind} 2 2 {size}"
        for kind in ("all_gather", "reduce_scatter")
        for size in ("100000000 2000", "1000000000 400000")
    ],
}


# So that no result depends on the machine's load.
UNLIMITED = "--time-limit=0"
NO_OFFLOAD = "--pin=optimizer.offload,train.offload_activations"


def tune(config, *arguments, folder):
    result = run("mplan", "tune", config, UNLIMITED, *arguments, "-o", folder / "best.toml")
    warnings = run("mplan", "check", folder / "best.toml").stderr
    assert warnings.count("warning: ") == result.stderr.count("warning: ")
    return result.stdout, explain(folder / "best.toml")


def spare_bytes(memory):
    return memory["device_bytes"] - memory["arena_bytes"] - memory["reserve_bytes"]


def every_layout():
    schedules = [("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("zb-v", 2)]
    for tensor, context, pipeline, micro_batch in itertools.product([1, 2, 4], repeat=4):
        if tensor * context * pipeline not in range(micro_batch, 5):
            continue
        for (schedule, chunks), overlap, fsdp, recompute in itertools.product(
            schedules[: {1: 1, 2: 4, 4: 2}[pipeline]],
            {False, tensor > 1},
            {False, pipeline < 4},
            ["none", "selective", "auto", "full"],
        ):
            parallel = {"tensor": tensor, "context": context, "pipeline": pipeline, "schedule": schedule}
            parallel |= {"virtual_stages": chunks, "tensor_overlap": overlap, "fsdp": fsdp}
            yield {f"parallel.{key}": value for key, value in parallel.items()} | {
                "train.micro_batch": micro_batch,
                "train.recompute": recompute,
            }


def explain_each(config, layouts):
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(
            lambda each: run("mplan", "explain", "--json", config, *sets(each), status=None), layouts
        )
    return [json.loads(result.stdout) for result in results if result.returncode == 0]


def assert_wins_exhaustive_search(folder, settings, layouts):
    layouts = list(layouts)
    config = write_config(folder, settings)
    reports = explain_each(config, layouts)
    if "cluster.gpu_memory_gib" in settings:
        reports += explain_each(config, [each | {"optimizer.offload": True} for each in layouts])
    fitting = [report for report in reports if spare_bytes(report["memory"]) >= 2**30]
    assert len(reports) > 150
    assert (len(fitting) < len(reports)) == ("cluster.gpu_memory_gib" in settings)
    run("mplan", "tune", config, UNLIMITED, "--top", 1, "-o", folder / "best.toml")
    assert explain(folder / "best.toml")["step_seconds"] == min(each["step_seconds"] for each in fitting)


@pytest.mark.parametrize(
    "hardware",
    [
        {},
        {"cluster.network_gbit_per_s": 25},
        {"cluster.gpu_memory_gib": 5.5},
        SMALL_MEMORY | {"cluster.network_gbit_per_s": 50},
        MEASURED,
        {"train.precision": "fp8", "cluster.network_gbit_per_s": 100},
        {"train.precision": "fp8", "cluster.gpu_memory_gib": 5.5, "train.global_batch": 16},
        {"parallel.optimizer_instances": 2, "parallel.fsdp": True, "cluster.network_gbit_per_s": 100},
    ],
    ids=[
        "roomy",
        "slow network",
        "little memory",
        "bf16 gradients",
        "measured",
        "fp8",
        "tight fp8",
        "instances",
    ],
)
def test_the_winner_is_that_of_an_exhaustive_search(hardware, tmp_path):
    assert_wins_exhaustive_search(tmp_path, SMALL | hardware, every_layout())


@pytest.mark.parametrize("hardware", [{}, {"cluster.network_gbit_per_s": 25, "cluster.gpu_memory_gib": 7}])
def test_so_it_is_where_all_layers_differ(hardware, tmp_path):
    mixed = {
        "model.window": 256,
        "model.layer_types": ["sliding_attention", "sliding_attention", "full_attention", "full_attention"],
        "model.ffn_hidden": 2816,
        "model.moe.experts": 2,
        "model.moe.every": 2,
        "model.moe.dense_ffn_hidden": 1024,
        "model.moe.shared_ffn_hidden": 5632,
        "model.moe.shared_gate": True,
    }
    layouts = (
        layout | {"parallel.expert": expert, "parallel.expert_tensor": expert_tensor}
        for layout in every_layout()
        for expert, expert_tensor in itertools.product([1, 2], {1, layout["parallel.tensor"]})
        if expert * expert_tensor * layout["parallel.pipeline"] <= 4
    )
    assert_wins_exhaustive_search(tmp_path, SMALL | mixed | hardware, layouts)


def test_so_it_is_with_mla_gated_delta_net_and_prediction(tmp_path):
    hybrid = {
        "model.layer_types": ["linear_attention", "full_attention"],
        "model.head_size": 192,
        "model.mla.kv_rank": 512,
        "model.mtp.layers": 1,
    }
    assert_wins_exhaustive_search(tmp_path, SMALL | hybrid, every_layout())


@pytest.mark.parametrize(
    "pinned",
    [
        {"parallel.tensor": 2, "train.micro_batch": 2},
        {"parallel.pipeline": 2, "parallel.schedule": "zero-bubble"},
        {"train.recompute": "full"},
        {"parallel.fsdp": True, "parallel.tensor": 1},
        {"train.recompute": "selective", "parallel.context": 2},
    ],
    ids=",".join,
)
def test_the_winner_is_the_best_of_those_with_the_pinned_keys(pinned, tmp_path):
    config = write_config(tmp_path, SMALL)
    reports = explain_each(config, (each for each in every_layout() if pinned.items() <= each.items()))
    _, best = tune(config, *sets(pinned), "--pin", ",".join(pinned), folder=tmp_path)
    assert_holds(best["config"], pinned)
    assert best["step_seconds"] == min(each["step_seconds"] for each in reports)


def test_fsdp_is_chosen_where_it_spares_a_split_and_dropped_where_it_costs(tmp_path):
    arguments = ["llama2-13b", "--set=cluster.nodes=1", "--set=train.global_batch=64"]
    arguments += ['--set=data.paths=["text"]', "--set=checkpoint.dir=saves"]
    text, winner = tune(*arguments, folder=tmp_path)
    assert winner["config"]["parallel"]["fsdp"]
    assert "FSDP" in text.splitlines()[3]
    assert (
        winner["step_seconds"] < tune(*arguments, "--pin=parallel.fsdp", folder=tmp_path)[1]["step_seconds"]
    )
    slow = SMALL | {"parallel.fsdp": True, "cluster.network_gbit_per_s": 25, "train.global_batch": 64}
    assert not tune(write_config(tmp_path, slow), folder=tmp_path)[1]["config"]["parallel"].get("fsdp")


@pytest.mark.parametrize(("gib", "options"), [(6.3, 1), (5.5, 2), (4.8, 3)])
def test_small_memory_options_are_only_suggested(gib, options, tmp_path):
    one_gpu = {"cluster.nodes": 1, "cluster.gpus_per_node": 1, "cluster.gpu_memory_gib": gib}
    config = write_config(tmp_path, SMALL | one_gpu)
    refusal = run(
        "mplan", "tune", config, UNLIMITED, NO_OFFLOAD, "-o", tmp_path / "best.toml", status=1
    ).stderr
    assert not (tmp_path / "best.toml").exists()
    suggested = re.search("a layout fits with `(.*)`, which changes the numerics", refusal)[1].split()
    assert suggested.count("--set") == options
    run("mplan", "tune", config, UNLIMITED, NO_OFFLOAD, *suggested)
    run("mplan", "tune", config, UNLIMITED, NO_OFFLOAD, *suggested[:-2], status=1)


def test_offload_is_chosen_and_offered_where_nothing_else_fits(tmp_path):
    one_gpu = {"cluster.nodes": 1, "cluster.gpus_per_node": 1, "cluster.gpu_memory_gib": 6.3}
    config = write_config(tmp_path, SMALL | one_gpu | {"cluster.gpu_memory_gib": 5.9})
    offer = "`--set optimizer.offload=true` fits, in .* GiB and .* GiB of each node's host memory"
    assert re.search(offer, run("mplan", "check", config, status=1).stderr)
    assert "optimizer.offload" not in run("mplan", "check", config, "--set=job.memory_gib=1", status=1).stderr
    assert tune(config, folder=tmp_path)[1]["config"]["optimizer"]["offload"]
    long = one_gpu | {
        "model.layers": 40,
        "model.hidden": 256,
        "model.ffn_hidden": 512,
        "model.seq_length": 2**17,
    }
    config = write_config(tmp_path, SMALL | long)
    assert "`--set train.offload_activations=true" in run("mplan", "check", config, status=1).stderr
    assert tune(config, folder=tmp_path)[1]["config"]["train"]["offload_activations"]


PACKED = {"data.documents.end_token": 1, "data.documents.reset_attention": True}


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("train.micro_batch", {"train.micro_batch": 32, "train.global_batch": 128}),
        ("parallel.context", PACKED | {"parallel.context": 2, "parallel.context_inner": 2}),
        (
            "parallel.expert_tensor",
            {"model.moe.experts": 2, "parallel.expert_tensor": 2},
        ),
    ],
)
def test_a_pinned_value_is_searched_though_it_is_unusual(key, settings, tmp_path):
    output, best = tune(write_config(tmp_path, SMALL | settings), "--pin", key, folder=tmp_path)
    assert int(re.search(r"of which (\d+) had to be compiled", output)[1]) > 0
    assert_holds(best["config"], {name: value for name, value in settings.items() if name.startswith(key)})


def test_a_key_that_is_not_searched_cannot_be_pinned():
    assert "parallel.tensor," in run("mplan", "tune", "demo", "--pin", "train.seed", status=2).stderr


@pytest.mark.parametrize("fewest", [[], ["--fewest-nodes"]])
def test_without_time_the_best_so_far_is_the_configs_own(fewest):
    hurried = ["mplan", "tune", "llama2-70b", "--time-limit=1e-9", *fewest]
    result = run(*hurried)
    assert "the config's own layout" in result.stdout
    assert "fewest" not in result.stdout
    assert "the best found in 1e-09 s" in result.stderr
    assert "no layout that fits was found in" in run(*hurried, "--set=train.micro_batch=8", status=1).stderr


def test_a_terminal_shows_the_progress_and_is_left_clean(tmp_path):
    ours, theirs = os.openpty()
    command = [BIN / "mplan", "tune", write_config(tmp_path, SMALL), UNLIMITED]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"searching: " in shown
    assert shown.endswith(b"\r\x1b[K")


def test_the_winner_on_1024_gpus_keeps_the_run_and_beats_the_preset(tmp_path):
    arguments = ["llama2-70b", "--set", "cluster.nodes=128", "--set", 'data.paths=["a \\"b\\"", "${C}/é"]']
    arguments += ["--set", "checkpoint.dir=saves"]
    preset = explain(*arguments)
    text, winner = tune(*arguments, folder=tmp_path)
    assert winner["step_seconds"] <= preset["step_seconds"]
    for table in ("model", "cluster", "optimizer", "data"):
        assert winner["config"][table] == preset["config"][table]
    assert winner["config"]["train"]["global_batch"] == 2048
    assert re.findall(r"^(\d|now) ", text, re.MULTILINE) == [*"12345", "now"]
    assert f"{winner['tokens_per_s']:,.0f}" in text.splitlines()[3]
    assert "slower: " in text


def test_the_printed_overrides_give_the_winner(tmp_path):
    config = write_config(tmp_path, SMALL | {"parallel.pipeline": 2, "parallel.stage_layers": [1, 3]})
    overrides = run("mplan", "tune", config).stdout.splitlines()[-1].split()
    assert explain(config, *overrides)["step_seconds"] == tune(config, folder=tmp_path)[1]["step_seconds"]


def test_experts_counted_by_rank_stay_as_many(tmp_path):
    config = write_config(
        tmp_path, SMALL | {"model.moe.experts_per_rank": 2, "cluster.network_gbit_per_s": 10}
    )
    before, (_, winner) = explain(config), tune(config, folder=tmp_path)
    assert winner["config"]["parallel"]["expert"] != before["config"]["parallel"]["expert"]
    assert winner["config"]["model"] == before["config"]["model"]
    text, smallest = tune(config, "--fewest-nodes", NO_OFFLOAD, folder=tmp_path)
    assert "  on 2 nodes\n" in text
    assert (smallest["world_size"], smallest["parameters"]) == (2, before["parameters"])


def test_a_batch_that_was_rounded_down_stays_so(tmp_path):
    config = write_config(tmp_path, SMALL | {"train.global_batch": 7, "train.round_batch_down": True})
    _, winner = tune(config, folder=tmp_path)
    assert winner["tokens_per_s"] * winner["step_seconds"] == pytest.approx(4 * 4096)


def test_a_ramp_up_that_was_rounded_down_stays_so(tmp_path):
    ramp = {"train.ramp_up.start": 6, "train.ramp_up.increment": 2, "train.ramp_up.samples": 24}
    # The slow network favours fewer replicas, which could share 6 samples where the config's four run 4.
    settings = {"train.global_batch": 8, "train.round_batch_down": True, "cluster.network_gbit_per_s": 10}
    config = write_config(tmp_path, SMALL | ramp | settings)
    tune(config, folder=tmp_path)
    before, after = (run("mplan", "explain", each).stdout for each in (config, tmp_path / "best.toml"))
    assert "229,376 tokens in all" in before
    assert "229,376 tokens in all" in after


def test_a_winning_config_keeps_the_experts_that_it_counts_by_rank(tmp_path):
    # No searched layout has a micro-batch this large.
    settings = {
        "cluster.nodes": 1,
        "cluster.gpus_per_node": 1,
        "train.micro_batch": 32,
        "train.global_batch": 64,
    }
    settings |= {"model.hidden": 128, "model.heads": 1, "model.ffn_hidden": 128, "model.layers": 1}
    config = write_config(tmp_path, SMALL | settings | {"model.moe.experts_per_rank": 2})
    assert "is the config's own layout" in run("mplan", "tune", config).stdout
    assert tune(config, folder=tmp_path)[1]["config"] == explain(config)["config"]


def test_a_longer_sum_of_bf16_gradients_is_pointed_out(tmp_path):
    config = write_config(tmp_path, SMALL | {"train.global_batch": 4096, "train.micro_batch": 512})
    assert run("mplan", "tune", config).stderr == ""
    result = run("mplan", "tune", config, "--set", "optimizer.gradient_precision=bf16")
    assert "micro-batches in bf16" in result.stderr


def test_a_row_shows_what_the_search_does_not_vary(tmp_path):
    settings = {"parallel.tensor": 2, "parallel.sequence": False}
    config = write_config(
        tmp_path, SMALL | settings | {"parallel.pipeline": 2, "parallel.stage_layers": [1, 3]}
    )
    assert "tensor 2 without sequence, pipeline 2 1f1b, layers 1+3" in run("mplan", "tune", config).stdout


def test_the_winner_never_replaces_a_file_that_the_config_reads(tmp_path):
    write_config(tmp_path, SMALL | {"cluster.profile": "site.toml"})
    (tmp_path / "site.toml").write_text("gpu_tflops = 312\n")
    (tmp_path / "top.toml").write_text('extends = "run.toml"\n')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        assert "would overwrite" in run("mplan", "tune", tmp_path / "top.toml", "-o", path, status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_layout_that_does_not_suit_the_cluster_is_replaced(tmp_path):
    config = write_config(tmp_path, SMALL | {"parallel.tensor": 4, "cluster.nodes": 3})
    run("mplan", "check", config, status=1)
    assert tune(config, folder=tmp_path)[1]["world_size"] == 6
    assert "own layout cannot run: " in run("mplan", "tune", config).stderr


def test_the_fewest_nodes_are_the_fewest(tmp_path):
    config = write_config(
        tmp_path, SMALL | {"model.layers": 12, "cluster.gpu_memory_gib": 4.8, "cluster.nodes": 1}
    )
    nodes = tune(config, "--fewest-nodes", NO_OFFLOAD, folder=tmp_path)[1]["config"]["cluster"]["nodes"]
    assert nodes > 2
    for fewer in range(1, nodes):
        assert (
            "pinned keys fits"
            in run("mplan", "tune", config, NO_OFFLOAD, f"--set=cluster.nodes={fewer}", status=1).stderr
        )


def test_refusals(tmp_path):
    config = write_config(tmp_path, SMALL)
    before = config.read_text()
    run("mplan", "compile", config, "-o", tmp_path / "plan.pb")
    for arguments, words in [
        ([config, "-o", config], "would overwrite"),
        ([tmp_path / "plan.pb"], "needs its config"),
        ([config, "--set", "model.hiden=3"], "model.hidden"),
        ([config, "--set", "cluster.nodes=7"], "no layout splits"),
        ([config, "--set", "cluster.gpu_memory_gib=1", "--fewest-nodes"], "even on 128 nodes"),
    ]:
        result = run("mplan", "tune", *arguments, status=1)
        assert words in result.stderr
        assert result.stdout == ""
    assert config.read_text() == before
