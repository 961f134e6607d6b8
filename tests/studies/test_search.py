"""How well a study searches, where it starts, and which trials it stops."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import qmc

import detonation as dt
import simulator as sim
from simulator.studies.proposals import propose
from simulator.studies.space import Space
from simulator.studies.stopping import StopIfHopeless, Stopped, limits
from tests.training.toys import regression

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range")


def search(space, loss, trials=12):
    earlier = []
    while len(earlier) < trials:
        earlier += [(point, loss(point)) for point in propose(space, earlier)]
    return earlier[:trials]


def spread_out(space, loss, trials=12):
    """The yardstick: the start, and a Latin hypercube over the whole of every range."""
    lengths = [space.bounds(path, [])[1] for path in space.ranges]
    places = qmc.LatinHypercube(len(lengths), seed=0).random(trials - 1) * lengths
    points = [
        {p: space.value(p, x) for p, x in zip(space.ranges, own, strict=True)} for own in places
    ]
    return [(point, loss(point)) for point in (space.start, *points)]


def bowl(space, seed, kind):
    """The excess over an optimum about a move away, where more momentum wants a lower rate."""
    generator = np.random.RandomState(seed)
    optimum = generator.normal(size=len(space.ranges))
    weights = [1, *generator.uniform(0.05, 0.5, len(optimum) - 1)]
    if kind == "outside the range":
        optimum[0] = 5

    def loss(point):
        moves = [space.place(p, point[p]) - space.place(p, space.start[p]) for p in space.ranges]
        rate, momentum, *rest = moves - optimum
        rate += 0.6 * momentum
        if kind == "cliff" and rate > 0.8:
            return math.inf
        heights = np.hypot(1, [rate, momentum, *rest]) - 1
        return float(weights @ heights + 0.6 * heights[0] * (rate > 0))

    return loss


@pytest.mark.parametrize("kind", ["skewed", "cliff", "outside the range"])
@pytest.mark.parametrize("scheme", ["full", "diloco"])
def test_twelve_trials_end_much_nearer_the_optimum_than_spreading_them_out(scheme, kind):
    space = Space(dt.parse_scheme(scheme), lr=None)

    def excess(method):
        found = [method(space, bowl(space, seed, kind)) for seed in range(8)]
        return np.mean([min(loss for _, loss in trials) for trials in found])

    assert excess(search) < min(0.4, 0.6 * excess(spread_out))


def test_a_range_is_widened_only_as_far_as_the_scheme_goes():
    space = Space(dt.DeMo(beta=0.9), lr=None)
    trials = search(space, lambda point: math.log(point["lr"] / 0.3) ** 2 - point["alpha"], 21)
    best, _ = min(trials, key=lambda trial: trial[1])
    assert space.ranges["lr"].high < 0.1 and best["lr"] == pytest.approx(0.3, rel=0.25)
    assert max(point["alpha"] for point, _ in trials) == 1


def test_a_rate_at_which_all_diverge_is_left_quickly():
    space = Space(dt.Full(), lr=None)
    trials = search(space, lambda point: math.inf if point["lr"] > 2e-5 else 1.0, 7)
    assert trials[-1][1] == 1


def test_a_start_is_tried_first_and_is_not_fixed(tmp_path, in_turn):
    def study(start, **more):
        options = {"steps": 4, "trials": 5, "seeds": 1, "folder": tmp_path, "executor": in_turn()}
        return sim.study(regression(), {"mine": "full:update=muon"}, start=start, **options | more)

    plain = study(None)
    given = study({"mine": ("full:update=muon(momentum=0.5)", 0.03)})
    assert (plain.trials["tuned"][0], plain.trials["lr"][0]) == ("full:update=muon", 0.02)
    assert given.trials["tuned"][0] == "full:update=muon(momentum=0.5)"
    assert given.trials["lr"][:3].tolist() == [0.03, 0.06, 0.015]
    assert given.trials["tuned"].nunique() > 1
    again = study(sim.Study.load(tmp_path), trials=1)
    assert again.table[["tuned", "lr"]].equals(given.table[["tuned", "lr"]])
    with pytest.raises(ValueError, match="shares no label"):
        sim.study(regression(), "full", start=given)


def stopped_at(losses, best):
    callback = StopIfHopeless(limits(best), len(best))
    try:
        for loss in losses:
            callback(SimpleNamespace(metrics={"loss": loss}))
    except Stopped as stopped:
        return stopped.args[0]
    return None


def test_only_a_trial_far_behind_the_best_is_stopped():
    best = 2 + 3 / (1 + np.arange(100))
    spiky = np.where(np.arange(100) == 49, 3.5, best)
    assert stopped_at(1.07 * best, best) is stopped_at(spiky, best) is None
    assert [stopped_at(factor * best, best) for factor in (1.3, 1.17)] == [25, 50]
    assert stopped_at([5, 4, math.nan], best) == 3
    assert stopped_at(10 * (best - 2), best - 2) == 25
    assert stopped_at(best - 1.9, best - 2) is None  # Several times a loss that is nearly zero.


def test_a_hopeless_trial_is_stopped_and_marked_but_none_of_the_first_wave(in_turn):
    start = {"sgd": ("full:update=sgd", 0.25)}
    options = {"steps": 20, "trials": 9, "seeds": 1, "start": start, "executor": in_turn()}
    trials = sim.study(regression(), {"sgd": "full:update=sgd"}, **options).trials
    hopeless = trials[trials["stopped_at"].notna() & ~trials["diverged"]]
    assert len(hopeless) and hopeless["trial"].min() >= 3 and hopeless["val_loss"].isna().all()
