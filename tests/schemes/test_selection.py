"""Inputs that have broken other implementations of Algorithm 1."""

import math

import pytest
import torch

import detonation as dt
from detonation.kernels import kernels_for
from detonation.kernels.randomness import draw
from reference.randomness import random_elements
from simulator.drivers.dry_run import dry_run
from tests.schemes.harness import COMPRESSORS, RULES, Mesh, identical, random_weights

WIRES = ["fp32", "bf16", "fp16", "sign"]


def payload(shape, scheme, replicas=2):
    return dry_run([shape], dt.parse_scheme(scheme), replicas=replicas).payload_bytes


def drawn(*draws):
    keys, sizes, counts = zip(*draws, strict=True)
    return kernels_for(torch.zeros(1)).shuffle(draw(keys, sizes, counts), torch.device("cpu"))


@pytest.mark.parametrize("scheme", ["demo", "random", "striding", "powersgd"])
@pytest.mark.parametrize("shape", [(32, 16, 3, 3), (1009, 1009), (50257, 64), (10,), (1,), ()])
def test_awkward_shapes_train(shape, scheme):
    mesh = Mesh(scheme, [torch.ones(shape)], shards=2)
    for _ in range(3):
        mesh.step([[own[0].clone()] for own in mesh.weights], lr=0.05)
    assert mesh.weights[0][0].square().mean() < 0.995
    assert mesh.replicas_agree()


@pytest.mark.parametrize("scheme", COMPRESSORS)
@pytest.mark.parametrize("shape", [(1009, 1009), (50257, 64)])
def test_awkward_matrices_compress_like_round_ones(shape, scheme):
    round_cost = payload((1024, 1024), scheme) / 1024**2
    assert payload(shape, scheme) / math.prod(shape) == pytest.approx(round_cost, rel=0.1)


@pytest.mark.parametrize(("wire", "cost"), [("fp32", 5.5), ("bf16", 3.5), ("sign", 1.75)])
def test_bytes_of_a_coefficient_in_a_full_tile(wire, cost):
    assert payload((64, 64), dt.DeMo(topk=32, wire=wire)) == 32 * cost


@pytest.mark.parametrize("kind", [dt.Random, dt.Striding])
@pytest.mark.parametrize(("replicas", "factor"), [(2, 16), (7, 16), (8, 4), (127, 4), (128, 3.5)])
def test_sign_wire_shrinks_subsampling(kind, replicas, factor):
    plain, signs = (payload((448, 64), kind(wire=w), replicas) for w in ("fp32", "sign"))
    assert plain / signs == factor


@pytest.mark.parametrize("kind", [dt.Random, dt.Striding])
def test_fraction_one_sends_everything(kind):
    start = random_weights((9, 7), (5,))
    part = Mesh(kind(fraction=1, update="sgd"), start).run(4)
    assert identical(part.weights[0], Mesh("full:update=sgd", start).run(4).weights[0])
    assert part.replicas_agree()


@pytest.mark.parametrize(
    ("scheme", "size", "steps"),
    [
        ("striding", 100, 16),
        ("striding", 10, 16),
        ("random", 10, 500),
        ("diloco:period=4,inner=sgd,compress=striding(fraction=1/4)", 10, 16),
    ],
)
def test_every_element_is_sent(scheme, size, steps):
    mesh = Mesh(scheme, [torch.zeros(size)]).run(steps, gradients=[[torch.ones(size)]] * 2)
    assert (mesh.weights[0][0] < 0).all()


@pytest.mark.parametrize("size", [1, 2, 3, 64, 1000, 2**20 - 1, 2**31 - 1])
def test_random_elements_are_the_specifications(size, kernel):
    for fraction in (min(1, 50 / size), min(0.3, 3000 / size)):
        expected = random_elements(size, fraction, seed=7, t=2, i=1)
        own, other = ("random,7,2,1", size, len(expected)), ("other", 77, 5)
        assert drawn(own).tolist() == expected
        assert drawn(other, own, other)[5:-5].tolist() == expected


