"""Steps one by one, against hand-worked schedules and against `predict`'s averages."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import detonation as dt
import simulator as sim
from simulator.costs.clock import Clock

SHAPES = [(500, 500)] * 4
CLUSTER = sim.Cluster(nodes=2, bandwidth="1 MB/s", latency=0)
ONE_SECOND = {"compute_seconds": 1, "optimizer_seconds": 0}
TENSOR_SECONDS = CLUSTER.collective_seconds("all_reduce", 1e6)  # 1.07
UNLUCKY = sim.Stragglers(probability=0.1, slowdown=3, seed=1)


def seconds(scheme, steps, cluster=CLUSTER):
    return Clock(SHAPES, scheme, cluster, **ONE_SECOND).seconds(steps)


def predict(scheme, cluster=CLUSTER):
    return sim.predict(SHAPES, scheme, cluster, **ONE_SECOND)


def test_exchanges_fall_on_their_steps():
    sync = 1 + 4 * TENSOR_SECONDS
    assert seconds("diloco:period=3", range(6)) == pytest.approx([1, 1, sync] * 2, rel=1e-3)
    assert seconds("diloco:period=3", [8, 0]) == pytest.approx([sync, 1], rel=1e-3)
    assert seconds("diloco:period=3", []).size == 0


def test_a_delay_hides_as_many_steps_of_the_transfer():
    partly = seconds("diloco:period=4,delay=3", range(8))
    assert partly == pytest.approx([1] * 6 + [4 * TENSOR_SECONDS - 2, 1], rel=1e-3)
    hidden = predict("diloco:period=8,fragments=4,delay=2")
    assert hidden.step_seconds == hidden.peak_step_seconds == pytest.approx(1)
    assert hidden.comm_seconds == pytest.approx(4 * TENSOR_SECONDS / 8)


def test_sending_takes_compute_only_from_what_it_overlaps():
    busy = CLUSTER.replace(host_bandwidth="4 MB/s")
    hidden = predict("diloco:period=8,fragments=4,delay=2", busy)
    assert hidden.step_seconds == pytest.approx(1 + hidden.inter_node_bytes / 4e6)
    for waits_anyway in ("full", "diloco:period=4,delay=1"):
        expected = predict(waits_anyway).step_seconds
        assert predict(waits_anyway, busy).step_seconds == pytest.approx(expected)


@pytest.mark.parametrize("compute", [1, 10])
@pytest.mark.parametrize("scheme", ["full:delay=1", "random:fraction=1,delay=1"])
def test_a_late_mean_hides_behind_the_passes_and_not_behind_the_optimizer(scheme, compute):
    times = {"compute_seconds": compute, "optimizer_seconds": 0.5}
    step = 0.5 + max(compute, 4 * TENSOR_SECONDS)
    found = sim.predict(SHAPES, scheme, CLUSTER, **times)
    assert (found.step_seconds, found.peak_step_seconds) == pytest.approx((step, step), rel=1e-3)
    played = Clock(SHAPES, scheme, CLUSTER, **times).seconds(range(3))
    assert played == pytest.approx([compute + 0.5, step, step], rel=1e-3)


def test_a_late_means_second_collective_is_not_hidden():
    cluster = CLUSTER.replace(bandwidth="100 kB/s")
    prompt, late = (predict(f"powersgd:delay={delay}", cluster) for delay in (0, 1))
    assert late.comm_seconds == pytest.approx(prompt.comm_seconds)
    assert late.step_seconds == pytest.approx(1 + prompt.comm_seconds / 2)


def test_the_timeline_waits_for_a_late_mean_before_the_optimizer():
    times = {"compute_seconds": 1, "optimizer_seconds": 0.5}
    spans = sim.timeline(SHAPES, "full:delay=1", CLUSTER, steps=2, **times).spans
    node, link = spans.query("lane != 'link' and step == 1"), spans.query("lane == 'link'")
    assert node.activity.tolist() == ["compute", "waiting", "optimizer"]
    assert node.start_seconds.iloc[0] == pytest.approx(link.start_seconds.iloc[0])
    assert node.start_seconds.iloc[2] == pytest.approx(link.end_seconds.iloc[0])


def test_no_delay_outruns_a_full_link():
    found = predict("diloco:period=4,fragments=4,delay=3", CLUSTER.replace(bandwidth="100 kB/s"))
    assert found.step_seconds == pytest.approx(found.comm_seconds)


@settings(max_examples=30)
@given(st.data(), st.integers(1, 6), st.floats(0.2, 20))
def test_predict_is_the_clocks_mean_and_peak(data, period, megabytes):
    scheme = dt.DesLoc(
        period=period,
        state_periods=data.draw(st.tuples(*[st.sampled_from([1, 2, 3, 5, "never"])] * 2)),
        fragments=data.draw(st.integers(1, period)),
        delay=data.draw(st.integers(0, period - 1)),
        order=data.draw(st.sampled_from(["before", "after"])),
    )
    cluster = CLUSTER.replace(bandwidth=f"{megabytes} MB/s")
    steps, found = seconds(scheme, range(120, 240), cluster), predict(scheme, cluster)
    assert found.step_seconds == pytest.approx(steps.mean(), rel=1e-3 if scheme.delay else 1e-9)
    assert found.peak_step_seconds == pytest.approx(steps.max())


def test_a_cycle_of_a_billion_steps_is_not_walked():
    found = predict(dt.DesLoc(period=997, state_periods=(1009, 1013)))
    sync = CLUSTER.collective_seconds("all_reduce", 4e6)
    assert found.step_seconds == pytest.approx(1 + sync * (1 / 997 + 1 / 1009 + 1 / 1013))
    assert found.peak_step_seconds == pytest.approx(1 + 3 * sync)


def test_the_slowest_node_sets_the_pace():
    uneven = CLUSTER.replace(nodes=3, speed=[1, 0.25, 2])
    assert seconds("nosync", range(2), uneven) == pytest.approx([4, 4])
    assert predict("nosync", uneven).step_seconds == 4


def test_stragglers_are_seeded_and_do_not_depend_on_the_steps_asked_for():
    cluster = CLUSTER.replace(stragglers=UNLUCKY)
    steps = seconds("full", range(50), cluster)
    assert np.array_equal(steps[20:], seconds("full", range(20, 50), cluster))
    reseeded = cluster.replace(stragglers=sim.Stragglers(probability=0.1, slowdown=3, seed=2))
    assert not np.allclose(steps, seconds("full", range(50), reseeded))


def test_stragglers_cost_less_the_less_often_nodes_meet():
    cluster = CLUSTER.replace(nodes=8, stragglers=UNLUCKY)
    every_step, seldom, never = (
        predict(scheme, cluster).time["stragglers"] for scheme in ("full", "diloco", "nosync")
    )
    assert every_step == pytest.approx(2 * (1 - 0.9**8), rel=0.03)
    assert never == pytest.approx(2 * 0.1, rel=0.001)
    assert never < seldom < 0.3 * every_step


def test_a_delay_absorbs_stragglers():
    cluster = CLUSTER.replace(nodes=8, bandwidth="1 GB/s", stragglers=UNLUCKY)
    blocking, delayed = (f"diloco:period=4,delay={delay}" for delay in (0, 3))
    assert predict(delayed, cluster).step_seconds < 0.9 * predict(blocking, cluster).step_seconds
    played = seconds(delayed, range(4000), cluster).mean()
    assert predict(delayed, cluster).step_seconds == pytest.approx(played, rel=0.02)


def test_the_timeline_is_the_clock():
    scheme, cluster = "desloc:period=4,fragments=2,delay=1", CLUSTER.replace(stragglers=UNLUCKY)
    spans = sim.timeline(SHAPES, scheme, cluster, steps=30, **ONE_SECOND).spans
    assert list(spans.lane.unique()) == ["node 0", "node 1", "link"]
    ends = spans[spans.lane != "link"].groupby("step").end_seconds.max()
    assert ends.to_numpy() == pytest.approx(seconds(scheme, range(30), cluster).cumsum())
    for _, lane in spans.groupby("lane"):
        assert (lane.start_seconds.to_numpy()[1:] >= lane.end_seconds.to_numpy()[:-1] - 1e-9).all()


def test_the_timeline_as_a_trace_and_a_plot(tmp_path):
    timeline = sim.timeline(SHAPES, "diloco:period=2", CLUSTER, **ONE_SECOND)
    timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    sent = [event for event in events if event["name"] == "sending parameters"]
    assert [event["args"]["step"] for event in sent] == [1, 3]
    assert (sent[0]["ts"], sent[0]["dur"]) == pytest.approx((2e6, 4e6 * TENSOR_SECONDS), rel=1e-3)
    legend = [text.get_text() for text in timeline.plot().legends[0].get_texts()]
    assert legend == ["compute", "waiting", "sending parameters"]
    assert "<td>5 s</td>" in timeline._repr_html_()
    with pytest.raises(ValueError, match=r"choose from \.json"):
        timeline.save(tmp_path / "trace.txt")


def test_impossible_steps_are_refused():
    with pytest.raises(ValueError, match="count from 0"):
        seconds("full", [-1])
    with pytest.raises(ValueError, match="from 1 to 20,000"):
        sim.timeline(SHAPES, "full", CLUSTER, steps=10**9)


def test_too_many_stragglers_to_play_are_refused_with_the_limit():
    huge = CLUSTER.replace(nodes=10**6, stragglers=UNLUCKY)
    with pytest.raises(ValueError, match="limit on their product is 100,000,000"):
        sim.timeline(SHAPES, "diloco", huge)
    with pytest.raises(ValueError, match="up to 10,000 nodes"):
        sim.plan(SHAPES, huge)
    with pytest.raises(ValueError, match="the limit is 31 links in one sweep, not 100"):
        sim.sweep(SHAPES, "diloco:delay=1", huge, bandwidth=[f"{n} Mbps" for n in range(1, 101)])
    assert len(sim.timeline(SHAPES, "diloco", huge.replace(stragglers=None)).spans) > 200
