"""Many tensors at once give what each gives alone, in operations that do not grow with them."""

import copy
from dataclasses import dataclass

import pytest
import torch

import detonation as dt
from detonation.core import engine
from simulator.costs.models.describe import describe
from tests.schemes.harness import Mesh, identical, random_weights
from tests.support import stand_in_gpu

SHAPES = [(70, 130), (3,), (64, 64), (), (1, 9), (2, 16, 17), (301,), (5, 2)]
RATES = {"lr": [0.1, 0.01] * 4, "weight_decay": [0.5, 0.0, 0.0, 0.0] * 2}


@dataclass(frozen=True, kw_only=True)
class Scaled(dt.Wire):
    """Would give other values if it saw two tensors at once."""

    def encode(self, values):
        size = values.abs().max()[None] + 1e-9
        codes = (values / size * 100).round().to(torch.int8)
        return torch.cat([size.view(torch.uint8), codes.view(torch.uint8)])

    def decode(self, message, count):
        return message[4:].view(torch.int8) * message[:4].view(torch.float32) / 100


@dataclass(frozen=True, kw_only=True)
class Normalised(dt.Rule):
    """Likewise."""

    def direction(self, g, states, ages):
        return g / (g.norm() + 1e-9)


class FirstAndLargest(dt.Selector):
    def count(self, size):
        return min(size, 3)

    def select(self, momentum, step, tensor):
        return momentum.abs().argsort(descending=True, stable=True)[:3]


class Backwards(dt.Striding):
    def select(self, momentum, step, tensor):
        return len(momentum) - 1 - super().select(momentum, step, tensor)


@dataclass(frozen=True, kw_only=True)
class Flat(dt.Scheme):
    """A user's scheme that takes bundles, and keeps hold of the weight while it waits."""

    rule: dt.Rule = "adamw"
    wire: dt.Wire = "fp32"

    def states(self, shard):
        return {"error": dt.State(), **self.rule.states("rule")}

    def stages(self, sizes):
        return [dt.Stage(self.learn, bundled=True), dt.Stage(self.meet, 2, bundled=True)]

    def learn(self, shard, step):
        shard.weight -= shard.lr * (shard.gradient + shard.weight_decay)
        yield from self.rule.descend(shard, shard.gradient, "rule")

    def meet(self, shard, step):
        weight = shard.weight
        mean = yield from self.wire.mean(shard, weight, shard.state["error"])
        weight.lerp_(mean, 0.5)


SCHEMES = [
    *(f"demo:{options},update=sgd" for options in ("topk=5", "flat=true", "topk=70,average=all")),
    *("demo:basis=random,chunk=16,update=sgd", "demo:basis=identity,wire=sign", "demo"),
    *("random:wire=sign", "striding:update=adamw", "full:wire=bf16", "nosync:update=adopt"),
    *("desloc:period=2", "diloco:period=3,fragments=2,delay=1,mix=0.5,compress=random"),
    *("full:wire=int4,update=lion", "sparseloco:period=2", "gossip:period=2,wire=int8"),
    "diloco:period=2,eager=true,wire=codebook3",
    dt.Full(wire=Scaled(), update=Normalised()),
    dt.DeMo(wire=Scaled(), basis="identity"),
    FirstAndLargest(wire=Scaled()),
    Backwards(wire=Scaled()),
    Flat(),
    Flat(rule="muon"),
    "muloco:period=2,outer=muon",
    Flat(wire=Scaled(), rule=Normalised()),
]


def run(scheme, replicas=3, dtype=torch.float32):
    start = [weight.to(dtype) for weight in random_weights(*SHAPES)]
    mesh = Mesh(scheme, start, replicas, shards=2).run(5 if replicas < 8 else 1, **RATES)
    mesh.ranks.wait_pending()
    states = [shard.held for own in mesh.ranks.engines[-1] for shard in own.shards]
    return mesh.weights, states, mesh.ranks.traffic


def assert_bundles_change_nothing(monkeypatch, *arguments):
    *together, traffic = run(*arguments)
    monkeypatch.setattr(engine, "make_bundles", lambda shards, stages: shards)
    *alone, same_traffic = run(*arguments)
    torch.testing.assert_close(together, alone)
    assert traffic == same_traffic


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_bundles_change_nothing(scheme, kernel, monkeypatch):
    assert_bundles_change_nothing(monkeypatch, scheme)


@pytest.mark.parametrize("replicas", [8, 128])
def test_nor_when_signs_are_summed(replicas, monkeypatch):
    assert_bundles_change_nothing(monkeypatch, "striding:wire=sign", replicas)


