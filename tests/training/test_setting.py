"""The standard setting's defaults, and comparisons that run in several processes."""

import os
import warnings
from dataclasses import dataclass

import pytest

import detonation as dt
import simulator as sim
from simulator.training import parallel
from simulator.training.setting import STANDARD_CLUSTER, steps_for, warn_if_text_repeats
from tests.training.toys import regression, squared_error


@pytest.mark.parametrize(
    ("size", "options", "steps"),
    [({}, {}, 1680), ({"width": 128}, {}, 5280), ({}, {"batch_size": 8, "accumulate": 2}, 480)],
)
def test_the_standard_run_has_twenty_tokens_a_weight(size, options, steps):
    workload = sim.load_workload("standard", **size)
    assert steps_for(workload, STANDARD_CLUSTER, options) == steps


def test_other_workloads_keep_their_defaults():
    assert steps_for(regression(), STANDARD_CLUSTER, {}) == 400
    assert sim.train(regression(), "full", steps=1).cluster == sim.Cluster()
    assert sim.train("standard", "full", steps=1).cluster == STANDARD_CLUSTER


def test_text_that_would_be_seen_twice_is_warned_of():
    workload = sim.load_workload("standard")
    with warnings.catch_warnings(action="error"):
        warn_if_text_repeats(workload, 4 * 1680, 32)
    with pytest.warns(UserWarning, match="lasts for 8,716 of these 9,000 steps"):
        warn_if_text_repeats(workload, 9000, 32)


def test_workers_give_the_same_runs_and_pass_on_warnings():
    @dataclass(frozen=True, kw_only=True)
    class Clamped(dt.Rule):
        def direction(self, g, states, ages):
            return g.clamp(-1, 1)

    def loss(model, batch):
        warnings.warn(f"process {os.getpid()}", stacklevel=1)
        return squared_error(model, batch)

    schemes, workload = ["diloco:period=2", dt.Full(update=Clamped())], regression(loss=loss)
    found, processes = [], []
    for workers in (1, 2):
        with pytest.warns(UserWarning, match="process") as caught:
            found.append(sim.compare(workload, schemes, steps=4, workers=workers))
        processes.append({str(each.message) for each in caught})
    assert len(processes[0]) == 1
    assert processes[1] - processes[0]
    for here, there in zip(*(each.values() for each in found), strict=True):
        assert here.history.equals(there.history)
        assert here.scheme == there.scheme


def test_only_long_runs_without_callbacks_are_worth_a_process(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 3)
    workload = sim.load_workload("standard")
    counts = [
        parallel._workers_worth_starting(workload, STANDARD_CLUSTER, 4, options)
        for options in ({}, {"steps": 10}, {"callbacks": [print]})
    ]
    assert counts == [3, 1, 1]
