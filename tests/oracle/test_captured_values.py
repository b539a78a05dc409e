"""What a real ClickHouse holds after a run, against a plain autograd model with the same weights."""

import collections
import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support.clickhouse import Chdb, ClickHouse, as_array, capture_environment, manual_queries, read_capture
from support.product import GPT2_BLOCK, TINY_LLAMA, train

LAYERS, LENGTH, EXPERTS, TOP_K, TOP_LOGITS = 4, 16, 4, 2, 5
STEPS, BATCH, MICRO_BATCH, CAPACITY = 2, 12, 3, 8

DENSE_HOOKS = "hidden-states,resid_final,vocab-logits,vocab-logits-topk,loss-summary,token-loss,grad-norm"
DENSE_HOOKS += ",q-weights,k-weights"
ROUTER_HOOKS = (
    "router-summary,router-entropy,expert-counts,router-logits,router-topk,moe-input,router-weights"
)

DENSE = TINY_LLAMA | GPT2_BLOCK
DENSE |= {
    "model.layers": LAYERS,
    "model.kv_heads": 2,
    "model.init_std": 0.2,
    "train.steps": STEPS,
    "train.global_batch": BATCH,
    "train.micro_batch": MICRO_BATCH,
    "train.eval_steps": 1,
    "train.eval_interval": 1,
    "optimizer.lr": 1e-2,
    "optimizer.epsilon": 1e-4,
    "capture.hooks": [DENSE_HOOKS],
    "capture.top_logits": TOP_LOGITS,
}
MOE = DENSE | {
    "model.moe.experts": EXPERTS,
    "model.moe.router_bias": True,
    "model.moe.capacity_factor": CAPACITY * EXPERTS / (LENGTH * TOP_K),
    "capture.hooks": [DENSE_HOOKS, ROUTER_HOOKS],
}


def layout(gpus, **parallel):
    return {"cluster.gpus_per_node": gpus} | {f"parallel.{key}": value for key, value in parallel.items()}


# Three samples make the ranks' shares of a micro-batch begin and end inside samples.
LAYOUTS = {
    "recomputed": MOE | {"train.recompute": "full"},
    "tensor": MOE | layout(2, tensor=2, tensor_overlap=True, expert_tensor=1),
    "tensor-without-sequence": DENSE | layout(4, tensor=4, sequence=False) | {"train.loss_chunk_tokens": 8},
    "pipeline": MOE | layout(4, pipeline=2, virtual_stages=2) | {"train.recompute": "selective"},
    "experts": MOE | layout(4, expert=2, pipeline=2, schedule="zb-v"),
    "context": MOE | layout(4, tensor=2, context=2, expert=4, expert_tensor=1),
}


