"""Collectives against figures worked out by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import simulator as sim
from simulator.costs.hardware.collectives import KINDS, Group, collective_cost

BACKENDS = ["nccl", "gloo"]
FRAMING = (1448 + 1.5 * 66) / 1448  # a full packet, its headers, and half an acknowledgement


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("nodes", [2, 5])
def test_a_large_all_reduce_is_a_ring(backend, nodes):
    cluster = sim.Cluster(nodes=nodes, bandwidth="100 MB/s", latency=0, backend=backend)
    expected = 2 * (nodes - 1) / nodes * FRAMING
    assert cluster.collective_seconds("all_reduce", 1e8) == pytest.approx(expected, rel=1e-3)


def test_a_small_all_reduce_is_a_tree_on_nccl_and_a_ring_on_gloo():
    cluster = sim.Cluster(nodes=64, bandwidth="100 Gbps", latency="1 ms")
    assert cluster.collective_seconds("all_reduce", 8) == pytest.approx(2 * 6e-3, rel=0.01)
    # Each of the 2 x 63 hops waits for the receiver's announcement and then for the data.
    on_gloo = cluster.replace(backend="gloo").collective_seconds("all_reduce", 8)
    assert on_gloo == pytest.approx(2 * 63 * 2e-3, rel=0.01)


def test_a_small_all_gather_is_a_tree_only_with_one_rank_on_each_node():
    cluster = sim.Cluster(nodes=64, bandwidth="100 Gbps", latency="1 ms")
    assert cluster.collective_seconds("all_gather", 512) == pytest.approx(6e-3, rel=0.01)
    ring = cluster.replace(gpus_per_node=2).collective_seconds("all_gather", 512)
    assert ring == pytest.approx(64e-3, rel=0.01)


@pytest.mark.parametrize(("backend", "trips"), [("nccl", 1), ("gloo", 2)])
@pytest.mark.parametrize("nodes", [2, 5, 64])
def test_a_swap_and_an_all_to_all_do_not_grow_with_the_nodes(backend, trips, nodes):
    cluster = sim.Cluster(nodes=nodes, bandwidth="100 MB/s", latency="50 ms", backend=backend)
    for kind, share in (("swap", 1), ("all_to_all", (nodes - 1) / nodes)):
        expected = share * FRAMING + trips * 0.05
        assert cluster.collective_seconds(kind, 1e8) == pytest.approx(expected, rel=1e-3)
    assert cluster.replace(gpus_per_node=4).collective_seconds("swap", 1e8) > 4


def test_gloo_carries_two_segments_each_round_trip():
    cluster = sim.Cluster(nodes=2, bandwidth="100 Tbps", latency="50 ms", backend="gloo")
    assert cluster.collective_seconds("all_reduce", "200 MiB") == pytest.approx(10, rel=1e-3)


def test_gloo_reduce_scatter_moves_twice_the_bytes():
    cluster = sim.Cluster(nodes=4, latency=0)
    nccl, gloo = (
        cluster.replace(backend=name).collective_seconds("reduce_scatter", 1e9) for name in BACKENDS
    )
    assert gloo / nccl == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_on_two_nodes_follow_the_link_between_nodes_only(backend, kind):
    cluster = sim.Cluster(nodes=2, gpus_per_node=1, backend=backend)
    seconds = cluster.collective_seconds(kind, 1e7)
    crippled = cluster.replace(intra_bandwidth="1 kbps", intra_latency="1 s")
    assert crippled.collective_seconds(kind, 1e7) == seconds
    assert cluster.replace(bandwidth="100 Mbps").collective_seconds(kind, 1e7) > 9 * seconds


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_one_node_sends_nothing_to_others(backend, kind):
    network = sim.Cluster(nodes=1, bandwidth="1 kbps", latency="1 s", backend=backend).network()
    cost = collective_cost(kind, 1e7, Group(8, 8), network)
    assert cost.node_bytes == 0
    assert 0 < cost.seconds < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_message_costs_a_latency(backend, kind):
    cluster = sim.Cluster(nodes=2, latency="50 ms", backend=backend)
    assert cluster.collective_seconds(kind, 1) >= 0.05
    many = 100 * cluster.collective_seconds(kind, 1e4)
    assert many > cluster.collective_seconds(kind, 1e6) + 99 * 0.05 * 0.99


def test_groups_share_their_nodes_link():
    network = sim.Cluster(latency=0, backend="gloo").network()
    alone, shared = (
        collective_cost("all_gather", 1e8, Group(4, 1, sharing), network, direct=True)
        for sharing in (1, 8)
    )
    assert alone.node_bytes == pytest.approx(0.75e8 * FRAMING, rel=1e-3)
    assert shared[:2] == pytest.approx((8 * alone.seconds, 8 * alone.node_bytes))


def test_the_worst_link_sets_the_pace():
    uneven = sim.Cluster(bandwidth=["1 Gbps", "10 Mbps"], latency=["9 ms", "1 ms"])
    worst = sim.Cluster(bandwidth="10 Mbps", latency="9 ms")
    assert uneven.collective_seconds("all_reduce", 1e6) == worst.collective_seconds(
        "all_reduce", 1e6
    )


@given(
    st.sampled_from(BACKENDS),
    st.sampled_from(KINDS),
    st.integers(2, 300),
    st.integers(1, 8),
    st.integers(1, 10**10),
)
def test_no_collective_beats_the_link_and_better_links_never_hurt(backend, kind, nodes, gpus, size):
    cluster = sim.Cluster(nodes=nodes, gpus_per_node=gpus, backend=backend)
    seconds = cluster.collective_seconds(kind, size)
    assert seconds > size * (nodes - 1) / nodes / cluster.bandwidth
    assert cluster.replace(bandwidth="2 Gbps").collective_seconds(kind, size) < seconds
    assert cluster.replace(latency="0.5 ms").collective_seconds(kind, size) < seconds


def test_bad_collectives_are_refused():
    with pytest.raises(ValueError, match="choose from all_reduce"):
        sim.Cluster().collective_seconds("broadcast", 1)
    with pytest.raises(ValueError, match="nbytes must be"):
        sim.Cluster().collective_seconds("all_reduce", -1)
