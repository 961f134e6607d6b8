"""Runs that raise, hang or lose their worker."""

import os
import time

import pytest
import torch

import simulator as sim
from tests.training.toys import regression, squared_error

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range")

SIGN = "full:update=sign"
SMALL = {"steps": 3, "trials": 3, "seeds": 1, "schedule": "constant"}


def fragile(mishap):
    """Its weight moves by the rate in each step, and only twice the default rate goes too far."""

    def model():
        layer = torch.nn.Linear(8, 1)
        torch.nn.init.zeros_(layer.bias)
        return layer

    def loss(model, batch):
        if 0.015 < model.bias < 0.05:
            mishap()
        return 0 * squared_error(model, batch) - model.bias.sum()

    return regression(model, loss)


def refuse():
    raise ValueError("too far")


def spin():
    while True:
        time.sleep(0.01)


def test_a_trial_that_raises_is_named_and_not_run_again(tmp_path, in_turn):
    for tasks in (4, 0):
        with pytest.warns(UserWarning, match="trial 1 failed with ValueError: too far"):
            executor = in_turn()
            found = sim.study(fragile(refuse), SIGN, folder=tmp_path, executor=executor, **SMALL)
        assert len(executor.tasks) == tasks
    assert found.trials["failure"].tolist() == ["", "ValueError: too far", ""]
    assert sim.Study.load(tmp_path).warnings == found.warnings


def test_a_trial_that_hangs_is_given_up(in_turn):
    sim.train(regression(), SIGN, steps=1)  # The first step in a process imports a great deal.
    with pytest.warns(UserWarning, match="trial 1 failed with TimeoutError: no step .* of 3 s"):
        found = sim.study(fragile(spin), SIGN, timeout=3, executor=in_turn(), **SMALL)
    assert found.table["lr"][0] == 0.004


def test_a_worker_that_dies_fails_only_its_own_trial(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    with pytest.warns(UserWarning, match="trial 1 failed with ChildProcessError: its worker died"):
        found = sim.study(fragile(lambda: os._exit(1)), SIGN, **SMALL)
    assert found.trials["val_loss"].notna().tolist() == [True, False, True]


def test_a_bug_reaches_the_user_and_leaves_no_result(tmp_path, in_turn, monkeypatch):
    def loss(model, batch):
        if len(batch[0]) == 8 and os.environ.get("BUG"):  # The folder's probe has smaller batches.
            raise KeyError("a bug")
        return squared_error(model, batch)

    options = SMALL | {"folder": tmp_path, "executor": in_turn()}
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="no trial ran to its end"):
        patch.setenv("BUG", "1")
        sim.study(regression(loss=loss), SIGN, **options)
    assert sim.study(regression(loss=loss), SIGN, **options).trials["val_loss"].notna().all()


def test_a_seed_that_fails_leaves_its_row_without_a_loss_until_it_is_run_again(tmp_path, in_turn):
    class Unlucky(in_turn):
        def submit(self, function, setting, choice):
            fails = len(self.tasks) == 2
            return super().submit((lambda *_: refuse()) if fails else function, setting, choice)

    options = {"steps": 3, "trials": 1, "seeds": 3, "folder": tmp_path}
    with pytest.warns(UserWarning, match="trial 0 seed 2 failed with ValueError: too far"):
        found = sim.study(regression(), SIGN, executor=Unlucky(), **options)
    assert found.table["val_loss"].isna().all() and found.table["verdict"][0] == "failed"
    assert str(sim.Study.load(tmp_path)) == str(found)
    again = sim.study(regression(), SIGN, executor=(executor := in_turn()), **options)
    assert [task["seed"] for task in executor.tasks] == [2] and not again.warnings
