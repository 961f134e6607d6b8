import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import detonation as dt
import simulator as sim
from simulator.training import footprint
from simulator.training.schedules import SCHEDULES, lr_factor
from simulator.workloads.sampler import Sampler
from tests.training.toys import Irregular, mlp, one_vector, regression, squared_error

TWO_BY_TWO = sim.Cluster(nodes=2, gpus_per_node=2)
PLAIN = {"lr": 1.0, "schedule": "constant"}


def assert_same_weights(model, other, **tolerance):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerance)


def test_full_on_two_by_two_is_adamw_on_the_whole_batch():
    workload = regression()
    options = {"lr": 0.01, "weight_decay": 0.1}
    run = sim.train(workload, dt.Full(), TWO_BY_TWO, steps=12, seed=5, **options)

    model, sampler = workload.build_model(5), Sampler(workload, seed=5, batch_size=32)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: lr_factor("wsd", t, 12))
    for step in range(12):
        loss = workload.loss(model, *sampler.batches(step, 0, 1))
        assert run.history["loss"][step] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_same_weights(run.model, model)
    assert run.val_loss == pytest.approx(workload.validation_loss(model), rel=1e-5)
    assert not run.history["drift"].any()


def test_micro_batches_give_the_same_update_and_bytes():
    whole, split = (
        sim.train(regression(), dt.Random(update="sgd"), TWO_BY_TWO, steps=5, lr=0.05, **options)
        for options in ({"batch_size": 8}, {"batch_size": 2, "accumulate": 4})
    )
    assert_same_weights(whole.model, split.model)
    assert whole.history["bytes"].equals(split.history["bytes"])


def test_a_run_repeats_bit_for_bit_and_leaves_the_generators_alone():
    def noisy_loss(model, batch):
        return squared_error(model, batch) * (1 + random.random() + np.random.rand())

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    workload = regression(lambda: nn.Sequential(nn.Dropout(0.5), mlp()), noisy_loss)
    before = generators()
    first = sim.train(workload, "diloco:period=3", TWO_BY_TWO, steps=7)
    assert generators() == before
    torch.rand(1), random.random(), np.random.rand()
    with torch.no_grad():
        again = sim.train(workload, "diloco:period=3", TWO_BY_TWO, steps=7, eval_every=2)
    assert_same_weights(first.model, again.model, rtol=0, atol=0)
    pd.testing.assert_frame_equal(
        *(run.history.drop(columns="val_loss") for run in (first, again)), check_exact=True
    )
    assert again.history.dropna()["step"].tolist() == [1, 3, 5, 6]
    assert again.val_loss == first.val_loss
    assert sim.train(workload, "diloco:period=3", steps=7, seed=1).val_loss != first.val_loss


def test_drift_and_the_final_model_are_about_the_mean_weights():
    run = sim.train(one_vector([1, 5]), "nosync:update=sgd", steps=2, skew=1, **PLAIN)
    assert run.history["drift"].tolist() == [2, 4]
    assert run.model.weight.item() == -6
    assert run.val_loss == -18


def test_each_replica_clips_its_own_gradient():
    workload = one_vector([[3, 4], [0, 0.5]], size=2)
    run = sim.train(workload, "full:update=sgd", TWO_BY_TWO, steps=1, skew=1, clip_norm=1, **PLAIN)
    torch.testing.assert_close(run.model.weight, -torch.tensor([[0.6, 0.8 + 0.5]]) / 2)


def test_newcomers_take_the_mean_weights_and_states():
    scheme = dt.NoSync(update=dt.SGD(momentum=0.5))
    options = {"partition": [[0], [1], [2]], "resize": {1: 3, 2: 1}, **PLAIN}
    run = sim.train(one_vector([2, 6, 1]), scheme, steps=3, **options)
    # The newcomer starts at -4 with momentum 4, so the three replicas reach -5, -15 and -7.
    assert run.history["drift"][1] == pytest.approx(np.std([-5, -15, -7]))
    assert run.history["replicas"].tolist() == [2, 3, 1]
    assert run.model.weight.item() == -5 - 3.5


def test_groups_have_their_own_scheme_rate_and_decay():
    workload = regression()
    groups = [
        {"params": "0.bias", "lr": 0},
        {"params": ["*.bias", "2.*"], "scheme": "full:wire=bf16"},
    ]
    run = sim.train(workload, dt.DiLoCo(period=2), steps=4, param_groups=groups)
    dense, local = 2 * (16 + 1), 4 * (8 * 16 + 16)
    assert np.diff(run.history["bytes"], prepend=0).tolist() == [dense, dense + local] * 2
    assert torch.equal(run.model[0].bias, workload.build_model(0)[0].bias)

    groups = [{"params": "2.bias", "weight_decay": 0.5}]
    flat = regression(loss=lambda model, batch: 0 * squared_error(model, batch))
    decayed, start = (
        sim.train(flat, "full", steps=1, param_groups=groups, **PLAIN),
        flat.build_model(0),
    )
    assert decayed.model[2].bias == start[2].bias / 2
    assert torch.equal(decayed.model[2].weight, start[2].weight)


