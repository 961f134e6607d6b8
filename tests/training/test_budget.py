import pytest

import detonation as dt
import simulator as sim
from tests.training.toys import regression

SHAPES = [(256, 512), (512,), (100, 300)]


@pytest.mark.parametrize(
    "scheme",
    [
        "demo",
        "demo:flat=true,wire=sign",
        "random:wire=sign",
        "striding:wire=bf16",
        "powersgd",
        "demo:delay=1",
        "sparsemuloco:period=1,wire=bf16",
        "diloco:compress=powersgd(rank=32)",
        "diloco:compress=pair",
        "diloco:fragments=3,delay=2",
        "diloco:compress=random(fraction=1/2)",
        "desloc",
        "localadam",
        "localsgd",
    ],
)
def test_every_knob_meets_its_budget(scheme):
    cluster = sim.Cluster(nodes=2, gpus_per_node=2)
    chosen = sim.at_budget(scheme, 1 / 20, SHAPES, shards=2)
    sent, dense = (sim.predict(SHAPES, s, cluster).payload_bytes for s in (chosen, dt.Full()))
    assert type(chosen) is type(dt.parse_scheme(scheme))
    assert sent / dense == pytest.approx(1 / 20, rel=0.1)


def test_a_budget_holds_in_training():
    workload = regression()
    schemes = ["full", sim.at_budget("diloco", 1 / 4, workload)]
    assert sim.compare(workload, schemes, steps=8).table["compression"][1] == 4


def test_state_periods_keep_their_ratio():
    scheme = sim.at_budget(dt.DesLoc(period=10, state_periods=(20, "never")), 1 / 40)
    assert (scheme.period, scheme.state_periods) == (60, (120, "never"))


def test_a_coarse_knob_warns():
    with pytest.warns(UserWarning, match="nearest to a share of 0.7, and sends 0.5"):
        assert sim.at_budget("striding", 0.7).fraction == 1 / 2


@pytest.mark.parametrize(
    ("scheme", "share", "message"),
    [
        ("full", 0.1, "no topk, fraction, rank or period"),
        ("demo", 16, r"share must be a number in \(0, 1\]"),
        ("demo", 1e-6, "out of this scheme's reach: demo:topk=1 "),
        ("random:wire=sign", 0.5, "reach: random:fraction=1.0,wire=sign .* sends 0.0625"),
        ("random", 1e-8, "out of this scheme's reach"),
    ],
)
def test_an_impossible_budget_is_refused(scheme, share, message):
    with pytest.raises(ValueError, match=message):
        sim.at_budget(scheme, share)
