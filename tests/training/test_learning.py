"""With its default learning rate, every scheme learns on every workload."""

import dataclasses
from functools import cache

import pytest
import torch
from torch.utils.data import TensorDataset

import detonation as dt
import simulator as sim
from simulator.drivers.virtual import VirtualRanks

SCHEMES = [
    "full",
    "nosync",
    "demo:topk=128",
    "random:fraction=1/4",
    "striding:fraction=1/4",
    "powersgd",
    "diloco:period=5",
    "desloc:period=5",
    "localadam:period=5",
    "localsgd:period=5",
]


@cache
def quick(name):
    """The workload with one layer, a small batch and a short validation split."""
    workload = sim.load_workload(name, layers=1, **({"seq_len": 32} if name == "lm" else {}))
    validation = TensorDataset(*workload.validation[:: len(workload.validation) // 64])
    return dataclasses.replace(workload, validation=validation, batch_size=8)


def blind_loss(workload):
    """The least loss of a model that ignores its input: the entropy of the held-out targets."""
    counts = workload.validation.tensors[-1].flatten().bincount()
    return torch.special.entr(counts / counts.sum()).sum().item()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("name", "steps"), [("lm", 30), ("vit", 15), ("seq2seq", 15)])
def test_every_scheme_learns_on_every_workload(name, steps, scheme):
    workload = quick(name)
    assert sim.train(workload, scheme, steps=steps).val_loss < blind_loss(workload)


def rise_after_doubling():
    """How far the validation loss goes above its value at the last step before the join."""
    options = {"steps": 30, "schedule": "constant", "resize": {18: 4}, "eval_every": 2}
    history = sim.train(quick("lm"), dt.DesLoc(period=4), **options).history.dropna()
    before, after = (history["val_loss"][history["replicas"] == count] for count in (2, 4))
    return after.max() - before.iloc[-1]


def test_doubling_the_replicas_under_desloc_leaves_no_spike():
    assert rise_after_doubling() < 0


def test_newcomers_with_the_initial_weights_would_leave_a_spike(monkeypatch):
    resize = VirtualRanks.resize

    def resize_and_forget(ranks, weights):
        resize(ranks, weights)
        for newcomer in weights[2:]:
            for weight, initial in zip(
                newcomer, quick("lm").build_model(0).parameters(), strict=True
            ):
                weight.copy_(initial.detach())

    monkeypatch.setattr(VirtualRanks, "resize", resize_and_forget)
    assert rise_after_doubling() > 0
