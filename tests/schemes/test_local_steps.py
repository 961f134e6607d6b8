"""Identities and worked examples for DiLoCo, DES-LOC and their kin."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import detonation as dt
from simulator.drivers.dry_run import dry_run
from tests.schemes.harness import Mesh, identical, random_weights

START = random_weights((6, 5), (7,), (3, 2, 2))


def test_desloc_with_equal_periods_is_local_adam():
    desloc = Mesh(dt.DesLoc(period=3, state_periods=(3, 3), inner="adamw"), START).run(10)
    assert identical(desloc.weights[1], Mesh(dt.LocalAdam(period=3), START).run(10).weights[1])
    default = Mesh(dt.DesLoc(period=3, inner="adamw"), START).run(10)
    assert not identical(desloc.weights[1], default.weights[1])


def test_local_sgd_with_period_one_is_full_with_sgd():
    local, full = (Mesh(s, START, 3).run(10) for s in ("localsgd:period=1", "full:update=sgd"))
    torch.testing.assert_close(local.weights, full.weights)


def test_one_fragment_without_delay_or_mixing_is_diloco():
    """DiLoCo as its paper writes it, with torch's optimizers inside and outside."""
    mesh = Mesh(dt.DiLoCo(period=3, fragments=1, delay=0, mix=0.0), START)
    replicas = [[weight.clone() for weight in START] for _ in range(2)]
    anchor = [weight.clone() for weight in START]
    inner = [torch.optim.AdamW(own, lr=0.1, weight_decay=0.01) for own in replicas]
    outer = torch.optim.SGD(anchor, lr=0.7, momentum=0.9, nesterov=True)
    for step in range(1, 11):
        gradients = mesh.random_gradients()
        mesh.step(gradients, weight_decay=0.01)
        for own, own_gradients, optimizer in zip(replicas, gradients, inner, strict=True):
            for weight, gradient in zip(own, own_gradients, strict=True):
                weight.grad = gradient
            optimizer.step()
        if step % 3 == 0:
            for held, first, second in zip(anchor, *replicas, strict=True):
                held.grad = held - (first + second) / 2
            outer.step()
            for own in replicas:
                torch._foreach_copy_(own, anchor)
        torch.testing.assert_close(mesh.weights, replicas)