@pytest.mark.parametrize("scheme", ["random", Flat(rule="sign")], ids=str)
def test_nor_for_sixteen_bit_weights(scheme, monkeypatch):
    assert_bundles_change_nothing(monkeypatch, scheme, 2, torch.bfloat16)


def test_gradients_may_be_missing_wider_or_not_contiguous():
    start = [weight.bfloat16() for weight in random_weights((2, 3), (4,), (3, 2))]
    awkward, plain = Mesh("demo", start, 1), Mesh("demo", start, 1)
    (first, _, last), zero = plain.random_gradients()[0], torch.zeros(4)
    awkward.step([[first, None, last.T.contiguous().T]])
    plain.step([[first, zero, last]])
    assert identical(awkward.weights[0], plain.weights[0])


def test_weights_that_move_to_other_memory_go_on_training():
    def weights_after(move):
        parameters = [weight.requires_grad_() for weight in random_weights((2, 3, 2, 2), (4,))]
        opt = dt.Optimizer(parameters, "full")
        for _ in range(3):
            for parameter in parameters:
                parameter.data = move(parameter.data)
                parameter.grad = parameter.detach().sin()
            opt.step()
        return parameters

    def channels_last(weight):
        return weight.to(memory_format=torch.channels_last) if weight.dim() == 4 else weight

    in_place = weights_after(lambda weight: weight)
    assert identical(weights_after(torch.clone), in_place)
    assert identical(weights_after(channels_last), in_place)


def test_a_state_that_a_program_replaces_is_used():
    def weights_after(change):
        parameters = [weight.requires_grad_() for weight in random_weights((3,), (4,))]
        opt = dt.Optimizer(parameters, "full:update=sgd(momentum=0.5)")
        change(opt.state[parameters[1]])
        opt.step()
        return parameters

    replaced = weights_after(lambda state: state.update({"update.m": torch.ones(4)}))
    assert identical(replaced, weights_after(lambda state: state["update.m"].fill_(1)))
    assert identical(replaced, weights_after(lambda own: own["update.m"].set_(torch.ones(4))))
    assert not identical(replaced, weights_after(lambda state: None))


def test_a_copy_made_in_mid_run_keeps_its_own_bundles():
    parameters = [weight.requires_grad_() for weight in random_weights((3, 5), (4,))]
    opt = dt.Optimizer(parameters, "demo:topk=1,update=adamw")

    def step(own):
        for parameter in own.param_groups[0]["params"]:
            parameter.grad = parameter.detach().sin()
        own.step()
        return own.param_groups[0]["params"], own.state_dict()["state"]

    step(opt)
    twin = copy.deepcopy(opt)
    torch.testing.assert_close(step(twin), step(opt), rtol=0, atol=0)


def test_what_cannot_be_bundled_is_named():
    class Uneven(Flat):
        def meet(self, shard, step):
            if len(shard.shape) > 1:
                yield dt.Collective("all_reduce", shard.weight)

    with pytest.raises(ValueError, match="Uneven bundles tensors that make different collectives"):
        Mesh(Uneven(), random_weights((3, 3), (4,))).step()


@pytest.fixture(scope="module")
def on_gpu():
    with stand_in_gpu.executor() as gpu:
        yield lambda *arguments, **options: gpu.submit(
            stand_in_gpu.measure, *arguments, **options
        ).result()


@pytest.mark.parametrize("replicas", [4, 32])
@pytest.mark.parametrize(
    ("scheme", "most"), list(zip(stand_in_gpu.SCHEMES, [300, 120, 60, 60], strict=True))
)
def test_a_gpu_step_makes_few_calls_and_waits_once(scheme, most, replicas, on_gpu):
    step = on_gpu(describe("gpt2").shapes, scheme, replicas=replicas)
    assert (step.calls <= most, step.waits) == (True, 1), step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "scheme", ["demo:wire=sign", "random", "striding", "desloc:period=2", "full:wire=int4"]
)
def test_more_small_tensors_add_no_call(scheme, dtype, on_gpu):
    few, many = (on_gpu(stand_in_gpu.SMALL_TENSORS * n, scheme, dtype=dtype) for n in (5, 10))
    assert many.calls == few.calls


@pytest.mark.parametrize("scheme", stand_in_gpu.SCHEMES)
def test_temporary_memory_is_capped_for_a_large_model(scheme, on_gpu):
    """2.7 billion weights in bf16, of which a float32 copy would be 10 GiB."""
    step = on_gpu([(8192, 8192)] * 40, scheme, shards=1, dtype=torch.bfloat16)
    assert step.temporary_bytes < 3 * 2**30
