"""NCCL's part of the reserve, and the check that every start makes of its cluster."""

import os
import re

import pytest

from support.product import TINY_LLAMA, explain, run, sets, train

MIB = 2**20
TWO_NODES = {"cluster.nodes": 2, "cluster.gpus_per_node": 2}
BF16 = TINY_LLAMA | {"train.precision": "bf16", "train.global_batch": 16, "train.steps": 1}
EXPERTS = {"model.moe.experts": 8, "parallel.expert_tensor": 1}


def reserve(preset, settings):
    return explain(preset, *sets(settings))["memory"]["reserve_bytes"]


def test_the_reserve_counts_each_peer_of_an_all_to_all():
    # Seven peers on 32 channels are what NVIDIA/nccl#1685 measured as 3.06 GiB.
    exact = {"parallel.expert_dispatch": "all-to-all"}
    usual, narrow = (
        reserve("mixtral-8x7b", exact | {"parallel.nccl.ep.max_ctas": ctas}) for ctas in (None, 16)
    )
    peers, rings, tables = 7 * (32 - 16) * 14, (24 - 16) * 14, (32 - 16) * 6
    assert usual - narrow == (peers + rings + tables) * MIB


def test_the_reserve_counts_both_neighbours_of_a_pipeline_within_a_node():
    def pipeline(ctas):
        layout = {"cluster.nodes": 1, "cluster.gpus_per_node": 4, "parallel.pipeline": 4}
        return reserve(
            "gpt2-124m", layout | {"model.tie_embeddings": False, "parallel.nccl.pp.max_ctas": ctas}
        )

    assert pipeline(None) - pipeline(16) == (32 - 16) * (2 * 14 + 6) * MIB


def test_the_reserve_counts_the_binomial_trees_of_one_rank_a_node():
    def on(nodes, deterministic):
        layout = {"cluster.nodes": nodes, "parallel.tensor": 8, "train.global_batch": 1024}
        return reserve("llama2-7b", layout | {"train.deterministic": deterministic})

    # Each doubling of the nodes adds two peers on four channels, unless the run keeps to rings.
    assert on(128, False) - on(64, False) == 2 * 4 * 20 * MIB
    assert on(128, True) == on(64, True)


def test_hints_leave_a_margin():
    def hints(spare_gib):
        memory = explain("llama2-7b", "--set=train.recompute=selective")["memory"]
        gib = (memory["arena_bytes"] + memory["reserve_bytes"]) / 2**30 + spare_gib
        settings = {"cluster.gpu_memory_gib": gib, "train.recompute": "none"}
        return run("mplan", "check", "llama2-7b", *sets(settings), status=1).stderr

    assert "`--set train.recompute=selective` fits" in hints(1.001)
    assert "`--set train.recompute=selective` fits" not in hints(0.999)


def test_a_start_prints_its_network_and_each_groups_bandwidth(tmp_path):
    settings = TINY_LLAMA | TWO_NODES | {"parallel.tensor": 2, "parallel.pipeline": 2, "train.steps": 1}
    settings |= {"cluster.nvlink_gb_per_s": 5, "cluster.network_gbit_per_s": 8}
    output = train(
        tmp_path, settings, "--local", env=os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    ).output
    assert "\nnetwork: Gloo's TCP\n" in output
    # The model of the links gives them 80% of their rates.
    groups = re.findall(r"(?m)^  (\w+) over Gloo's TCP: (\w+) at \S+ GB/s \(profile: (\S+) GB/s\)$", output)
    assert groups == [("tp", "all_gather", "4"), ("pp", "send", "0.8")]
    assert output.count("ignoring CUDA_DEVICE_MAX_CONNECTIONS=1") == 1


def test_mrun_loads_our_nccl_and_not_that_of_libtorch():
    version = run("mrun", "--version").stdout
    if "NCCL" not in version:
        pytest.skip("this build has no CUDA")
    assert re.search(r"NCCL +2\.32\.", version)


def size_of(text):
    number, unit = text.split()
    return float(number) * {"MiB": MIB, "GiB": 2**30}[unit]


# By name: the group that it is for, and the layout.
GROUPS = {
    "tensor": ("tp", {"cluster.gpus_per_node": 4, "parallel.tensor": 4}),
    "tensor-wide": (
        "tp",
        {"cluster.gpus_per_node": 4, "parallel.tensor": 4, "parallel.nccl.tp.max_ctas": 24},
    ),
    "experts": ("etp_ep", EXPERTS | {"cluster.gpus_per_node": 4, "parallel.expert": 4}),
    "experts-wide": (
        "etp_ep",
        EXPERTS | {"cluster.gpus_per_node": 8, "parallel.expert": 8, "parallel.nccl.ep.max_ctas": 24},
    ),
    # On one card NCCL gives a peer two channels, so only here are as many connected as are allowed.
    "experts-narrow": (
        "etp_ep",
        EXPERTS | {"cluster.gpus_per_node": 8, "parallel.expert": 8, "parallel.nccl.ep.max_ctas": 2},
    ),
    "pipeline-narrow": (
        "pp",
        {
            "cluster.gpus_per_node": 4,
            "parallel.pipeline": 4,
            "model.layers": 4,
            "parallel.nccl.pp.max_ctas": 2,
        },
    ),
    "experts-two-nodes": ("etp_ep", EXPERTS | TWO_NODES | {"parallel.expert": 4}),
    "pipeline": ("pp", {"cluster.gpus_per_node": 4, "parallel.pipeline": 4, "model.layers": 4}),
    "pipeline-two-nodes": ("pp", TWO_NODES | {"parallel.tensor": 2, "parallel.pipeline": 2}),
    "rings-only": ("dp_cp", TWO_NODES | {"train.deterministic": True}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", GROUPS)
def test_nccl_holds_no_more_than_the_formula_allows(tmp_path, case):
    group, layout = GROUPS[case]
    output = train(tmp_path, BF16 | layout, "--local", "--share-gpu", device="cuda").output
    print(output)
    assert ("network: Socket\n" if "cluster.nodes" in layout else "network: none") in output
    found = re.findall(r"(?m)^  (\w+) .*NCCL holds (.*) \(allowed: (.*?)\)", output)
    assert group in [name for name, _, _ in found]
    for name, held, allowed in found:
        assert 0 < size_of(held) <= size_of(allowed), name