class PlainModel:
    """`seen` gets each record for each token, as [sample, position, ...], by its name and layer."""

    def __init__(self, weights):
        self.weights = {name: torch.from_numpy(value).requires_grad_() for name, value in weights.items()}
        self.seen = {}

    def affine(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def normalised(self, name, x):
        return F.layer_norm(x, x.shape[2:]) * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def feed_forward(self, name, x):
        return self.affine(f"{name}.down", F.gelu(self.affine(f"{name}.up", x), approximate="tanh"))

    def attend(self, name, x):
        query, key, value = (
            self.affine(f"{name}.{role}", x).view(BATCH, LENGTH, -1, 8).transpose(1, 2)
            for role in ("query", "key", "value")
        )
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self.affine(f"{name}.attention_out", heads.transpose(1, 2).flatten(2))

    def route(self, layer, x):
        logits = self.affine(f"layers.{layer}.router", x)
        assert logits.sort().values.diff()[..., -TOP_K:].min() > 2e-5, "rounding could decide a choice"
        best, ids = logits.topk(TOP_K)
        chosen = F.one_hot(ids, EXPERTS).sum(2)
        kept = chosen * (chosen.cumsum(1) <= CAPACITY)
        records = {
            "moe_input": x,
            "router_logits": logits,
            "router_probs_mean": logits.softmax(2),
            "router_token_entropy_mean": torch.distributions.Categorical(logits=logits).entropy(),
            "router_topk_expert_ids": ids,
            "router_topk_weights": best.softmax(2),
            "pre_drop_token_count": chosen,
            "post_drop_token_count": kept,
        }
        self.seen |= {(name, layer): value for name, value in records.items()}
        shares = torch.zeros_like(logits).scatter(2, ids, best.softmax(2)) * kept
        return sum(
            shares[..., [expert]] * self.feed_forward(f"layers.{layer}.experts.{expert}", x)
            for expert in range(EXPERTS)
        )

    def loss(self, samples):
        x = self.weights["embedding.weight"][samples[:, :-1]] + self.weights["positions.weight"]
        for layer in range(LAYERS):
            name = f"layers.{layer}"
            self.seen["hidden_states", layer] = x
            x = x + self.attend(name, self.normalised(f"{name}.attention_norm", x))
            inner = self.normalised(f"{name}.mlp_norm", x)
            routes = f"{name}.router.weight" in self.weights
            x = x + (self.route(layer, inner) if routes else self.feed_forward(name, inner))
        logits = self.normalised("final_norm", x) @ self.weights["embedding.weight"].T
        losses = F.cross_entropy(logits.transpose(1, 2), samples[:, 1:], reduction="none")
        records = dict.fromkeys(
            ("vocab_logits", "vocab_logits_topk_values", "vocab_logits_topk_indices"), logits
        )
        records |= {
            "hook_resid_final": x,
            "lm_per_token_loss": losses,
            "lm_per_sample_loss": losses,
            "lm_per_sample_loss_token_count": torch.ones(losses.shape, dtype=torch.long),
        }
        self.seen |= {(name, -1): value for name, value in records.items()}
        return losses.mean()


def expected_records(ours):
    """By phase, batch, name and layer: those of each token, and those of a whole step."""
    of_tokens, of_steps = {}, {}
    batches = [("train", "train", step, step - 1) for step in range(1, STEPS + 1)]
    batches += [("valid", "validation", step, step) for step in range(1, STEPS + 1)]
    for phase, split, batch, updates in [*batches, ("test", "test", 1, STEPS)]:
        model = PlainModel(ours.tensors("weights", updates))
        loss = model.loss(torch.from_numpy(ours.samples(split, batch * BATCH)[-BATCH:]))
        of_tokens |= {(phase, batch, *key): value.detach().numpy() for key, value in model.seen.items()}
        if phase != "train":
            continue
        loss.backward()
        squares = sum(weight.grad.square().sum().item() for weight in model.weights.values())
        of_steps[phase, batch, "grad_norm", -1] = math.sqrt(squares)
        of_steps[phase, batch, "iteration_attempt_status", -1] = 1
        for name, weight in model.weights.items():
            *layer, role, kind = name.split(".")
            if role in ("router", "query", "key") and kind == "weight":
                of_steps[phase, batch, f"{role}_projection_weight", int(layer[1])] = weight.detach().numpy()
    return of_tokens, of_steps


def assert_equal(row, value, expected):
    assert np.shape(value) == np.shape(expected), row
    np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-4, err_msg=row["act_name"])


def check_logits(row, value, logits, width):
    own = logits[:, row["shard_rank"] * width :][:, :width]
    padded = np.pad(own, ((0, 0), (0, width - own.shape[1])), constant_values=-np.inf)
    best = -np.sort(-padded)[:, :TOP_LOGITS]
    if row["act_name"] == "vocab_logits":
        assert value.shape == padded.shape
        assert_equal(row, value[:, : own.shape[1]], own)
    elif row["act_name"].endswith("values"):
        assert_equal(row, value, best)
    else:
        assert value.dtype == np.int32
        assert_equal(row, np.take_along_axis(padded, value, 1), best)


def check_tokens(row, value, tokens):
    if row["act_name"].endswith("count"):
        tokens = tokens.sum(0)
    elif row["act_name"].endswith(("mean", "per_sample_loss")):
        tokens = tokens.mean(0)
    assert_equal(row, value, tokens)
    if "shape" in row:
        assert value.dtype == tokens.dtype


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("clickhouse")) as running:
        yield running


