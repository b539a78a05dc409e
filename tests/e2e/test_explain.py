"""The predicted time, and the reports that show it."""

import itertools
import json
from collections import defaultdict

import pytest

from support.product import explain, run, sets

ONE_NODE = {"model.layers": 4, "cluster.nodes": 1, "train.global_batch": 64}
FAST_LINKS = {"cluster.nvlink_gb_per_s": 1e6, "cluster.network_gbit_per_s": 1e6}
HYBRID = ["llama2-7b", *sets({"model.layers": 8, "parallel.tensor": 2, "parallel.pipeline": 4})]
HYBRID += sets({"parallel.virtual_stages": 2, "parallel.tensor_overlap": True, "train.global_batch": 16})


def predict(settings, preset="llama2-7b"):
    return explain(preset, *sets(ONE_NODE | settings))


def seconds_on(activity, settings, preset="llama2-7b"):
    return predict(settings, preset)["time"]["activities"][activity]


@pytest.mark.parametrize("config", [HYBRID, ["mixtral-8x7b"], ["demo"]], ids=lambda config: config[0])
def test_the_figures_agree_with_each_other(config):
    report = explain(*config)
    step, resolved = report["step_seconds"], report["config"]
    for time in [report["time"], *(stage["time"] for stage in report["stages"])]:
        assert min(time["activities"].values()) >= 0
        assert sum(time["activities"].values()) == pytest.approx(step)
        assert time["compute_seconds"] + time["communication_seconds"] + time["bubble_seconds"] == (
            pytest.approx(step)
        )
    tokens = resolved["train"]["global_batch"] * resolved["model"]["seq_length"]
    peak = report["world_size"] * resolved["cluster"]["gpu_tflops"] * 1e12
    assert report["tokens_per_s"] == pytest.approx(tokens / step)
    assert report["mfu"] == pytest.approx(tokens * report["flops_per_token"] / step / peak)
    assert report["gpu_hours"] == pytest.approx(report["steps"] * step * report["world_size"] / 3600)
    assert report["checkpoint_bytes"] == 12 * report["parameters"]
    assert max(stage["arena_bytes"] for stage in report["stages"]) == report["memory"]["arena_bytes"]


@pytest.mark.parametrize(
    ("settings", "saved_bytes"),
    [
        ({"optimizer.state_precision": "bf16"}, 8),
        ({"optimizer.master_weights": False}, 10),
        ({"optimizer.state_precision": "bf16", "optimizer.master_weights": False}, 6),
    ],
)
def test_less_optimizer_state_shortens_the_update_and_the_checkpoint(settings, saved_bytes):
    report = predict(settings)
    assert report["checkpoint_bytes"] == saved_bytes * report["parameters"]
    assert report["time"]["activities"]["optimizer"] < 0.95 * seconds_on("optimizer", {})


def test_a_ramp_up_is_timed_at_each_of_its_sizes():
    layout = {"parallel.pipeline": 4, "train.steps": 10}
    ramp = {"train.ramp_up.start": 32, "train.ramp_up.increment": 16, "train.ramp_up.samples": 192}
    # It runs 32 samples until 96 are consumed, and 48 until 192 are.
    sizes = [32] * 3 + [48] * 2 + [64] * 5
    step = {size: predict(layout | {"train.global_batch": size})["step_seconds"] for size in set(sizes)}
    assert predict(layout | ramp)["run_seconds"] == pytest.approx(sum(map(step.get, sizes)), rel=1e-3)


def test_tensor_parallelism_moves_the_bytes_that_the_paper_counts():
    """Shoeybi et al., 2019: four all-reduces in a layer, and one each for the embedding and the head."""
    layout = {"parallel.tensor": 8, "parallel.sequence": False, "model.vocab": 64, "train.global_batch": 1}
    slow, half = (seconds_on("tensor", layout | {"cluster.nvlink_gb_per_s": rate}) for rate in (1, 2))
    sent = (4 * 4 + 2) * 2 * 7 / 8 * (4096 * 4096 * 2)
    assert 2 * (slow - half) == pytest.approx(sent / 0.8e9, rel=0.01)


