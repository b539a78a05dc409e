"""`mckpt average`, against NumPy's mean of the checkpoints as the safetensors library reads them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from e2e.test_mckpt import fine_tune, flip_last_byte, mckpt, refusal, save_run, write_llama
from safetensors.numpy import load_file

from support.checkpoints import manifest_of, path_of, tensors_of
from support.product import IS_SANITIZED, TINY_LLAMA, train
from support.tokenizing import peak_mib

RUN = TINY_LLAMA | {"optimizer.lr": 0.01}


@pytest.fixture(autouse=True)
def _work_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mean_of(checkpoints):
    each = [tensors_of(Path(checkpoint)) for checkpoint in checkpoints]
    return {name: np.mean([one[name] for one in each], 0, np.float64).astype(np.float32) for name in each[0]}


def imported(name, **options):
    write_llama(**options)
    mckpt("import", "hf", "-o", name)
    shutil.rmtree("hf")
    return name


def test_the_mean_across_layouts_starts_a_run():
    experts = {"model.moe.experts": 4, "model.moe.top_k": 2, "checkpoint.keep": 3}
    layouts = [{"parallel.tensor": 2}, {"parallel.pipeline": 2}, {"parallel.expert": 2}]
    for step, layout in enumerate(layouts, 1):
        save_run(RUN | experts | layout | {"cluster.gpus_per_node": 2}, "--local", "--stop-after", step)
    checkpoints = sorted(Path("saved").glob("step-*"))
    assert len({str(manifest_of(checkpoint)["parameters"]) for checkpoint in checkpoints}) == 3
    assert "the mean of 3 checkpoints" in mckpt("average", *checkpoints, "-o", "mean").stdout
    expected = mean_of(checkpoints)
    np.testing.assert_equal(tensors_of(path_of(Path("mean"))), expected)
    assert [entry["step"] for entry in json.loads(Path("mean/average.json").read_text())["checkpoints"]] == [
        1,
        2,
        3,
    ]
    assert "weights only" in mckpt("list", "mean").stdout
    assert ": ok" in mckpt("verify", "mean").stdout

    still = {"checkpoint.init_from": "mean", "train.steps": 1, "optimizer.lr": 1e-30}
    started = train(Path("tuned").absolute(), RUN | experts | still, dump=True)
    np.testing.assert_equal(started.tensors("weights", 1), expected)


def test_an_import_and_its_fine_tune_export_with_their_tokenizer():
    fine_tune(imported("imported"), "tuned")
    mckpt("average", "imported", "tuned", "-o", "mean")
    exports = []
    for name in ("imported", "tuned", "mean"):
        mckpt("export", name, "-o", f"{name}-hf")
        exports.append(load_file(f"{name}-hf/model.safetensors"))
    base, tuned, mean = exports
    assert not np.array_equal(base["lm_head.weight"], tuned["lm_head.weight"])
    np.testing.assert_equal(mean, {name: (base[name] + tuned[name]) / 2 for name in base})
    for name in ("tokenizer.json", "config.json"):
        assert Path("mean-hf", name).read_text() == Path("tuned-hf", name).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 2}, "`model.layers` is 1 and 2"),
        ({"config": {"rope_theta": 5e5}}, "`model.rope_base` is 10000.0 and 500000.0"),
        ({"config": {"rope_scaling": {"type": "linear", "factor": 2}}}, "`model.rope_scaling.factor` is"),
        (
            {"tensors": {"model.norm.weight": np.full(8, np.nan, np.float32)}},
            "in b/step-00000000 is not finite",
        ),
    ],
)
def test_another_model_is_refused(options, message):
    assert message in refusal("average", imported("a"), imported("b", **options), "-o", "mean")


def test_a_key_that_only_one_table_has():
    fine_tune(imported("imported"), "tuned")
    settings = {"extends": "../imported/model.toml", "model.seq_length": 8, "model.window": 4}
    save_run(settings | {"train.steps": 1, "train.global_batch": 1}, folder="windowed")
    for other, window in (("imported", "unset"), ("tuned", 0)):
        assert f"`model.window` is {window} and 4" in refusal("average", other, "windowed", "-o", "mean")


def test_another_tokenizer_is_refused():
    write_llama()
    text = Path("hf/tokenizer.json").read_text()
    Path("hf/tokenizer.json").write_text(text.replace('"a"', '"b"'))
    mckpt("import", "hf", "-o", "a")
    Path("hf/tokenizer.json").unlink()
    mckpt("import", "hf", "-o", "none")
    assert "is a Hugging Face folder" in refusal("average", "a", "hf", "-o", "mean")
    shutil.rmtree("hf")
    assert "different tokenizers" in refusal("average", "none", "a", imported("b"), "-o", "mean")


def test_bad_inputs():
    assert "only one checkpoint" in refusal("average", imported("a"), "-o", "mean")
    assert "named twice" in refusal("average", "a", "./a/step-00000000/", "-o", "mean")
    assert "b does not exist" in refusal("average", "a", "b", "-o", "mean")
    flip_last_byte(f"{imported('b')}/step-00000000/rank-00000.safetensors")
    assert "b/step-00000000/rank-00000.safetensors is damaged" in refusal("average", "a", "b", "-o", "mean")


def test_force_replaces_only_an_earlier_model():
    ones = {"model.norm.weight": np.ones(8, np.float32)}
    mckpt("average", imported("a"), imported("b"), "-o", "mean")
    assert "`--force`" in refusal("average", "a", "b", "-o", "mean")
    assert "holds the input" in refusal("average", "a", "mean", "-o", "mean", "--force")
    mckpt("average", "a", imported("c", tensors=ones), "-o", "mean", "--force")
    np.testing.assert_equal(
        tensors_of(path_of(Path("mean"))), mean_of(["a/step-00000000", "c/step-00000000"])
    )
    shutil.copytree("a/step-00000000", "mean/step-00000007")
    assert "something other than" in refusal("average", "a", "b", "-o", "mean", "--force")


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizers keep freed memory")
def test_memory_is_flat_at_ten_times_the_model():
    peaks = []
    for layers in (1, 10):
        shutil.copytree(imported(f"a{layers}", hidden=512, layers=layers), f"b{layers}")
        peaks.append(peak_mib("mckpt", "average", f"a{layers}", f"b{layers}", "-o", f"mean{layers}"))
    assert peaks[1] < peaks[0] + 4  # Each checkpoint has grown by 63 MiB.
