"""Partitions and slow links, in network namespaces that the tests make."""

import os
import shutil

import pytest
import torch

from tests.elastic.scenarios import beside_the_others
from tests.support.elastic import s3
from tests.support.elastic.cluster import SEATS, Cluster, until
from tests.support.elastic.storm import KINDS, weather
from tests.support.links import Links

pytestmark = pytest.mark.skipif(
    not shutil.which("tc") or os.geteuid() != 0, reason="namespaces need root and iproute2"
)


@pytest.mark.parametrize("scheme", ["full", "random:fraction=1/2,wire=int8"])
def test_a_kill_in_the_middle_of_a_long_message_is_noticed_without_the_time_out(scheme, tmp_path):
    with Links(3, "10 Mbps") as links:
        place = {"host": links.address(0), "namespace": links.namespace(0)}
        with Cluster(tmp_path, scheme, 1, **place, width=200_000, timeout=600) as cluster:
            *survivors, victim = cluster.found(3, [links.namespace(n) for n in range(3)])
            until(lambda: min(links.sent_bytes()) > 300_000, "the exchange to be under way")
            victim.kill()
            links.set_rate("1 Gbps")
            results = [node.result() for node in survivors]
    assert all(map(torch.equal, results[0]["own"], results[1]["own"]))
    assert [len(nodes) for _, nodes, _ in results[0]["members"]] == [2]


def test_an_exchange_that_fills_a_slow_link_for_long_drops_nobody(tmp_path):
    # Averaging 2.3 million weights takes 10 seconds, against a time-out of 1. Heartbeats wait for
    # seconds behind it in the switch's queues, and the rendezvous shares a member's link.
    with Links(3, "10 Mbps", latency="5 ms") as links:
        links.set_sending_rate("100 Mbps")
        place = {"host": links.address(0), "namespace": links.namespace(0)}
        with Cluster(tmp_path, "full", 1, **place, width=190_000, timeout=1) as cluster:
            nodes = cluster.found(3, [links.namespace(n) for n in range(3)])
            results = [node.result() for node in nodes]
        assert min(links.sent_bytes()) > 12e6
    assert [result["members"] for result in results] == [[(0, (0, 1, 2), ())]] * 3


# The storms come last, since they start the next file's busier nodes, which a time-out of one
# second should not have to compete with.
@beside_the_others
def test_a_short_storm_ends_where_its_replay_does(folder):
    # Seed 0 cuts two nodes off from the other two. `weather` asserts that only one side trains on.
    with Links(SEATS + 1, "100 Mbps") as links:
        scheme = "diloco:period=4,delay=2,outer=sgd"
        *_, error, if_late = weather(links, folder, scheme, 1, ["partition", KINDS[0]], seed=0)
    assert error < 1e-5 < if_late


@pytest.mark.skipif(not s3.WEED, reason="the tests on S3 need SeaweedFS's weed command")
@beside_the_others
def test_nodes_that_cannot_reach_each_other_train_through_a_bucket(folder):
    with Links(SEATS + 1, "100 Mbps") as links:
        scheme = "diloco:period=4,outer=sgd"
        *_, error, if_wrong = weather(links, folder, scheme, 1, KINDS[:1], 0, is_bucket=True)
    assert error < 1e-5 < if_wrong
