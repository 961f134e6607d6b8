"""The low-bit wires: worked values, what feedback promises, and what they cost."""

from functools import cache

import pytest
import torch

import detonation as dt
import simulator as sim
from detonation.settings.text import resolve
from tests.schemes.harness import Mesh

WIRES = ["int8", "int4", "int2", "codebook2", "codebook3", "codebook4"]
each_wire = pytest.mark.parametrize("wire", WIRES)
gathered_and_sliced = pytest.mark.parametrize("replicas", [2, 5])


def arrived(wire, values):
    wire = resolve(wire, dt.Wire)
    return wire.decode(wire.encode(torch.tensor(values)), len(values)).tolist()


def test_integers_are_multiples_of_their_runs_scale():
    assert arrived("int4", [14.0, -5.0, 0.9, 0.0, 3.1]) == [14, -4, 0, 0, 4]
    assert arrived("int2", [-2.0, 0.9, 1.1]) == [-2, 0, 2]
    assert arrived("int8", [127.0] * 63 + [0.4, 127 / 256]) == [127] * 63 + [0, 127 / 256]


def test_a_code_stands_for_the_mean_of_its_values():
    # The standard deviation is 3.08, so a bin is 4.62 wide, and the third is centred on zero.
    assert arrived("codebook2", [-5.0, -3, -1, 0, 1, 2, 6]) == pytest.approx(
        [-4, -4, 0.5, 0.5, 0.5, 0.5, 6]
    )


@each_wire
@gathered_and_sliced
def test_what_was_applied_and_what_is_held_add_up_to_what_came_in(wire, replicas):
    mesh = Mesh(f"full:update=sgd,wire={wire}", [torch.zeros(9, 31)], replicas)
    came_in = torch.zeros(9, 31)
    for _ in range(20):
        gradients = mesh.random_gradients()
        came_in += sum(own for (own,) in gradients) / replicas
        mesh.step(gradients, lr=1.0)
    held = sum(mesh.state("error", replica) for replica in range(replicas)) / replicas
    assert held.abs().max() > 1e-3
    torch.testing.assert_close(held - mesh.weights[0][0], came_in, rtol=0, atol=2e-5)
    assert mesh.replicas_agree()


@each_wire
@gathered_and_sliced
def test_zeros_stay_zeros(wire, replicas):
    mesh = Mesh(f"full:update=sgd,wire={wire}", [torch.zeros(70), torch.zeros(70)], replicas)
    for _ in range(3):
        mesh.step(
            [
                [torch.zeros(70), g.index_fill(0, torch.arange(9), 0)]
                for _, g in mesh.random_gradients()
            ]
        )
    unused, partly_used = mesh.weights[0]
    assert not unused.any() and not mesh.state("error").any()
    assert partly_used[:9].any() == wire.startswith("codebook")


@cache
def distance(wire, replicas, value):
    """Of the other weights from their gradients' sum, sixty steps after one had this value."""
    mesh = Mesh(f"full:update=sgd,wire={wire}", [torch.zeros(200)], replicas)
    first = [[torch.zeros(200)] for _ in range(replicas)]
    first[0][0][0] = value
    mesh.step(first, lr=1.0)
    mesh.run(60, lr=0.0)
    start, came_in = mesh.weights[0][0].clone(), torch.zeros(200)
    for _ in range(10):
        gradients = mesh.random_gradients()
        came_in += sum(own for (own,) in gradients) / replicas
        mesh.step(gradients, lr=1.0)
    assert start.isfinite().all()
    return (start - mesh.weights[0][0] - came_in)[1:].norm()


@each_wire
@gathered_and_sliced
@pytest.mark.parametrize("bad", [1e6, 3e38, float("nan"), float("inf")])
@pytest.mark.filterwarnings("ignore:the gradient of tensor 0")
def test_one_bad_value_does_no_lasting_harm(wire, replicas, bad):
    assert distance(wire, replicas, bad) < 1.5 * distance(wire, replicas, 0.0)


def priced(scheme, nodes, model="gpt2"):
    return sim.predict(model, scheme, sim.Cluster(nodes=nodes))


@pytest.mark.parametrize("nodes", [2, 8, 64])
def test_int4_costs_at_most_4_3_bits_a_value(nodes):
    bits = 32 * priced("full:wire=int4", nodes).payload_bytes / priced("full", nodes).payload_bytes
    assert 4.25 <= bits <= 4.3


def test_a_round_of_sparseloco_is_146_times_smaller_than_in_fp32():
    dense, sparse = (priced(s, 8, "llama-8b") for s in ("diloco:period=30", "sparseloco"))
    assert round(dense.payload_bytes / sparse.payload_bytes) == 146


@pytest.mark.parametrize(
    ("scheme", "messages"), [("gossip:period=1,wire=int4", 1), ("full:wire=int4", 2)]
)
def test_a_nodes_traffic_does_not_grow_with_the_nodes(scheme, messages):
    one = priced(scheme, 2).inter_node_bytes
    assert all(
        priced(scheme, nodes).inter_node_bytes < 1.01 * messages * one for nodes in (3, 8, 64)
    )