@pytest.mark.parametrize(("size", "count"), [(4096, 256), (8191, 512), (50_000, 25_000)])
def test_random_elements_are_distinct_and_neighbours_uncorrelated(size, count):
    """Pairs at a fixed distance are drawn as often, and as variably, as by a fair draw."""
    draws, pairs = 200, []
    for step in range(draws):
        mask = torch.zeros(size)
        mask[drawn((f"random,0,{step},0", size, count))] = 1
        assert mask.sum() == count
        pairs.append([mask @ mask.roll(lag) for lag in (1, 2, 16, 64)])
    share = count / size
    expected, spread = count * (count - 1) / (size - 1), share * (1 - share) * math.sqrt(size)
    scores = (torch.tensor(pairs) - expected) / spread
    assert (scores.mean(0).abs() < 4 / math.sqrt(draws)).all()  # Four standard errors, each.
    assert ((scores.std(0) - 1).abs() < 4 / math.sqrt(2 * draws)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("row", [[2.0, -2.0, 2.0, 0.0], [0.0] * 4, [1.0] * 4096])
def test_ties_go_to_the_lowest_index(row, dtype, kernel):
    blocks = torch.tensor([row], dtype=dtype)
    assert sorted(kernels_for(blocks).largest(blocks, 2)[0].tolist()) == [0, 1]


@pytest.mark.parametrize("size", [7, 64, 384, 1000, 4096])
@pytest.mark.parametrize("levels", [2, 50, 10**6])
def test_top_k_is_a_stable_sort(size, levels, kernel):
    generator = torch.Generator().manual_seed(size)
    blocks = torch.randint(-levels, levels, (40, size), generator=generator).float()
    order = blocks.abs().argsort(dim=1, descending=True, stable=True)
    for keep in (k for k in (1, 3, 8, 32, 128, 600, size) if k <= size):
        indices = kernels_for(blocks).largest(blocks, keep)
        assert torch.equal(indices.sort().values, order[:, :keep].sort().values)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "template",
    [f"{name}:wire={w},update=%s" for name in ("demo", "random", "striding", "full") for w in WIRES]
    + ["nosync:update=%s", "powersgd:rank=1,update=%s", "demo:basis=random,update=%s"]
    + [
        f"{name}:period=2,{role}=%s" for name in ("diloco", "desloc") for role in ("inner", "outer")
    ],
)
def test_zero_gradient_moves_nothing(template, rule):
    start = random_weights((9, 7), (5,), ())
    mesh = Mesh(template % rule, start, shards=2)
    mesh.run(5, gradients=[[torch.zeros_like(weight) for weight in start]] * 2)
    assert identical(mesh.weights[0], start)


def test_powersgd_recovers_from_a_zero_gradient():
    mesh = Mesh("powersgd:rank=1", [torch.zeros(9, 7)]).run(1, gradients=[[None]] * 2).run(1)
    assert mesh.weights[0][0].all()


@pytest.mark.parametrize("replicas", [1, 3, 64])
@pytest.mark.parametrize(
    "scheme",
    [f"{name}:wire=fp16,update=sgd" for name in ("demo", "random", "striding", "full")]
    + ["diloco:period=1,inner=sgd,wire=fp16", "localadam:period=1,clip=none,wire=fp16"],
)
def test_large_values_stay_finite_on_the_fp16_wire(scheme, replicas):
    mesh = Mesh(scheme, [torch.zeros(4, 4)], replicas)
    mesh.run(3, gradients=[[torch.full((4, 4), 1e6)]] * replicas, lr=1.0)
    assert mesh.weights[0][0].isfinite().all()
    assert mesh.weights[0][0].min() < 0


@pytest.mark.parametrize("scheme", ["full", "demo", "demo:topk=2", "random", "random:wire=sign"])
def test_opposite_gradients_cancel_exactly(scheme, kernel):
    start, (g,) = [torch.zeros(70, 70)], random_weights((70, 70))
    assert identical(Mesh(scheme, start).run(3, gradients=[[g], [-g]]).weights[0], start)


@pytest.mark.parametrize("scheme", ["demo:topk=9999", "powersgd:rank=1,update=muon", "random"])
def test_five_rows_over_four_shards(scheme):
    mesh = Mesh(scheme, [torch.zeros(5, 30), torch.zeros(5)], shards=4).run(3)
    assert mesh.weights[0][0].any(dim=1).all()
    assert mesh.replicas_agree()
