"""Trials run on any executor, and stop cleanly."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pytest
from torch import nn

import detonation as dt
import simulator as sim
from simulator.studies import workers
from tests.training.toys import mlp, regression

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range")


def test_every_executor_gives_the_same_figures(tmp_path, in_turn, monkeypatch):
    distributed, submitit = map(pytest.importorskip, ("distributed", "submitit"))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")

    @dataclass(frozen=True, kw_only=True)
    class Halved(dt.Rule):  # No worker can import it.
        def direction(self, g, states, ages):
            return g.sign() / 2

    dropping = regression(lambda: mlp().insert(1, nn.Dropout()))
    run = partial(sim.study, dropping, dt.Full(update=Halved()), steps=6, trials=1)
    # submitit starts a process for each run, so the search is done once for all.
    run(seeds=[9], folder=tmp_path / "searched", executor=in_turn())

    def table(name, executor):
        folder = shutil.copytree(tmp_path / "searched", tmp_path / name)
        return run(seeds=1, folder=folder, executor=executor).table

    expected = table("in turn", in_turn())
    assert math.isnan(expected["val_loss_low"][0])  # One seed gives no interval.
    assert table("default", None).equals(expected)
    with ThreadPoolExecutor(2) as threads:
        assert table("threads", threads).equals(expected)
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    local |= {"n_workers": 1, "processes": False}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        assert table("dask", client.get_executor()).equals(expected)
    slurm = submitit.AutoExecutor(tmp_path / "logs", cluster="local")
    assert table("submitit", slurm).equals(expected)


def test_ctrl_c_never_strikes_while_a_pools_lock_is_held(monkeypatch):
    events = []

    def is_free(slot):
        signal.raise_signal(signal.SIGINT)
        events.append("released")
        return False

    monkeypatch.setattr(workers._Slot, "is_free", is_free)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            workers.Workers(1).dispatch()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert events == ["released"]


SCRIPT = """
import simulator as sim
from tests.training.toys import regression

sim.study(regression(), "full", steps=20, trials=6, seeds=1000, folder="{}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="is tried only with Linux's signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "a kill"])
def test_a_script_that_is_stopped_leaves_no_worker_and_loses_no_trial(stop, tmp_path, in_turn):
    folder = tmp_path / "study"
    (tmp_path / "script.py").write_text(SCRIPT.format(folder))
    process = subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"LOKY_MAX_CPU_COUNT": "1"},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while len(list(folder.glob("*/trial-?.json"))) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.send_signal(stop)
    process.communicate(timeout=60)  # Workers hold the pipe open for as long as they live.
    assert process.returncode == -stop
    kept, executor = len(list(folder.glob("*/trial-?.json"))), in_turn()
    sim.study(regression(), "full", steps=20, trials=6, folder=folder, executor=executor)
    assert sum(task["seed"] == 0 for task in executor.tasks) == 6 - kept
