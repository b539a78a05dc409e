"""Muon and parameter groups against PyTorch's optimizers on Hugging Face's models, in fp32."""

import fnmatch

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from support.oracle import BATCH, CLIP, DECAY, EPSILON, RATE, RUN, SHAPE, STEPS, cross_entropy, llama_views
from support.product import assert_close, train

MODEL = RUN | {"model.kv_heads": 2, "train.eval_steps": 0}


@pytest.fixture(autouse=True)
def _iterate_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def llama(ours):
    config = LlamaConfig(**SHAPE, intermediate_size=48, rms_norm_eps=1e-5, num_key_value_heads=2)
    model = LlamaForCausalLM(config)
    parameters = {name: parameter for name, parameter, _ in llama_views(model)}
    with torch.no_grad():
        for name, value in ours.tensors("weights", 0).items():
            parameters[name].copy_(torch.from_numpy(value).view_as(parameters[name]))
    return model, parameters


def is_hidden_matrix(name, parameter):
    return name.startswith("layers.") and parameter.dim() == 2


def adamw(groups):
    return torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95), eps=EPSILON)


def usual_groups(parameters):
    return [{"params": [p], "weight_decay": DECAY if p.dim() > 1 else 0} for p in parameters]


def assert_steps_alike(ours, model, parameters, optimizers):
    start = ours.tensors("weights", 0)
    batches = torch.from_numpy(ours.samples("train", STEPS * BATCH)).view(STEPS, BATCH, -1)
    for record, batch in zip(ours.steps, batches, strict=True):
        model.zero_grad()
        cross_entropy(model(batch[:, :-1]).logits, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()
        assert record["grad_norm"] == pytest.approx(norm, rel=1e-4)
        for optimizer in optimizers:
            optimizer.step()
        theirs = {name: parameter.detach().numpy() for name, parameter in parameters.items()}
        assert_close(ours.tensors("weights", record["step"]), theirs)
    # The weights are far larger than their change, which could hide in them.
    last = ours.tensors("weights", STEPS)
    assert_close(
        {name: last[name] - start[name] for name in start},
        {name: theirs[name].reshape(start[name].shape) - start[name] for name in start},
        1e-3,
    )


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {"adjust_lr_fn": "match_rms_adamw"}),
        (
            {"scale": "original", "nesterov": False, "momentum": 0.9, "iterations": 3},
            {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.9, "ns_steps": 3},
        ),
    ],
)
def test_muon_equals_pytorchs(tmp_path, keys, options):
    keys = {f"optimizer.muon.{key}": value for key, value in keys.items()}
    ours = train(tmp_path, MODEL | {"optimizer.kind": "muon"} | keys, dump=True)
    model, parameters = llama(ours)
    hidden = [p for name, p in parameters.items() if is_hidden_matrix(name, p)]
    rest = [p for name, p in parameters.items() if not is_hidden_matrix(name, p)]
    muon = torch.optim.Muon(hidden, lr=RATE, weight_decay=DECAY, **options)
    assert_steps_alike(ours, model, parameters, [muon, adamw(usual_groups(rest))])


class FusedMuon:
    """PyTorch's Muon on matrices that are stacked into one."""

    def __init__(self, parts):
        self.parts = parts
        self.whole = torch.cat(parts).detach().requires_grad_()
        self.muon = torch.optim.Muon(
            [self.whole], lr=RATE, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"
        )

    def step(self):
        self.whole.grad = torch.cat([part.grad for part in self.parts])
        self.muon.step()
        for part, rows in zip(self.parts, self.whole.split([len(part) for part in self.parts]), strict=True):
            part.data.copy_(rows)


def test_fused_matrices_are_one_to_muon(tmp_path):
    keys = {
        "optimizer.kind": "muon",
        "optimizer.muon.split_qkv": False,
        "optimizer.muon.split_gate_up": False,
    }
    ours = train(tmp_path, MODEL | keys, dump=True)
    model, parameters = llama(ours)
    optimizers = [
        FusedMuon([parameters[f"layers.{layer}.{part}.weight"] for part in parts.split()])
        for layer in range(2)
        for parts in ("query key value", "attention_out", "gate up", "down")
    ]
    rest = [p for name, p in parameters.items() if not is_hidden_matrix(name, p)]
    assert_steps_alike(ours, model, parameters, [*optimizers, adamw(usual_groups(rest))])


@pytest.mark.parametrize(
    "frozen", [["embedding.*", "layers.0.*"], ["*.down.*", "layers.1.mlp_norm.*", "head.*"]]
)
def test_groups_equal_pytorchs(tmp_path, frozen):
    keys = {
        "optimizer.kind": "muon",
        "optimizer.muon.exclude": ["*.attention_out.*"],
        "optimizer.frozen": frozen,
        "optimizer.lr_factors": ["*=0.5", "layers.1.*=2"],
        "optimizer.weight_decays": ["*norm.weight = 0.7", "layers.1.[gu]*=0"],
    }
    ours = train(tmp_path, MODEL | keys, dump=True)
    model, parameters = llama(ours)
    for_muon, for_adamw = [], []
    for name, parameter in parameters.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in frozen):
            parameter.requires_grad = False
            continue
        decay = 0.7 if "norm" in name else 0 if name.startswith(("layers.1.gate", "layers.1.up")) else DECAY
        group = {
            "params": [parameter],
            "lr": RATE * (2 if "layers.1." in name else 0.5),
            "weight_decay": decay,
        }
        takes_muon = is_hidden_matrix(name, parameter) and "attention_out" not in name
        (for_muon if takes_muon else for_adamw).append(group)
    assert ours.tensors("gradients", 1).keys() == {name for name, p in parameters.items() if p.requires_grad}
    muon = torch.optim.Muon(for_muon, adjust_lr_fn="match_rms_adamw")
    assert_steps_alike(ours, model, parameters, [muon, adamw(for_adamw)])
