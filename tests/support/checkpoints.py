"""Checkpoints, read as docs/checkpoints.md describes them and with Hugging Face's own library."""

import json
import re

import numpy as np
from safetensors import deserialize


def published(folder):
    """The steps, in order."""
    names = [path.name for path in folder.glob("step-*")]
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d+", name))


def path_of(folder, step=None):
    return folder / f"step-{published(folder)[-1] if step is None else step:08}"


def manifest_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())


def load_file(path):
    """numpy has no bf16, which is the upper half of an fp32."""
    boxes = {}
    for key, tensor in deserialize(path.read_bytes()):
        bits = np.frombuffer(tensor["data"], {"F32": np.uint32, "BF16": np.uint16}[tensor["dtype"]])
        boxes[key] = (
            (bits.astype(np.uint32) << 32 - 8 * bits.itemsize).view(np.float32).reshape(tensor["shape"])
        )
    return boxes


def tensors_of(checkpoint, role="weights"):
    """Whole tensors, of the parameters that have the role. Each element must be stored exactly once."""
    parameters = [
        p
        for p in manifest_of(checkpoint)["parameters"]
        if role in ("weights", *p.get("state", ["mean", "variance"]))
    ]
    tensors = {p["name"]: np.full((p["rows"], p["cols"]), np.nan, np.float32) for p in parameters}
    for shard in checkpoint.glob("rank-*.safetensors"):
        for key, box in load_file(shard).items():
            kind, name, row, col = re.fullmatch(r"(\w+)/(.+)@(\d+),(\d+)", key).groups()
            if kind == role:
                place = tensors[name][int(row) :, int(col) :][: box.shape[0], : box.shape[1]]
                assert np.isnan(place).all(), f"{key} is stored twice"
                place[:] = box
    assert not any(np.isnan(tensor).any() for tensor in tensors.values())
    return tensors


def assert_identical(folder, other):
    """Their newest checkpoints."""
    ours, theirs = path_of(folder), path_of(other)
    assert manifest_of(ours)["position"] == manifest_of(theirs)["position"]
    for role in ("weights", "mean", "variance", "momentum"):
        np.testing.assert_equal(tensors_of(ours, role), tensors_of(theirs, role))