@pytest.mark.parametrize("case", LAYOUTS)
def test_every_record_arrives_once_with_the_plain_models_value(tmp_path, request, case, device):
    # A machine with a GPU may have no server.
    if device == "cuda":
        flags = ("--local", "--share-gpu", "--capture-dir", "rows")
        read = functools.partial(read_capture, tmp_path / "rows")
    else:
        server, database = request.getfixturevalue("server"), case.replace("-", "_")
        flags = ("--local", "--dmi-enable", *server.flags, "--dmi-db-database", database)
        read = functools.partial(server.rows, database=database)
    ours = train(
        tmp_path, LAYOUTS[case], *flags, device=device, dump=True, cwd=tmp_path, env=capture_environment()
    )
    of_tokens, of_steps = expected_records(ours)
    ranks = {rank["producer_rank"]: rank for rank in read("capture_topology")}
    assert sorted(ranks) == list(range(LAYOUTS[case].get("cluster.gpus_per_node", 1)))
    replicas = 1 + max(rank["dp_rank"] for rank in ranks.values())

    recorded = {key: np.zeros((BATCH, LENGTH), int) for key in of_tokens}
    made = collections.Counter()
    rows = [row for kind in ("tensors", "scalar_float", "scalar_int") for row in read(kind)]
    for row in rows:
        key = row["phase"], row["global_batch_id"], row["act_name"], row["layer_no"]
        value = as_array(row) if "shape" in row else row["value"]
        rank = ranks[row["producer_rank"]]
        made[key[0], key[1], row["producer_rank"]] += row["act_name"] != "iteration_attempt_status"
        if row["direction"] == "iter":
            assert_equal(row, value, of_steps.pop(key))
            assert [row[name] for name in ("dp_rank", "microbatch_id", "sample_index", "dataset_id")] == [
                -1
            ] * 4
            continue
        assert (row["direction"], row["dp_rank"], row["shard_rank"]) == (
            "fwd",
            rank["dp_rank"],
            rank["tp_rank"],
        )
        sample = (row["microbatch_id"] * replicas + row["dp_rank"]) * MICRO_BATCH + row["sample_index"]
        place = sample, slice(row["token_start"], row["token_end"])
        recorded[key][place] += 1
        if row["act_name"].startswith("vocab"):
            check_logits(row, value, of_tokens[key][place], rank["vocab_partition_size"])
        else:
            check_tokens(row, value, of_tokens[key][place])

    assert not of_steps
    for key, times in recorded.items():
        assert (times == (ranks[0]["tp_world_size"] if key[2].startswith("vocab") else 1)).all(), key
    announced = list(read("iteration_metadata"))
    assert len(announced) == (2 * STEPS + 1) * len(ranks)
    for row in announced:
        assert (
            row["expected_tensor_count"] == made[row["phase"], row["global_batch_id"], row["producer_rank"]]
        )
    if "model.moe.experts" in LAYOUTS[case]:
        assert ours.steps[0]["dropped_tokens"] > 0


@pytest.mark.parametrize("engine", [ClickHouse, Chdb])
def test_the_manuals_queries_give_the_plain_models_answers(tmp_path, engine):
    hooks = {
        "capture.hooks": ["expert-counts", "router-entropy", "loss-summary"],
        "capture.model_id": "my-run",
    }
    with engine(tmp_path / "server") as running:
        flags = ("--local", "--dmi-enable", *running.flags)
        ours = train(
            tmp_path, LAYOUTS["tensor"] | hooks, *flags, dump=True, cwd=tmp_path, env=capture_environment()
        )
        answers = {
            heading: [tuple(row.values()) for row in running.select(sql)]
            for heading, sql in manual_queries().items()
        }
    of_tokens, _ = expected_records(ours)

    def trained(name, layer):
        return np.stack([of_tokens["train", step, name, layer] for step in range(1, STEPS + 1)])

    load = np.stack([trained("pre_drop_token_count", layer).sum((1, 2)) for layer in range(LAYERS)], 1)
    assert answers["Expert load over time"] == [
        (at[0] + 1, *at[1:], load[at]) for at in np.ndindex(load.shape)
    ]
    entropy = [trained("router_token_entropy_mean", layer).mean() for layer in range(LAYERS)]
    np.testing.assert_allclose(answers["Routing entropy by layer"], list(enumerate(entropy)), rtol=1e-4)
    losses = trained("lm_per_token_loss", -1).mean(2)
    samples = [
        (step + 1, 0, *divmod(sample, MICRO_BATCH), loss) for (step, sample), loss in np.ndenumerate(losses)
    ]
    worst = sorted(samples, key=lambda sample: -sample[-1])[:20]
    np.testing.assert_allclose(answers["The worst samples"], worst, rtol=1e-4)
