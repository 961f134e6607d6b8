"""What a study tunes."""

from dataclasses import dataclass, replace

import pytest

import detonation as dt
import simulator as sim
from simulator.studies.proposals import propose
from simulator.studies.space import Space

ADAM = ["betas.0", "betas.1"]


def of(role, settings):
    return [f"{role}.{setting}" for setting in settings]


@pytest.mark.parametrize(
    ("scheme", "tuned"),
    [
        ("full:wire=bf16", of("update", ADAM)),
        ("full:update=adamw(betas=(0.9,0.999))", []),
        ("full:update=adamw(eps=1e-6)", of("update", ADAM)),
        ("full:update=sgd", []),
        ("nosync:update=muon", ["update.momentum"]),
        ("demo:topk=8", ["beta", "alpha"]),
        ("demo:alpha=1", ["beta"]),
        (dt.DeMo(alpha=1.0), ["beta"]),
        (replace(dt.DeMo(), beta=0.9), ["alpha"]),
        (sim.at_budget("random", 1 / 8), ["beta", "alpha"]),
        ("diloco", [*of("inner", ADAM), "outer.momentum", "outer_lr"]),
        (sim.at_budget("diloco", 1 / 8), [*of("inner", ADAM), "outer.momentum", "outer_lr"]),
        (dt.DiLoCo(inner="sign", outer=dt.SGD(momentum=0.9, nesterov=True)), ["outer_lr"]),
        ("diloco:inner=sign,outer=sgd,outer_lr=0.7,compress=demo(beta=0.9)", ["compress.alpha"]),
        ("desloc", of("inner", ADAM)),
    ],
    ids=str,
)
def test_what_the_user_wrote_stays_fixed(scheme, tuned):
    assert list(Space(dt.parse_scheme(scheme), lr=None).ranges) == ["lr", *tuned]


def test_a_budget_keeps_what_was_written_at_its_default():
    assert list(Space(sim.at_budget("demo:alpha=1", 1 / 8), lr=None).ranges) == ["lr", "beta"]


def test_an_edge_counts_only_where_the_scheme_would_go_further():
    space = Space(dt.DeMo(), lr=None)
    inside, outer = (
        {"lr": 0.004, "beta": 0.99, "alpha": 1.0},
        {"lr": 0.064, "beta": 0.5, "alpha": 0.1},
    )
    assert space.edges(inside, [inside]) == {}
    assert list(space.edges(outer, [outer])) == ["lr", "beta", "alpha"]
    assert list(space.edges(outer, [outer, outer | {"lr": 0.1, "beta": 0.2}])) == ["alpha"]


def rule_with(ranges):
    members = {"__annotations__": {"passes": int}, "passes": 2, "tunable": ranges}
    return dataclass(frozen=True, kw_only=True)(type("Mine", (dt.Sign,), members))()


def test_a_users_option_is_tuned_and_a_whole_one_stays_whole():
    space = Space(dt.Full(update=rule_with({"passes": dt.Range(1, 9)})), lr=0.1)
    assert [space.at(point)[0].update.passes for point in propose(space, [])] == [2, 4, 1]


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"pases": dt.Range(1, 9)}, "Mine.tunable, 'pases'; choose from passes"),
        ({"passes": (1, 9)}, "give a detonation.Range"),
        ({"passes": dt.Range(9, 1)}, "low must be below high"),
        ({"passes": dt.Range(0, 9, "log")}, r"low must be a number in \(0, inf\)"),
    ],
)
def test_a_bad_range_is_refused(ranges, message):
    with pytest.raises(ValueError, match=message):
        Space(dt.Full(update=rule_with(ranges)), lr=None)


@pytest.mark.parametrize("averager", ["powersgd", "pair", "full"])
def test_the_unused_update_of_a_compress_is_not_tuned(averager):
    space = Space(dt.DiLoCo(compress=averager), None)
    assert space.ranges == Space(dt.DiLoCo(), None).ranges
    assert {space.at(point)[0].compress for point in propose(space, [])} == {
        dt.parse_scheme(averager)
    }