def test_only_groups_that_cross_nodes_feel_the_network():
    layout = {"cluster.nodes": 2, "parallel.tensor": 8, "parallel.tensor_overlap": False}
    fast, slow = (predict(layout | {"cluster.network_gbit_per_s": rate}) for rate in (400, 25))
    assert slow["time"]["activities"]["tensor"] == pytest.approx(fast["time"]["activities"]["tensor"])
    assert slow["time"]["activities"]["data"] > 10 * fast["time"]["activities"]["data"]
    wide = {"cluster.nodes": 2, "parallel.tensor": 16, "cluster.profile": "aws-p4de"}
    assert "stay within a node" in predict(wide)["advice"]


RACKS = {"cluster.profile": "gb200-nvl72", "train.global_batch": 1152}


def test_a_rack_is_as_fast_as_one_large_node():
    layout = RACKS | {"parallel.tensor": 8, "parallel.peer_memory": False, "cluster.nodes": 32}
    racks = predict(layout)
    large = predict(layout | {"cluster.nodes": 2, "cluster.gpus_per_node": 64, "cluster.nvlink_nodes": 1})
    assert racks["time"] == large["time"]
    assert racks["step_seconds"] < predict(layout | {"cluster.nvlink_nodes": 1})["step_seconds"] / 1.5


@pytest.mark.parametrize(
    ("nodes", "segment", "groups"),
    [(36, 18, "over 2 racks"), (64, 16, "over 4 racks"), (3, 3, "within a rack"), (19, 1, "over 19 nodes")],
)
def test_a_job_asks_for_the_segments_that_its_prediction_assumes(tmp_path, nodes, segment, groups):
    settings = RACKS | {"cluster.nodes": nodes, "train.global_batch": 4 * nodes, "model.layers": 1}
    settings |= {"parallel.tensor": 1, "data.synthetic": True, "checkpoint.dir": ""}
    run("mplan", "compile", "llama2-7b", *sets(settings), "-o", tmp_path / "plan.pb")
    assert f"dp {groups}" in run("mplan", "explain", tmp_path / "plan.pb").stdout
    asked = [
        line
        for line in run("mplan", "sbatch", tmp_path / "plan.pb").stdout.splitlines()
        if "--segment" in line
    ]
    assert asked == [f"#SBATCH --segment={segment}"] * (segment > 1)


def test_spare_nodes_fill_whole_segments():
    settings = RACKS | {"cluster.nodes": 32, "job.spare_nodes": 1, "checkpoint.dir": "saves"}
    assert "to 0 or 16" in run("mplan", "check", "llama2-7b", *sets(settings), status=1).stderr


def test_experts_on_other_nodes_cost_more():
    layout = {"parallel.pipeline": 1, "parallel.expert": 8}
    apart = layout | {"cluster.nodes": 8, "cluster.gpus_per_node": 1}
    assert seconds_on("expert", apart, "mixtral-8x7b") > 5 * seconds_on("expert", layout, "mixtral-8x7b")


