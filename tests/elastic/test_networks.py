"""Partitions and slow links, in network namespaces that the tests make."""

import os
import shutil

import pytest

from tests.benchmarks.churn import KINDS, weather
from tests.benchmarks.links import Links
from tests.elastic.cluster import SEATS, Cluster

pytestmark = pytest.mark.skipif(
    not shutil.which("tc") or os.geteuid() != 0, reason="namespaces need root and iproute2"
)


def test_a_short_storm_ends_where_its_replay_does(tmp_path):
    # Seed 0 cuts two nodes off from the other two. `weather` asserts that only one side trains on.
    with Links(SEATS + 1, "100 Mbps") as links:
        scheme = "diloco:period=4,delay=2,outer=sgd"
        *_, error, if_late = weather(links, tmp_path, scheme, 1, ["partition", KINDS[0]], seed=0)
    assert error < 1e-4 < if_late


def test_an_exchange_that_fills_a_slow_link_for_long_drops_nobody(tmp_path):
    # 2.3 million weights in float32 take 10 seconds to average, against a time-out of 3.
    with Links(4, "10 Mbps") as links:
        place = {"host": links.address(3), "namespace": links.namespace(3)}
        with Cluster(tmp_path, "full", 1, **place, width=190_000, timeout=3) as cluster:
            nodes = cluster.found(3, [links.namespace(n) for n in range(3)])
            results = [node.result() for node in nodes]
        assert min(links.sent_bytes()[:3]) > 3 * 3 * 10e6 / 8
    assert [result["members"] for result in results] == [[(0, (0, 1, 2), ())]] * 3
