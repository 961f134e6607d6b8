import pytest

import simulator as sim

MATRIX = [(1000, 1024)]
BYTES, FRAMING = 4 * 1000 * 1024, (1448 + 1.5 * 66) / 1448
NO_WORK = {"compute_seconds": 0, "optimizer_seconds": 0}
SITES = sim.Cluster(
    nodes=8,
    gpus_per_node=2,
    bandwidth="400 Gbps",
    latency=0,
    sites=4,
    wan_bandwidth="1 MB/s",
    wan_latency=0,
)
ROUND_THE_WORLD = [[0, "10 ms", "90 ms", "10 ms"], ["10 ms", 0, "10 ms", "90 ms"]]
ROUND_THE_WORLD += [["90 ms", "10 ms", 0, "10 ms"], ["10 ms", "90 ms", "10 ms", 0]]


def test_a_replica_is_a_site_and_only_its_exchange_leaves_it():
    found = sim.predict(MATRIX, "full", SITES, **NO_WORK)
    assert found.payload_bytes == BYTES / 4
    assert found.inter_site_bytes == pytest.approx(1.5 * BYTES * FRAMING, rel=1e-3)
    assert found.step_seconds == pytest.approx(found.inter_site_bytes / 1e6, rel=1e-3)
    silent = sim.predict(MATRIX, "nosync", SITES, **NO_WORK)
    assert silent.inter_site_bytes == 0 < silent.inter_node_bytes
    assert silent.bottleneck == "inside the site" and silent.step_seconds < 1e-3


def test_sites_of_one_node_are_nodes():
    flat = sim.Cluster(nodes=4, gpus_per_node=2, bandwidth="1 MB/s", latency="30 ms")
    sites = SITES.replace(nodes=4, wan_latency="30 ms")
    for scheme in ("full", "demo", "diloco:wire=int4", "gossip"):
        one, other = (sim.predict(MATRIX, scheme, own) for own in (flat, sites))
        assert other.step_seconds == pytest.approx(one.step_seconds, rel=1e-4)


def test_replicas_at_one_site_share_its_link():
    def sent(scheme):
        by_site, by_node = (sim.predict(MATRIX, scheme, SITES, shards=n) for n in (4, 2))
        return by_node.inter_site_bytes / by_site.inter_site_bytes

    assert sent("full") == pytest.approx((7 / 8) / (3 / 4), rel=1e-3)  # One ring, in and out.
    # Its all-to-all goes from each of two nodes to six others, and its all-gather is a ring.
    assert sent("full:wire=int4") == pytest.approx((2 * 6 / 8 + 7 / 8) / (2 * 3 / 4), rel=0.01)


def test_a_replica_over_two_sites_puts_fsdp_between_them():
    found = sim.predict(MATRIX, "nosync", SITES, shards=8, **NO_WORK)
    assert found.inter_site_bytes == pytest.approx(7 / 8 * 2 * BYTES * FRAMING, rel=1e-3)
    assert found.bottleneck == "bandwidth"


def test_all_wait_for_the_worst_site():
    def step(**changes):
        return sim.predict("gpt2", "diloco", SITES.replace(**changes)).step_seconds

    assert step(wan_bandwidth=["1 Gbps"] * 3 + ["1 MB/s"]) == step()
    assert step(speed=[1, 1, 0.5, 1]) == step(speed=0.5) > step()


def test_a_ring_crosses_only_between_neighbours_and_a_swap_between_any():
    def added(scheme, order):
        matrix = [[ROUND_THE_WORLD[a][b] for b in order] for a in order]
        far, near = (SITES.replace(wan_latency=own) for own in (matrix, 0))
        seconds = [sim.predict(MATRIX, scheme, own).comm_seconds for own in (far, near)]
        return seconds[0] - seconds[1]

    assert added("full", [0, 1, 2, 3]) == pytest.approx(6 * 0.01)
    assert added("full", [0, 2, 1, 3]) == pytest.approx(6 * 0.05)
    assert added("gossip:period=1", [0, 1, 2, 3]) == pytest.approx(0.09)


def test_a_file_keeps_everything(tmp_path):
    cluster = SITES.replace(
        wan_latency=ROUND_THE_WORLD,
        wan_bandwidth=["1 Gbps"] * 3 + ["1 MB/s"],
        speed=[1, 1, 0.5, 1],
        gpu_hour_price=2.5,
        egress_gb_price=0,
        node_mtbf="2000 h",
        restart_time="3 min",
    )
    cluster.save(tmp_path / "sites.toml")
    assert sim.Cluster.load(tmp_path / "sites.toml") == cluster


def test_a_sweep_over_the_links_between_sites_is_what_predict_says():
    grid = {"wan_bandwidth": ["1 Mbps", "1 Gbps"], "wan_latency": ["1 ms", "80 ms"]}
    table = sim.sweep(MATRIX, "diloco", SITES, **grid, period=[10, 30])
    for row in table.itertuples():
        links = {"wan_bandwidth": f"{row.wan_bandwidth_mbps} Mbps"}
        cluster = SITES.replace(**links, wan_latency=f"{row.wan_latency_ms} ms")
        found = sim.predict(MATRIX, f"diloco:period={row.period}", cluster)
        assert row.step_seconds == pytest.approx(found.step_seconds)
    assert len(table) == 8 and len(sim.plot_sweep(table, x="period").axes) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sites": 3}, "8 nodes do not divide among 3 sites"),
        ({"wan_bandwidth": None}, "need a wan_bandwidth and a wan_latency"),
        ({"wan_bandwidth": ["1 Gbps"] * 8}, "8 entries for 4 sites"),
        ({"wan_latency": ["1 ms"] * 4}, "a matrix of 4 x 4"),
        ({"wan_latency": [["1 ms"] * 4] * 4}, "0 on its diagonal"),
        ({"gpu_hour_price": -1}, "gpu_hour_price must be"),
        ({"node_mtbf": 2000}, "node_mtbf.*no unit"),
        ({"node_mtbf": 0}, "node_mtbf"),
    ],
)
def test_bad_sites_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        SITES.replace(**changes)