def test_overlap_hides_communication_and_copy_engines_hide_more():
    layout = {"parallel.tensor": 8}
    by_kernels = seconds_on("tensor", layout | {"parallel.peer_memory": False})
    assert 0 < seconds_on("tensor", layout) < by_kernels
    assert by_kernels < 0.7 * seconds_on("tensor", layout | {"parallel.tensor_overlap": False})


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize(("tensor", "tokens"), [(4, 8192), (8, 8192)])
def test_the_smallest_model_that_overlaps_by_default_gains_by_it(tensor, tokens, precision):
    settings = {"model.hidden": 2048, "model.heads": 16, "model.kv_heads": 16, "model.ffn_hidden": 5632}
    settings |= {"model.seq_length": tokens, "parallel.tensor": tensor, "train.precision": precision}
    default, plain = predict(settings), predict(settings | {"parallel.tensor_overlap": False})
    assert default["config"]["parallel"]["tensor_overlap"]
    assert default["step_seconds"] < plain["step_seconds"]
    assert not predict(settings | {"model.seq_length": tokens // 2})["config"]["parallel"]["tensor_overlap"]


def test_copy_engines_are_left_out_where_they_would_lose():
    default, without = (predict({"parallel.tensor": 2, "parallel.peer_memory": on}) for on in (True, False))
    assert default["step_seconds"] <= without["step_seconds"]


def test_context_gathers_of_the_backward_pass_are_hidden():
    settings = {
        "parallel.context": 2,
        "model.vocab": 8,
        "cluster.nvlink_gb_per_s": 250,
        "train.global_batch": 4,
    }
    # A layer gathers keys and values twice, and scatters their gradients: each time half of 2 x 32 MiB.
    unhidden = 4 * 3 * 2**25 / (0.8 * 250e9)
    assert unhidden / 3 < seconds_on("context", settings) < 0.7 * unhidden


def test_an_interleaved_pipeline_hides_transfers_that_are_worth_it():
    settings = {"model.layers": 16, "cluster.nodes": 4, "cluster.gpus_per_node": 1, "parallel.pipeline": 4}
    settings |= {"parallel.virtual_stages": 4, "model.vocab": 8}
    unhidden = 64 * 4 * 2**25 / 40e9
    assert 0 < seconds_on("pipeline", settings) < 0.7 * unhidden


def test_offload_moves_the_state_to_the_host_and_takes_its_time():
    usual, offloaded = (
        predict({"cluster.gpus_per_node": 1, "optimizer.offload": on}) for on in (False, True)
    )
    assert offloaded["memory"]["optimizer_bytes"] == usual["memory"]["offloaded_bytes"] == 0
    assert offloaded["memory"]["offloaded_bytes"] == usual["memory"]["optimizer_bytes"]
    one_way = offloaded["memory"]["offloaded_bytes"] / (0.8 * 64e9)
    assert one_way < offloaded["step_seconds"] - usual["step_seconds"] < 1.4 * one_way


def test_offloaded_activations_do_not_grow_with_the_layers():
    def memory(layers, offload):
        return predict({"model.layers": layers, "train.offload_activations": offload})["memory"]

    kept = memory(12, False)["activation_bytes"] - memory(8, False)["activation_bytes"]
    assert memory(12, True)["activation_bytes"] - memory(8, True)["activation_bytes"] < 0.02 * kept
    assert memory(12, True)["offloaded_bytes"] - memory(8, True)["offloaded_bytes"] == pytest.approx(
        kept, rel=0.02
    )


def test_the_logits_of_a_long_sequence_are_never_whole():
    settings = {"model.layers": 1, "model.seq_length": 65536, "model.vocab": 2**18}
    logits = 2 * 65536 * 2**18
    assert predict(settings)["memory"]["activation_bytes"] < logits / 2
    assert predict(settings | {"train.loss_chunk_tokens": 65536})["memory"]["activation_bytes"] > logits


@pytest.mark.parametrize("recompute", ["none", "selective"])
@pytest.mark.parametrize("schedule", ["zero-bubble", "zb-v"])
@pytest.mark.parametrize("overlap", [False, True])
def test_zero_bubble_shortens_the_step_in_little_more_memory(overlap, schedule, recompute):
    settings = {"model.layers": 32, "parallel.pipeline": 4, "parallel.tensor": 2, "train.global_batch": 16}
    settings["parallel.tensor_overlap"] = overlap
    plain, ours = (
        predict(settings | {"train.recompute": recompute, "parallel.schedule": each})
        for each in ("1f1b", schedule)
    )
    assert ours["step_seconds"] < plain["step_seconds"]
    assert (
        ours["time"]["bubble_seconds"]
        < (0.25 if schedule == "zb-v" else 0.75) * plain["time"]["bubble_seconds"]
    )
    # ZB-V has 9 slots of 4 layers. A layer's deferred inputs are made before its kept ones are freed.
    # With overlap, a weight's gradient waits to run beside the next layer's gather, and holds its inputs.
    at_work = 2 if overlap else 1
    most = 9 / 8 * (4 + at_work) / 4 if schedule == "zb-v" else (8 + at_work) / 8
    assert ours["memory"]["activation_bytes"] < most * plain["memory"]["activation_bytes"]


def test_replicas_communicate_once_a_step():
    short, long = (seconds_on("data", {"train.global_batch": batch}) for batch in (16, 512))
    assert short == pytest.approx(long)
    assert short > 2 * seconds_on("data", FAST_LINKS)


def test_gradients_are_reduced_while_the_pipeline_drains():
    settings = {"cluster.gpus_per_node": 1, "cluster.network_gbit_per_s": 1}
    settings |= {"model.seq_length": 64, "model.vocab": 8, "train.global_batch": 2}
    four, one = (
        predict(settings | {"model.layers": n, "parallel.pipeline": n, "cluster.nodes": 2 * n})
        for n in (4, 1)
    )
    # On so slow a network, a step is its collectives.
    assert four["step_seconds"] == pytest.approx(one["step_seconds"], rel=0.02)


def test_small_gemms_are_less_efficient():
    def gemm_work(tensor):
        return seconds_on(
            "gemm", {"parallel.tensor": tensor, "model.seq_length": 512, "train.global_batch": 512}
        )

    assert gemm_work(1) < gemm_work(2) < gemm_work(8)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.layers": 80}, "short; `mplan check`"),
        ({"parallel.pipeline": 4, "train.global_batch": 8}, "bubble: use the zero-bubble"),
        (
            {"parallel.pipeline": 4, "train.global_batch": 8, "model.layers": 8},
            "use more `parallel.virtual_stages`",
        ),
        ({"parallel.pipeline": 2, "parallel.stage_layers": "1,3"}, "rank 1 has the most work"),
        ({"parallel.tensor": 8, "parallel.tensor_overlap": False}, "set `parallel.tensor_overlap`"),
        ({"train.recompute": "full"}, "every layer runs forward twice"),
        ({"cluster.nodes": 8, "cluster.network_gbit_per_s": 25}, "data-parallel communication"),
        ({"train.global_batch": 2048}, "`mplan tune` tries other micro-batches"),
        (
            {"parallel.pipeline": 4, "parallel.schedule": "zero-bubble", "train.global_batch": 4},
            "bubble: use more micro-batches",
        ),
    ],
)
def test_the_advice_names_the_largest_loss(settings, words):
    assert words in predict(settings)["advice"]
    assert words in run("mplan", "explain", "llama2-7b", *sets(ONE_NODE | settings)).stdout


