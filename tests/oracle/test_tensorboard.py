"""mrun's event files, read by TensorBoard itself."""

import json
import os
import subprocess

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.product import BIN

CONFIG = """
[model]
layers = 1
hidden = 16
heads = 2
ffn_hidden = 32
vocab = 64
seq_length = 8

[train]
steps = 4
global_batch = 2
precision = "fp32"
eval_interval = 2
eval_steps = 1

[log]
tensorboard_dir = "${RUN_FOLDER}/events"
"""


def test_tensorboard_reads_what_the_metrics_file_says(tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG)
    subprocess.run([BIN / "mplan", "compile", "run.toml", "-o", "plan.pb"], cwd=tmp_path, check=True)
    subprocess.run(
        [BIN / "mrun", "plan.pb", "--device", "cpu", "--metrics", "metrics.jsonl"],
        cwd=tmp_path,
        env={**os.environ, "RUN_FOLDER": str(tmp_path)},
        check=True,
    )
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "events")).Reload()

    for tag, split, field in [
        ("train/loss", None, "loss"),
        ("train/grad_norm", None, "grad_norm"),
        ("train/lr", None, "lr"),
        ("system/tokens_per_s", None, "tokens_per_s"),
        ("validation/loss", "validation", "eval_loss"),
        ("test/loss", "test", "eval_loss"),
    ]:
        expected = [(r["step"], np.float32(r[field])) for r in records if r.get("split") == split]
        assert expected, tag
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected, tag
