"""Longer runs, in which a scheme reaches the baseline's loss."""

import math

import numpy as np
import pytest

import simulator as sim
from simulator.studies.extension import ladder, length_to_target
from tests.training.toys import regression


def lengthen(needed, luck=0.0):
    """A power law that meets the target at `needed` steps, and a seed that is off by `luck`."""

    def loss(steps):
        return 1.5 + 5 * steps**-0.3

    estimated, measured = [], []
    found = length_to_target(
        ladder(1000, 4, cycle=1),
        1000,
        loss(1000),
        loss(needed),
        estimate=lambda steps: estimated.append(steps) or loss(steps) - luck,
        measure=lambda steps: measured.append(steps) or loss(steps),
    )
    return found, estimated, measured


@pytest.mark.parametrize("needed", [1010, 1300, 1900, 2500, 3900])
def test_the_shortest_length_that_is_enough_is_found_with_few_runs(needed):
    found, estimated, measured = lengthen(needed)
    assert found == min(length for length in ladder(1000, 4, cycle=1) if length >= needed)
    assert len(estimated) <= 3 and measured == [found]


def test_a_hopeless_scheme_costs_two_runs_and_a_lucky_seed_does_not_decide():
    assert lengthen(20_000) == (None, [2000, 4000], [])
    found, _, measured = lengthen(2100, luck=0.03)
    assert measured[0] < 2100 <= found == measured[-1]


def test_a_study_reports_the_length_at_which_all_seeds_reach_the_baselines_loss(tmp_path, in_turn):
    schemes = {
        "fast": "full:update=sign",
        "slow": "diloco:period=3,inner=sign,outer=sgd,outer_lr=0.6",
    }
    cluster = sim.Cluster(bandwidth="100 kbps")
    options = {"steps": 12, "lr": 0.005, "trials": 1, "seeds": 2, "folder": tmp_path}

    def study(executor, **more):
        with pytest.warns(UserWarning, match="slow: the run holds only 4 of its rounds of 3 steps"):
            return sim.study(regression(), schemes, cluster, executor=executor, **options, **more)

    assert math.isnan(study(in_turn()).table["steps_to_target"][1])
    found = study(executor := in_turn(), extend=4)
    assert all(task["steps"] % 3 == 0 for task in executor.tasks)
    fast, slow = found.table.itertuples()
    steps = int(slow.steps_to_target)
    runs = [
        sim.train(regression(), slow.tuned, cluster, steps=steps, lr=0.005, seed=seed)
        for seed in (1, 2)
    ]
    assert 12 < steps <= 48 and np.mean([run.val_loss for run in runs]) <= fast.val_loss
    assert slow.seconds_to_target == pytest.approx(runs[0].seconds)
    assert slow.bytes_to_target == runs[0].history["bytes"].iloc[-1]
    assert slow.speedup == pytest.approx(fast.seconds_to_target / runs[0].seconds)
    assert slow.gap_percent == pytest.approx(100 * (slow.val_loss / fast.val_loss - 1))
    assert sim.Study.load(tmp_path).table.equals(found.table)
    assert study(in_turn(most=0), extend=4).table.equals(found.table)
