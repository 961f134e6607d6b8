import csv
import io
import itertools
import math

import pandas as pd
import pytest
from torch import nn

import simulator as sim
from simulator.costs.analysis.outcome import RESULTS
from simulator.palette import colour

SHAPES = [(2048, 2048)] * 3 + [(100,)]
CLUSTER = sim.Cluster(nodes=4, gpus_per_node=8, bandwidth="1 Gbps", latency="10 ms")
CARD = {"memory": "8 GB", "memory_bandwidth": "1 TB/s"}


@pytest.mark.parametrize("shards", [None, 1, 4])
def test_every_row_of_a_sweep_is_what_predict_says(shards):
    # The sign wire changes its messages at 8 and at 128 replicas, and one node sends nothing.
    schemes = ["random:wire=sign", "demo:update=muon", "diloco:period=4,fragments=2,delay=3"]
    grid = {
        "nodes": [200, 2, 8, 4],
        "bandwidth": ["10 Mbps", "10 Gbps"],
        "backend": ["nccl", "gloo"],
    }
    base, options = sim.Cluster(gpus_per_node=2), {"shards": shards, "total_tokens": "1B"}
    grid["nodes"] += [1] * (shards != 4)
    table = sim.sweep(SHAPES, schemes, base, **grid, **options)
    points = itertools.product(schemes, *grid.values())
    for row, (scheme, *values) in zip(table.to_dict("records"), points, strict=True):
        cluster = base.replace(**dict(zip(grid, values, strict=True)))
        alone = sim.predict(SHAPES, scheme, cluster, **options)
        assert (row["scheme"], row["nodes"], row["backend"]) == (scheme, values[0], values[2])
        assert {n: None if pd.isna(row.get(n)) else row[n] for n in RESULTS} == pytest.approx(
            {n: getattr(alone, n) for n in RESULTS}
        )


def test_any_option_can_be_swept():
    stragglers = sim.Stragglers(probability=0.5, slowdown=2)
    clusters = [CLUSTER, CLUSTER.replace(device="a100", stragglers=stragglers)]
    table = sim.sweep(["gpt2", "t5-small"], "full", clusters, batch_size=[1, 64])
    assert table[["model", "batch_size", "device"]].to_numpy().tolist()[2:5] == [
        ["gpt2", 64, "h100"],
        ["gpt2", 64, "a100"],
        ["t5-small", 1, "h100"],
    ]
    assert table.step_seconds[3] == pytest.approx(
        sim.predict("gpt2", "full", clusters[1], batch_size=64).step_seconds
    )


def test_a_sweep_holds_numbers_and_shows_units():
    table = sim.sweep(SHAPES, "full", bandwidth=["100 Mbps", "2.5 Gbps"])
    assert table.bandwidth_mbps.tolist() == [100, 2500]
    assert "2.5 Gbps" in str(table) and "50.3 MB" in table._repr_html_()
    assert "2500.0" in str(table[["bandwidth_mbps"]])


def test_a_sweep_fits_a_terminal_and_no_two_rows_look_alike():
    cards = [sim.Device(name="mine", tflops=n, **CARD) for n in (50, 100)]
    schemes = ["full", "full:wire=bf16", "diloco:period=7,fragments=2,delay=1,mix=0.5,wire=int4"]
    table = sim.sweep([nn.Linear(8, 8), nn.Linear(9, 9)], schemes, device=cards, period=[2, 3])
    assert max(map(len, str(table).splitlines())) <= 100
    assert not table.duplicated(["model", "scheme", "device", "period"]).any()
    assert "full:wire=fp32" in str(table) and "period=7" not in str(table)
    lives = sim.sweep(SHAPES, schemes[2], node_mtbf=["5 h", "50 h"], total_tokens="1T")
    assert "goodput" in str(lives).splitlines()[0] and "memory_bytes" in str(lives)


def test_a_name_is_text_in_the_csv_of_a_sweep_and_of_any_part_of_it():
    table = sim.sweep(SHAPES, "full", device=["h100", sim.Device(name="=1+1", tflops=1, **CARD)])
    table["change"] = -1.5
    for part in (table, table.query("nodes == 2"), table.set_index("device")):
        _, row = csv.DictReader(io.StringIO(part.to_csv()))
        assert (row["device"], row["change"]) == ("'=1+1", "-1.5")
    assert table.device[1] == "=1+1"