def test_each_rank_keeps_its_buffers_and_evaluation_averages_them():
    data = TensorDataset(torch.tensor([[0.0], [10.0]]))
    workload = sim.Workload(
        model=lambda: nn.BatchNorm1d(1, momentum=None),
        train=data,
        validation=data,
        loss=lambda model, batch: model(batch[0]).mean(),
    )
    model = sim.train(workload, "full", TWO_BY_TWO, steps=3, skew=1).model
    assert model.running_mean.item() == 5
    torch.testing.assert_close(model.num_batches_tracked, torch.tensor(3))


class Awkward(Irregular):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1, dtype=torch.bfloat16)
        self.sparse = nn.Embedding(2, 8, sparse=True)
        self.sometimes = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        x = x + self.sparse((x[:, 0] > 0).long()) + (self.sometimes if x[0, 0] > 0 else 0)
        return self.head(self.tied(self.frozen(self.first(x))).bfloat16()) * self.scale


@pytest.mark.parametrize("scheme", ["full", "demo", "desloc:period=2"])
def test_tied_frozen_unused_scalar_sparse_and_bf16_weights(scheme):
    workload = regression(Awkward)
    start = workload.build_model(0).state_dict()
    model = sim.train(workload, scheme, TWO_BY_TWO, steps=6, lr=0.05).model
    unmoved = {name for name, now in model.state_dict().items() if torch.equal(now, start[name])}
    assert unmoved == {"frozen.weight", "frozen.bias", "unused.weight", "unused.bias", "offset"}
    assert model.tied.weight is model.first.weight
    assert model.head.weight.dtype == torch.bfloat16


def test_a_lazy_model_that_arrives_in_evaluation_mode_is_trained():
    workload = regression(lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1)).eval())
    assert sim.train(workload, "full", steps=2).model[0].num_batches_tracked == 2


def test_a_model_that_the_factory_shares_is_not_changed():
    shared = mlp()
    before = shared[0].weight.clone()
    run = sim.train(regression(lambda: shared), "full", steps=2)
    assert torch.equal(shared[0].weight, before)
    assert not torch.equal(run.model[0].weight, before)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_stay_in_range_at_any_length(name):
    for steps in (1, 2, 7, 400):
        assert all(0 < lr_factor(name, step, steps) <= 1 for step in range(steps))


def test_a_schedule_may_be_a_function():
    run = sim.train(one_vector([1]), "full:update=sgd", steps=3, lr=2, schedule=lambda t: t)
    assert run.history["lr"].tolist() == [0, 2, 4]
    assert run.model.weight.item() == -6


def test_progress_goes_to_standard_error_and_only_when_wanted(capsys):
    sim.train(regression(), "full", steps=2)
    assert capsys.readouterr() == ("", "")
    sim.train(regression(), "full", steps=2, progress=True)
    assert "0/2" in capsys.readouterr().err


@pytest.mark.parametrize(("variable", "shown"), [("", True), ("1", False)])
def test_a_terminal_gets_a_bar_unless_the_environment_says_no(variable, shown, capsys, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", variable)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    sim.train(regression(), "full", steps=2)
    assert ("0/2" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        (regression(lambda: nn.Linear(10**6, 10**6)), {}, "56 TB .* 2 replicas of 1,000,001,000"),
        (regression(), {"resize": {1: 10**6}}, "1,000,000 replicas"),
        (regression(), {"batch_size": 10**10}, "activations"),
        (regression(), {"steps": 10**10}, "history of 10,000,000,000 steps"),
    ],
)
def test_a_run_too_large_is_refused_with_the_estimate(monkeypatch, workload, options, message):
    assert 1e8 < footprint.machine_memory() < 1e15
    monkeypatch.setattr(footprint, "machine_memory", lambda: 4e9)
    with pytest.raises(ValueError, match=f"{message}.*this machine has 4 GB"):
        sim.train(workload, "full", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "gpt"}, "choose from lm, vit, seq2seq"),
        ({"workload": regression(loss=lambda m, b: m(b[0]))}, r"scalar tensor, not shape \(2, 1\)"),
        ({"workload": regression(lambda: mlp().requires_grad_(False))}, "no trainable"),
        ({"scheme": dt.DeMo}, r"write DeMo\(\), with brackets"),
        ({"cluster": 2}, "must be a Cluster"),
        ({"steps": 0}, "steps must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"clip_norm": -1}, "clip_norm must be"),
        ({"schedule": "step"}, "choose from wsd, cosine"),
        ({"schedule": lambda step: -1}, r"schedule\(0\) gave -1"),
        ({"vmap": "no"}, "vmap must be true or false"),
        ({"shards": 3}, "choose 1, 2"),
        ({"resize": {400: 4}}, "from 1 to 399"),
        ({"resize": {1: 3}, "partition": [[0], [1]]}, "2 parts for 3 replicas"),
        ({"param_groups": [{"params": "*norm*"}]}, "they begin: 0.weight, 0.bias"),
        ({"param_groups": [{"params": "*", "rate": 1}]}, "choose from params, scheme, lr"),
        ({"param_groups": [{"params": mlp().parameters()}]}, "not tensors"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sim.train(**{"workload": regression(), "scheme": "full", "cluster": TWO_BY_TWO, **options})
