"""A run counts its tokens and keeps its place in each dataset, whatever changes between its jobs."""

import json
import math
import random

import numpy as np
import pytest

from support.checkpoints import manifest_of, path_of
from support.corpus import first_repeat_while_unread, write_dataset
from support.product import TINY_LLAMA, compile_plan, run, train

PEAK, FLOOR = 1e-3, 1e-4
RUN = TINY_LLAMA | {
    "model.layers": 1,
    "model.vocab": 6000,
    "train.steps": None,
    "train.micro_batch": 1,
    "optimizer.lr": PEAK,
    "optimizer.min_lr": FLOOR,
    "optimizer.schedule": "cosine",
    "data.split": [1],
    "checkpoint.dir": "saves",
}
LAYOUTS = [(1, 1), (2, 1), (2, 2)]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def samples_of(plan, count, skip=0):
    lines = run("mdata", "samples", plan, "--count", count, "--skip", skip).stdout.splitlines()
    return [json.loads(line) for line in lines]


def cosine(done):
    return FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * done)) / 2


@pytest.mark.parametrize("seed", range(4))
def test_tokens_rates_and_cursors_survive_any_changes(tmp_path, seed):
    draw = random.Random(seed)
    sizes = {"small": 12, "medium": 40, "large": 110}
    sources = [
        write_dataset(tmp_path / name, 2000 * place, size, seed)
        for place, (name, size) in enumerate(sizes.items())
    ]
    settings = RUN | {"data.paths": list(sizes), "optimizer.warmup_fraction": 0.2}
    step = tokens = 0
    read, first_change = [], None
    for job in range(4):
        length = draw.choice([x for x in (6, 8, 16, 20) if x != settings["model.seq_length"]])
        batch, budget = draw.choice([2, 4, 6]), draw.randrange(tokens + 1500, tokens + 3000)
        gpus, tensor = draw.choice(LAYOUTS)
        changes = {"data.weights": [draw.randint(1, 9) for _ in sizes], "model.seq_length": length}
        if job > 0:
            changes = dict(draw.sample(sorted(changes.items()), draw.randint(0, 2)))
        settings |= changes | {"train.tokens": budget, "train.global_batch": batch}
        settings |= {"cluster.gpus_per_node": gpus, "parallel.tensor": tensor}
        length = settings["model.seq_length"]
        left = (budget - tokens) // (batch * length)
        steps = left if job == 3 else draw.randint(1, left - 1)

        foreseen = samples_of(compile_plan(tmp_path, settings), steps * batch, skip=len(read))
        trained = train(tmp_path, settings, "--local", *(["--stop-after", step + steps] if job < 3 else []))
        records = trained.steps[step:]
        assert len(records) == steps
        end = budget // length * length  # In whole samples, as Megatron counts it.
        for record in records:
            warm = 0.2 * end
            rate = PEAK * tokens / warm if tokens <= warm else cosine((tokens - warm) / (end - warm))
            tokens += batch * length
            assert (record["consumed_tokens"], record["lr"]) == (tokens, pytest.approx(rate, rel=1e-12))
        step += steps
        read += foreseen
        first_change = first_change or len(read)

    assert 0 <= budget - tokens < batch * length
    assert samples_of(tmp_path / "plan.pb", len(read)) == read
    assert first_repeat_while_unread(read, sources, first_change) is None
    history = manifest_of(path_of(tmp_path / "saves"))["position"]["history"]
    taken = [sum(leg["sources"][place]["taken"] for leg in history) for place in range(3)]
    assert taken == [sum(sample[0] in ids for sample in read) for ids in sources]


def test_the_model_is_given_what_mdata_shows(tmp_path):
    """With an untied embedding, exactly the rows of a step's inputs get a gradient."""
    for place, name in enumerate("ab"):
        write_dataset(tmp_path / name, 2000 * place, 15)
    settings = RUN | {"data.paths": ["a", "b"], "data.weights": [1, 1], "train.steps": 20}
    train(tmp_path, settings, "--stop-after", 4)
    changed = settings | {"data.weights": [1, 3], "model.seq_length": 10}
    trained = train(tmp_path, changed, "--stop-after", 7, dump=True)
    for step in (5, 6, 7):
        rows = np.flatnonzero(trained.tensors("gradients", step)["embedding.weight"].any(axis=1))
        shown = samples_of(tmp_path / "plan.pb", 4, skip=4 * (step - 1))
        assert set(rows) == {token for sample in shown for token in sample[:-1]}


def test_lengths_in_steps_stay_in_steps_beside_a_budget_of_tokens(tmp_path):
    settings = RUN | {"train.tokens": 64 * 40, "optimizer.warmup_steps": 8, "optimizer.schedule": "linear"}
    train(tmp_path, settings, "--stop-after", 4)
    train(tmp_path, settings | {"model.seq_length": 32}, "--stop-after", 12)
    trained = train(tmp_path, settings | {"model.seq_length": 32, "train.global_batch": 8})
    rates, tokens = trained.column("lr"), [0, *trained.column("consumed_tokens")]
    assert rates[:9] == pytest.approx([PEAK * step / 8 for step in range(9)])
    decayed = [(done - tokens[8]) / (64 * 40 - tokens[8]) for done in tokens[8:-1]]
    assert rates[8:] == pytest.approx([PEAK - (PEAK - FLOOR) * part for part in decayed])
    assert tokens[-1] == 64 * 40