def test_a_plot_has_a_line_for_each_scheme_and_a_panel_for_each_other_value():
    table = sim.sweep(SHAPES, ["full", "demo"], nodes=[2, 4, 8], latency=["1 ms", "1 s"])
    figure = sim.plot_sweep(table)
    titles = [axes.get_title() for axes in figure.axes]
    assert titles == ["One-way latency: 1 ms", "One-way latency: 1 s"]
    line = figure.axes[1].lines[1]
    assert line.get_color() == colour("demo")
    shown = table.query("scheme == 'demo' and latency_ms == 1000")
    assert line.get_ydata().tolist() == shown.step_seconds.tolist()
    with pytest.raises(ValueError, match="unknown column 'speed'"):
        sim.plot_sweep(table, y="speed")
    with pytest.raises(ValueError, match="nothing to plot against"):
        sim.plot_sweep(table.head(1))


def test_the_map_shows_gathering_lose_to_reducing_as_nodes_grow():
    table = sim.sweep(SHAPES, ["demo", "random"], nodes=[2, 256], bandwidth=["1 Mbps", "5 Mbps"])
    figure = sim.plot_fastest(table)
    winners = [text.get_text() for text in figure.legends[0].get_texts()]
    cells = figure.axes[0].collections[0].get_array().tolist()
    assert [[winners[code] for code in row] for row in cells] == [
        ["demo:topk=32"] * 2,
        ["random:fraction=1/16"] * 2,
    ]
    with pytest.raises(ValueError, match="this sweep varies nodes, bandwidth_mbps"):
        sim.plot_fastest(table, x="latency")


def test_the_map_passes_over_what_does_not_fit():
    options = {
        "batch_size": 1,
        "recompute": True,
        "nodes": [2, 4],
        "bandwidth": ["1 Mbps", "2 Mbps"],
    }
    table = sim.sweep(
        "llama-13b", ["diloco", "random"], CLUSTER.replace(device="a100-40gb"), **options
    )
    assert table.scheme[table.step_seconds.idxmin()] == "diloco"
    legend = [text.get_text() for text in sim.plot_fastest(table).legends[0].get_texts()]
    assert legend == ["random:fraction=1/16", "diloco:period=100 (nowhere fastest)"]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"node": [1]}, "unknown option 'node'; choose from nodes"),
        ({"nodes": []}, "nodes has no values"),
        ({"nodes": [2, 3], "shards": 2}, "2 shards do not fit 3 nodes"),
        ({"nodes": range(1, 2001), "seq_len": range(1, 2001)}, "4,000,000 points, about 2.0 GB"),
        ({"nodes": range(1, 10**12)}, "the limit is 1,000,000"),
    ],
)
def test_bad_grids_are_refused(grid, message):
    with pytest.raises(ValueError, match=message):
        sim.sweep(SHAPES, "full", **grid)


@pytest.mark.parametrize("scheme", ["demo", "diloco:fragments=4,delay=2"])
def test_the_needed_bandwidth_just_reaches_the_target(scheme):
    (mbps,) = sim.plan("olmo-1b", CLUSTER, [scheme], utilisation=0.5).needed_bandwidth_mbps
    enough, less = (
        sim.predict("olmo-1b", scheme, CLUSTER.replace(bandwidth=f"{share * mbps} Mbps"))
        for share in (1, 0.998)
    )
    assert less.utilisation < 0.5 <= enough.utilisation


def test_no_bandwidth_makes_up_for_latency():
    ranking = sim.plan("gpt2", CLUSTER.replace(latency="1 s"), ["demo", "nosync"], utilisation=0.5)
    assert ranking.needed_bandwidth_mbps.tolist() == [0, math.inf]
    assert ranking.bottleneck.tolist() == ["compute", "latency"]
    assert "out of reach" in str(ranking)


def test_what_does_not_fit_comes_last():
    options = {"batch_size": 1, "recompute": True}
    cluster = CLUSTER.replace(device="a100-40gb")
    ranking = sim.plan("llama-13b", cluster, ["diloco", "random"], **options)
    assert ranking[["scheme", "fits"]].to_numpy().tolist() == [["random", True], ["diloco", False]]
    assert "None fits" in str(sim.plan("llama-70b", cluster, ["diloco"], **options))
