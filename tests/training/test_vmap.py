"""`vmap=True` trains as the plain loop does, or says why it cannot."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn

import simulator as sim
from simulator.training import trainer
from tests.training.toys import Irregular, mlp, one_vector, regression, squared_error

THREE_BY_TWO = sim.Cluster(nodes=3, gpus_per_node=2)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + x.sum()
        return super().forward(x)


@pytest.mark.parametrize("scheme", ["nosync:update=sgd", "demo:update=sgd", "localsgd:period=2"])
@pytest.mark.parametrize("model", [mlp, Irregular])
def test_the_run_is_the_same(model, scheme, monkeypatch):
    monkeypatch.setattr(trainer, "AT_ONCE", 2)
    options = {"steps": 6, "lr": 0.02, "accumulate": 2, "clip_norm": 1.0, "resize": {3: 5}}
    plain, mapped = (
        sim.train(regression(model), scheme, THREE_BY_TWO, vmap=vmap, **options)
        for vmap in (False, True)
    )
    torch.testing.assert_close(mapped.model.state_dict(), plain.model.state_dict())
    pd.testing.assert_frame_equal(mapped.history, plain.history, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["lm", "vit"])
def test_transformers_allow_it(name):
    workload = sim.load_workload(name, layers=1)
    workload = replace(workload, validation=[workload.validation[0]], batch_size=2)
    plain, mapped = (sim.train(workload, "full:update=sgd", steps=2, vmap=v) for v in (False, True))
    torch.testing.assert_close(mapped.model.state_dict(), plain.model.state_dict())


def test_a_gradient_that_all_replicas_share_is_clipped_once():
    workload = replace(one_vector([1]), loss=lambda model, batch: 4 * model.weight.sum())
    run = sim.train(workload, "nosync:update=sgd", steps=1, lr=1, clip_norm=2, vmap=True)
    assert run.model.weight.item() == pytest.approx(-2)


def test_each_replica_has_its_own_dropout_and_the_run_repeats():
    workload = replace(one_vector([1] * 64, size=64), batch_size=1)
    workload = replace(workload, model=lambda: nn.Sequential(nn.Dropout(), nn.Linear(64, 1)))
    first, again = (sim.train(workload, "nosync", steps=2, vmap=True) for _ in range(2))
    assert first.history["drift"].all()
    assert first.history.equals(again.history)


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        (regression(loss=lambda m, b: squared_error(m, b) * b[1].max().item()), "item"),
        (regression(lambda: nn.Sequential(nn.BatchNorm1d(8), mlp())), "in-place"),
        (regression(Counting), "replaces one of its buffers"),
        (replace(regression(), collate=lambda rows: [rows[0][0][None], rows[0][1], "a"]), "str"),
    ],
)
def test_what_cannot_be_mapped_is_refused_with_the_cause(workload, cause):
    with pytest.raises(ValueError, match=f"(?s)train without it. The cause: .*{cause}"):
        sim.train(workload, "full", steps=1, vmap=True)