@pytest.mark.parametrize("length", [{"train.steps": 10}, {"train.samples": 40}])
def test_another_sequence_length_leaves_steps_and_samples_alone(tmp_path, length):
    settings = RUN | length | {"optimizer.warmup_steps": 2, "optimizer.schedule": "wsd"}
    settings |= {"optimizer.wsd_decay_steps": 4}
    unbroken = train(tmp_path / "unbroken", settings | {"checkpoint.dir": None})
    train(tmp_path, settings, "--stop-after", 5)
    resumed = train(tmp_path, settings | {"model.seq_length": 24})
    assert resumed.column("lr") == pytest.approx(unbroken.column("lr"), rel=1e-12)
    assert resumed.steps[-1]["consumed_tokens"] == 5 * 4 * (16 + 24)


@pytest.mark.parametrize(("stop", "batch", "decay_start"), [(24, 2, 20), (16, 8, 16)])
def test_another_batch_neither_takes_a_final_decay_back_nor_skips_into_it(tmp_path, stop, batch, decay_start):
    settings = RUN | {"train.tokens": 64 * 30, "optimizer.schedule": "wsd", "optimizer.wsd_decay_steps": 10}
    settings |= {"optimizer.wsd_decay_style": "linear"}
    train(tmp_path, settings, "--stop-after", stop)
    trained = train(tmp_path, settings | {"train.global_batch": batch})
    before = [0, *trained.column("consumed_tokens")[:-1]]
    decayed = [max(tokens / 64 - decay_start, 0) / (30 - decay_start) for tokens in before]
    assert trained.column("lr") == pytest.approx([PEAK - (PEAK - FLOOR) * part for part in decayed])


def test_a_longer_sequence_never_takes_the_batch_back_into_its_ramp_up(tmp_path):
    settings = RUN | {"train.tokens": 3200, "train.global_batch": 8}
    ramp = {"train.ramp_up.start": 2, "train.ramp_up.increment": 2, "train.ramp_up.samples": 60}
    assert train(tmp_path, settings | ramp, "--stop-after", 20).steps[-1]["batch"] == 8
    settings |= {"model.seq_length": 96}
    plan = compile_plan(tmp_path, settings | ramp)
    assert "remove `train.ramp_up`" in run("mrun", plan, "--device", "cpu", status=1).stderr
    assert train(tmp_path, settings).steps[-1]["batch"] == 8


def test_a_blend_without_weights_goes_on_with_what_is_unread_and_no_further(tmp_path):
    sources = [write_dataset(tmp_path / name, 2000 * place, 20, place) for place, name in enumerate("ab")]
    settings = RUN | {"data.paths": ["a", "b"], "train.tokens": 512}
    train(tmp_path, settings, "--stop-after", 5)
    settings |= {"model.seq_length": 4}
    plan = compile_plan(tmp_path, settings | {"train.tokens": sum(map(len, sources)) + 16})
    assert "what is unread" in run("mrun", plan, "--device", "cpu", status=1).stderr
    trained = train(tmp_path, settings)
    read = samples_of(tmp_path / "plan.pb", trained.steps[-1]["consumed_samples"])
    tokens = [token for sample in read for token in sample[:-1]]
    assert len(set(tokens)) == len(tokens) == 512


def test_a_large_order_is_built_once_in_the_runs_folder(tmp_path):
    (tmp_path / "data").mkdir()
    for place, name in enumerate("ab"):
        write_dataset(tmp_path / "data" / name, 2000 * place)
    settings = RUN | {"data.paths": ["data/a", "data/b"], "data.weights": [1, 2], "train.tokens": 10**7}
    settings |= {"cluster.gpus_per_node": 2}

    def tables():
        return {path.name: path.stat().st_ino for path in (tmp_path / "saves/sample-order").iterdir()}

    assert "building the sample order" in train(tmp_path, settings, "--local", "--stop-after", 1).output
    first = tables()
    assert len(first) == 3
    assert "building" not in train(tmp_path, settings, "--local", "--stop-after", 2).output
    assert tables() == first

    settings |= {"data.weights": [2, 1]}
    assert "building the sample order" in run("mdata", "prepare", compile_plan(tmp_path, settings)).stdout
    assert "building" not in train(tmp_path, settings, "--local", "--stop-after", 3).output
    assert len(tables()) == 3
    assert not tables().keys() & first.keys()
    assert len(list((tmp_path / "data").iterdir())) == 4


def test_a_folder_for_the_order_must_work_only_if_it_was_chosen(tmp_path, monkeypatch):
    write_dataset(tmp_path / "a", 0)
    (tmp_path / "file").touch()
    monkeypatch.setenv("MPLAN_CACHE", str(tmp_path / "file"))
    settings = RUN | {"data.paths": ["a"], "train.tokens": 10**7, "checkpoint.dir": None}
    assert (
        "stays in this process's memory" in run("mdata", "samples", compile_plan(tmp_path, settings)).stderr
    )
    plan = compile_plan(tmp_path, settings | {"data.cache_dir": "file/orders"})
    assert "`data.cache_dir` cannot be used" in run("mdata", "samples", plan, status=1).stderr