def test_the_trace_holds_the_simulated_step(tmp_path):
    report = explain(*HYBRID, "--trace", tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    names = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["ph"] == "M"}
    assert {names[track] for track in tracks} == {"blocks", *(f"stream {n}" for n in range(4))}
    for slices in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    end = max(slices[-1]["ts"] + slices[-1]["dur"] for slices in tracks.values())
    assert end == pytest.approx(report["step_seconds"] * 1e6, abs=1)

    # No stage starts a micro-batch before the stage before has finished it.
    blocks = {event["name"]: event for event in events if event.get("cat") == "block"}
    for stage, micro_batch in itertools.product(range(6), range(8)):
        first, second = (blocks[f"stage {each} forward #{micro_batch}"] for each in (stage, stage + 1))
        assert first["ts"] + first["dur"] < second["ts"]


@pytest.mark.parametrize("option", ["--html", "--trace"])
def test_a_report_never_replaces_a_config_or_a_plan(option, tmp_path):
    (tmp_path / "run.toml").write_text('extends = "demo"\n')
    run("mplan", "compile", "demo", "-o", tmp_path / "plan.pb")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        assert "would overwrite" in run("mplan", "explain", "demo", option, path, status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert "cannot write" in run("mplan", "explain", "demo", option, tmp_path / "no/such", status=1).stderr


def test_diff_shows_settings_memory_and_time(tmp_path):
    change = ["--set", "train.recompute=full", "--set", "job.account=lab"]
    run("mplan", "compile", "llama2-7b", *change, "-o", tmp_path / "plan.pb")
    text = run("mplan", "diff", "llama2-7b", tmp_path / "plan.pb").stdout
    assert text == run("mplan", "diff", "llama2-7b", *change).stdout
    settings, figures = text.split("\n\n")
    assert settings.splitlines()[1:] == [
        '  train.recompute: "none" -> "full"',
        '  job.account: unset -> "lab"',
    ]
    rows = {line.split()[0]: line.split() for line in figures.splitlines()}
    slowdown = explain(tmp_path / "plan.pb")["step_seconds"] / explain("llama2-7b")["step_seconds"] - 1
    assert rows["step"][-1] == f"{slowdown:+.1%}"
    assert rows["activations"][-1].startswith("-")
    assert rows["weights"][1:3] == rows["weights"][3:]


def test_diff_stays_readable_between_a_tiny_run_and_a_large_one():
    rows = {
        line.split()[0]: line.split()
        for line in run("mplan", "diff", "demo", "llama2-7b").stdout.splitlines()
        if line
    }
    assert rows["parameters"][1:] == ["492,416", "6,738,415,616", "13,684x"]
    assert rows["GPU-hours"][1] == "0.00"


def test_diff_needs_two_sound_sides():
    assert run("mplan", "diff", "demo", "demo", "--set", "train.seed=5").stdout.startswith(
        "The settings are the same"
    )
    assert "needs a second" in run("mplan", "diff", "demo", status=2).stderr
    assert "no file or preset called `dmeo`" in run("mplan", "diff", "demo", "dmeo", status=1).stderr


def test_the_busiest_expert_rank_sets_the_pace():
    exact = ["mixtral-8x7b", "--set=parallel.expert_dispatch=all-to-all"]
    even, skewed = (explain(*exact, f"--set=parallel.expert_imbalance={load}") for load in (1, 1.5))
    assert skewed["step_seconds"] == even["imbalanced_step_seconds"] == skewed["imbalanced_step_seconds"]
    # The exchanges' latencies stay.
    assert 1.3 < skewed["time"]["activities"]["expert"] / even["time"]["activities"]["expert"] < 1.5
    assert skewed["time"]["activities"]["attention"] == pytest.approx(even["time"]["activities"]["attention"])
    assert skewed["memory"] == even["memory"]
    assert "1x the mean load; at 1.5x" in run("mplan", "explain", "mixtral-8x7b").stdout


def test_activations_are_split_into_their_largest_parts():
    plain = {"parallel.tensor": 1, "parallel.pipeline": 1, "train.micro_batch": 1, "train.recompute": "full"}
    memory = predict(plain)["memory"]
    tokens, hidden = 4096, 4096
    assert memory["logit_bytes"] == 2 * tokens * 32000
    # Each layer's input, and the final norm's.
    assert 5 * 2 * tokens * hidden <= memory["kept_bytes"] < 6.1 * 2 * tokens * hidden
    assert memory["expert_scratch_bytes"] == 0
    # With one choice, even two ranks receive more rows than they send, so the same op has the peak in all.
    plain |= {"parallel.expert_dispatch": "all-to-all", "model.moe.top_k": 1, "model.moe.softmax": "before"}
    memories = [predict(plain | {"model.moe.experts": n, "parallel.expert": n})["memory"] for n in (2, 4, 8)]
    two, four, eight = (each["expert_scratch_bytes"] for each in memories)
    # Beside its own tokens, a rank has room for every other's. The rest is a few counts.
    assert eight - four == pytest.approx(2 * (four - two), abs=4096)
    assert 0 < two < four < memories[1]["activation_bytes"]


def test_capture_does_not_change_the_dispatch():
    """These hooks leave no room for the all-to-all's margin."""
    dispatches = {
        explain(
            "fastmoe-16e",
            *sets({"cluster.gpu_memory_gib": 34.5, "train.deterministic": True, "capture.hooks": hooks}),
        )["expert_dispatch"]
        for hooks in (["none"], ["hidden-states", "moe-input", "vocab-logits"])
    }
    assert len(dispatches) == 1


def test_an_absurd_rate_is_refused_and_gives_no_nan():
    result = run("mplan", "explain", "demo", "--set=cluster.gpu_tflops=1e-300", status=1)
    assert "check the rates in `[cluster]`" in result.stderr