@pytest.mark.parametrize(
    ("rule", "kind", "options"),
    [
        (dt.SGD(), torch.optim.SGD, {}),
        (dt.SGD(momentum=0.9), torch.optim.SGD, {"momentum": 0.9}),
        (dt.SGD(momentum=0.8, nesterov=True), torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (dt.AdamW(), torch.optim.AdamW, {"weight_decay": 0.1}),
        (dt.AdamW(betas=(0.5, 0.9)), torch.optim.AdamW, {"betas": (0.5, 0.9), "weight_decay": 0}),
    ],
)
def test_rules_match_torch(rule, kind, options):
    mesh, weight = Mesh(dt.Full(update=rule), START[:1], replicas=1), START[0].clone()
    optimizer = kind([weight], lr=0.1, **options)
    for _ in range(20):
        [[weight.grad]] = mesh.random_gradients()
        mesh.step([[weight.grad]], weight_decay=options.get("weight_decay", 0))
        optimizer.step()
    torch.testing.assert_close(mesh.weights[0][0], weight)


def test_bytes_counted_over_a_whole_cycle():
    def counted(scheme):
        mesh = Mesh(scheme, [torch.zeros(3)]).run(1)
        at_step_zero = mesh.ranks.traffic.payload_bytes
        return mesh.run(1536).ranks.traffic.payload_bytes - at_step_zero

    desloc = counted(dt.DesLoc(period=256))
    assert round(counted(dt.Full()) / desloc, 1) == 170.7
    assert counted(dt.LocalAdam(period=256)) / desloc == 2
    assert dry_run([(3,)], dt.DesLoc(period=256), replicas=2).payload_bytes * 1536 == desloc


@settings(max_examples=40)
@given(
    clip=st.floats(0.01, 10),
    betas=st.tuples(st.floats(0, 0.999), st.floats(0, 0.9999)),
    warm_up=st.lists(st.floats(-100, 100, width=32), max_size=20),
    window=st.lists(st.floats(-100, 100, width=32), min_size=1, max_size=20),
)
def test_moments_drift_within_their_bounds(clip, betas, warm_up, window):
    scheme = dt.DesLoc(period=100, clip=clip, inner=dt.AdamW(betas=betas))
    mesh = Mesh(scheme, [torch.zeros(1, dtype=torch.float64)], replicas=1)

    def moments_after(gradients):
        for g in gradients:
            mesh.step([[torch.tensor([g], dtype=torch.float64)]])
        return mesh.state("inner.m").item(), mesh.state("inner.v").item()

    bounds = dt.drift_bounds(clip, betas, len(window))
    for before, after, bound in zip(
        moments_after(warm_up), moments_after(window), bounds, strict=True
    ):
        assert abs(after - before) <= bound * (1 + 1e-9)  # The first bound can be met exactly.


@pytest.mark.parametrize(("mix", "expected"), [(0.0, [0.7, 0.7]), (0.5, [0.75, 0.65])])
def test_outer_step_reaches_the_live_model(mix, expected):
    mesh = Mesh(dt.DiLoCo(period=1, inner="sgd", outer="sgd", outer_lr=1, mix=mix), [torch.ones(1)])
    mesh.step([[torch.tensor([0.2])], [torch.tensor([0.4])]], lr=1.0)
    assert [own[0].item() for own in mesh.weights] == pytest.approx(expected)


def test_delayed_exchange_lands_after_its_delay():
    scheme = dt.DiLoCo(period=4, delay=2, inner="sgd", outer="sgd", outer_lr=1)
    mesh, path = Mesh(scheme, [torch.zeros(1)]), []
    for _ in range(7):
        mesh.step([[torch.tensor([1.0])], [torch.tensor([3.0])]], lr=1.0)
        path.append(mesh.weights[0][0].item())
    assert path == [-1, -2, -3, -4, -5, -8, -9]


def test_groups_with_one_scheme_share_their_exchanges():
    mesh = Mesh(["diloco:period=4"] * 3, START)
    for step in range(1, 13):
        mesh.step(lr=[0.1, 0.01, 0.001])
        assert mesh.replicas_agree() == (step % 4 == 0)
    assert mesh.ranks.traffic.collectives == 3


def test_each_group_follows_its_own_scheme():
    schemes = ["demo:topk=3", "full", "diloco:period=2"]
    mixed = Mesh(schemes, START).run(5)
    for index, scheme in enumerate(schemes):
        assert torch.equal(mixed.weights[1][index], Mesh(scheme, START).run(5).weights[1][index])


def test_one_replica_still_takes_the_outer_step():
    mesh = Mesh(dt.DiLoCo(period=1, inner="sgd"), [torch.zeros(1)], replicas=1)
    mesh.step([[torch.ones(1)]], lr=1.0)
    assert mesh.weights[0][0].item() == pytest.approx(-0.7 * 1.9)
    assert mesh.ranks.traffic.payload_bytes == 0


def test_anchor_follows_weights_loaded_before_the_first_step():
    mesh = Mesh(dt.DiLoCo(period=1), [torch.zeros(2)])
    for own in mesh.weights:
        own[0].fill_(5.0)
    assert mesh.run(2, gradients=[[None]] * 2).weights[0][0].tolist() == [5.0, 5.0]


def test_a_newcomer_takes_the_mean_states_and_the_others_keep_their_own():
    mesh = Mesh(dt.DesLoc(period=8, inner="adamw"), START).run(3)
    moments = [mesh.state("inner.m", replica).clone() for replica in range(2)]
    mesh.weights.append([weight.clone() for weight in START])
    mesh.ranks.resize(mesh.weights)
    torch.testing.assert_close(mesh.state("inner.m", 2), sum(moments) / 2)
    assert torch.equal(mesh.state("inner.m", 1), moments[1])
