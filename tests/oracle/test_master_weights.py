"""Beside bf16 weights, only the 16 bits that they lack are kept. PyTorch's AdamW has all 32."""

import numpy as np
import pytest
import torch

from support.product import TINY_LLAMA, train

RATE, STEPS = 1e-5, 5
RUN = TINY_LLAMA | {
    "train.steps": STEPS,
    "optimizer.lr": RATE,
    "optimizer.schedule": "constant",
    "optimizer.beta2": 0.95,
    "optimizer.weight_decay": 0,
    "optimizer.clip": 0,
}


@pytest.mark.parametrize("more", [{}, {"optimizer.offload": True}], ids=["device", "offload"])
def test_master_weights_lose_no_bit(tmp_path, device, more):
    ours = train(tmp_path / "bf16", RUN | more | {"train.precision": "bf16"}, device=device, dump=True)
    first = train(tmp_path / "fp32", RUN, "--stop-after", 1, device=device, dump=True).tensors("weights", 0)
    np.testing.assert_equal(ours.tensors("weights", 0), first)

    masters = {name: torch.tensor(value) for name, value in first.items()}
    adam = torch.optim.AdamW(masters.values(), lr=RATE, betas=(0.9, 0.95), weight_decay=0)
    for step in range(1, STEPS + 1):
        for name, gradient in ours.tensors("gradients", step).items():
            masters[name].grad = torch.tensor(gradient)
        adam.step()
    for name, weights in ours.tensors("weights", STEPS).items():
        # A rounding of fp32 in each step.
        np.testing.assert_allclose(
            weights, masters[name], rtol=STEPS * 2**-23, atol=1e-5 * RATE, err_msg=name
        )
