"""A study's figures, its folder and its executors."""

import csv
import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from torch import nn

import detonation as dt
import simulator as sim
from simulator.studies import workers
from simulator.studies.frontier import efficient, plot_frontier
from simulator.studies.standard import stored_entries
from tests.training.toys import mlp, regression

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range")

SLOW = sim.Cluster(nodes=4, bandwidth="100 kbps")
HOSTILE = "=1+1 | <b>$a_b$</b> & \\x\n[y]"
SCHEMES = {
    "dense": "full",
    "again": "full:wire=bf16",
    HOSTILE: "random:fraction=1/50",
    "muon": "full:update=muon",
}
SMALL = {"steps": 6, "trials": 2, "seeds": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def found(folder, in_turn):
    return sim.study(
        regression(), SCHEMES, SLOW, steps=20, trials=7, seeds=4, folder=folder, executor=in_turn()
    )


def test_every_scheme_has_equal_trials_and_its_best_runs_on_the_same_fresh_seeds(found):
    assert (
        found.trials.groupby("scheme").size().tolist() == found.table["trials"].tolist() == [7] * 4
    )
    for row in found.table.itertuples():
        best = found.trials[found.trials["scheme"] == row.scheme].nsmallest(1, "val_loss").iloc[0]
        assert (row.tuned, row.lr) == (best.tuned, best.lr)
        assert [run.seed for run in found.runs[row.scheme]] == [1, 2, 3, 4]
    again = sim.train(regression(), row.tuned, SLOW, steps=20, lr=row.lr, seed=4)
    assert again.val_loss == pytest.approx(found.runs["muon"][3].val_loss, rel=1e-5)


def test_intervals_are_students_and_differences_are_paired(found):
    losses = {label: [run.val_loss for run in runs] for label, runs in found.runs.items()}
    row = found.table.set_index("scheme").loc[HOSTILE]
    own = stats.ttest_1samp(losses[HOSTILE], 0).confidence_interval()
    paired = stats.ttest_rel(losses[HOSTILE], losses["dense"]).confidence_interval()
    assert (row.val_loss_low, row.val_loss_high) == pytest.approx(own)
    assert (row.difference_low, row.difference_high) == pytest.approx(paired)
    assert found.table["verdict"].tolist()[:3] == ["baseline", "no clear difference", "worse"]
    assert found.difference("dense", HOSTILE).verdict == "better"


def test_time_to_the_baselines_loss_is_read_off_the_mean_curve(found):
    table = found.table.set_index("scheme")
    curve = pd.concat([run.history for run in found.runs["dense"]]).groupby("step").mean()
    first = curve[curve["val_loss"] <= table["val_loss"]["dense"] * (1 + 1e-12)].iloc[0]
    assert table["seconds_to_target"]["dense"] == pytest.approx(first["seconds"])
    assert table["bytes_to_target"]["dense"] == first["bytes"]
    assert table[["seconds_to_target", "bytes_to_target"]].loc[HOSTILE].isna().all()
    assert "not reached" in str(found).split("\n\n")[0].splitlines()[4]


def test_it_is_loaded_and_retimed_without_training(found, folder, in_turn):
    assert sim.Study.load(folder).table.equals(found.table)
    fast, executor = SLOW.replace(bandwidth="1 Gbps"), in_turn()
    again = sim.study(
        regression(), SCHEMES, fast, steps=20, trials=7, seeds=4, folder=folder, executor=executor
    )
    assert executor.tasks == []
    assert again.table.equals(found.retime(fast).table)
    assert again.table["val_loss"].equals(found.table["val_loss"])
    assert again.table["seconds"][0] < found.table["seconds"][0] / 10
    assert all(json.loads(file.read_text()) for file in folder.rglob("*") if file.is_file())


def test_labels_stay_text(found, tmp_path):
    assert r"=1+1 \| \<b\>\$a\_b\$\</b\> \& \\x \[y\]" in found.to_markdown()
    assert r"\$a\_b\$" in found.to_latex() and r"\& \textbackslash{}x {[}y]" in found.to_latex()
    assert "&lt;b&gt;" in found._repr_html_() and "<b>" not in found._repr_html_()
    found.to_csv(tmp_path / "table.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text())))
    assert rows[2]["scheme"] == f"'{HOSTILE}" and "'=1+1" in found.trials.to_csv()
    assert [float(row["difference"]) for row in rows] == found.table["difference"].tolist()


def test_every_export_has_the_best_settings(found):
    best = found.table.set_index("scheme").loc["muon"]
    assert "momentum=" in best.tuned
    for text in (found.to_markdown(), found.to_latex(), found.to_csv(), str(found)):
        [line] = [line for line in text.splitlines() if best.tuned in line]
        assert f"{best.lr:.3g}" in line


def test_the_plot_has_each_point_with_its_name_and_interval(found, tmp_path):
    figure = found.plot(tmp_path / "frontier.png")
    for axes, column in zip(figure.axes, ("bytes_per_step", "seconds"), strict=True):
        assert names_on(axes) == {"dense (baseline)", "again", "muon", " ".join(HOSTILE.split())}
        assert not any(text.get_parse_math() for text in axes.texts)
        bars = np.array([bar.lines[2][0].get_segments()[0] for bar in axes.containers])
        assert bars[:, 0, 0].tolist() == found.table[column].tolist()
        np.testing.assert_allclose(bars[:, :, 1], found.table[["val_loss_low", "val_loss_high"]])


def names_on(axes):
    """Return a panel's labels, after checking that none overlaps another."""
    boxes = [text.get_window_extent() for text in axes.texts]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    return {" ".join(text.get_text().split()) for text in axes.texts}


def test_the_standard_plot_names_every_row_briefly():
    by_bytes, by_time = map(names_on, sim.study("standard", []).plot().axes)
    assert len(by_bytes) == len(by_time) == len(stored_entries())
    assert {"full (baseline)", "full update=muon", "demo delay=1", "diloco"} <= by_bytes & by_time
    assert "nosync (sends nothing)" in by_bytes


def test_a_crowded_plot_names_the_efficient_points_and_each_familys_best():
    rows = [("full", 2.0, 10_000)]
    rows += [(f"demo:topk={k}", 2.1 + k / 100, 10 * k) for k in range(1, 11)]
    rows += [(f"diloco:period={k}", 3.0 - k / 100, 100 * k) for k in range(1, 11)]
    table = pd.DataFrame(rows, columns=["scheme", "val_loss", "seconds"]).assign(verdict="worse")
    table = table.assign(
        tuned=table["scheme"], val_loss_high=math.nan, bytes_per_step=table["seconds"]
    )
    for axes in plot_frontier(table, "many").axes:
        assert names_on(axes) == {"full (baseline)", "demo topk=1", "diloco period=10"}


def test_the_frontier_keeps_what_nothing_cheaper_matches():
    table = pd.DataFrame({"val_loss": [2.0, 3.0, 3.0], "sent": [3, 2, 1]})
    assert efficient(table, "sent").index.tolist() == [2, 0]


def test_flawed_rows_are_marked_and_warned_of(in_turn):
    schemes = ["full:update=sign", "full:update=sgd", "diloco:period=7,inner=sign"]
    with pytest.warns(UserWarning) as caught:
        flawed = sim.study(regression(), schemes, lr=1e3, executor=in_turn(), **SMALL)
    assert "diverged" in str(caught[0].message)
    assert flawed.table["val_loss"].isna().all() and flawed.table["seconds_to_target"].isna().all()
    with pytest.warns(UserWarning, match="too short: its scheme's cycle takes 7 steps"):
        short = sim.study(regression(), schemes[::2], executor=in_turn(), **SMALL)
    assert short.table[["bytes_per_step", "seconds"]].loc[1].isna().all()
    assert "too short" in str(short).split("\n\n")[0].splitlines()[3]
    assert "(too short)" in short.plot().get_supxlabel()
    assert "(diverged)" in flawed.plot().get_supxlabel()


def test_an_optimum_at_an_edge_is_warned_of(in_turn):
    @dataclass(frozen=True, kw_only=True)
    class Timid(dt.Sign):
        default_lr = 1e-6

        def lr_on(self, given):
            return self.default_lr

    with pytest.warns(
        UserWarning, match=r"best lr, (\S+), is at the edge of its range, 6.25e-08 to \1;"
    ):
        found = sim.study(
            regression(), dt.Full(update=Timid()), steps=6, trials=11, executor=in_turn()
        )
    assert found.table["lr"][0] > 2 * 16e-6  # It went beyond the range before it gave up.


def test_a_stopped_study_goes_on_and_more_is_added(tmp_path, in_turn):
    def run(executor, schemes=("full", "demo"), folder=tmp_path, **options):
        options = SMALL | {"trials": 7} | options
        return sim.study(regression(), schemes, folder=folder, executor=executor, **options)

    whole, stopped, resumed = in_turn(), in_turn(most=13), in_turn()
    expected = run(whole, folder=None)
    with pytest.raises(KeyboardInterrupt):
        run(stopped)
    assert run(resumed).table.equals(expected.table)
    assert len(stopped.tasks) + len(resumed.tasks) == len(whole.tasks) == 18

    longer = run(more := in_turn(), ["full", "demo", "nosync"], trials=8, seeds=3)
    searched = [type(task["scheme"]).__name__ for task in more.tasks if task["seed"] == 0]
    assert sorted(searched) == ["DeMo", "Full", *["NoSync"] * 8]
    assert (
        longer.trials.query("trial < 7 and scheme != 'nosync'")
        .reset_index(drop=True)
        .equals(expected.trials)
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"steps": 7}, "steps is 6, not 7"),
        ({"cluster": sim.Cluster(nodes=3)}, "number of nodes is 2, not 3"),
        ({"weight_decay": 0.1}, "weight_decay is the default, not 0.1"),
        ({"schedule": lambda step: 0.5}, "schedule"),
        ({"workload": regression(lambda: nn.Linear(8, 1))}, "model"),
        ({"workload": regression(loss=lambda m, batch: m(batch[0]).mean())}, "first loss"),
        ({"workload": replace(regression(), validation=regression().train)}, "data"),
    ],
)
def test_another_studys_folder_is_refused(change, named, tmp_path, in_turn):
    same = SMALL | {"workload": regression(), "schemes": "full", "folder": tmp_path}
    sim.study(**same, executor=in_turn())
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.json")}
    with pytest.raises(ValueError, match=f"holds another study: its {named}"):
        sim.study(**same | change, executor=in_turn())
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.json")} == before


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("notes.txt", "", "neither empty nor a study"),
        (
            "study.json",
            '{"format": 3, "setting": {}}',
            "has format 3, and this release reads up to 2",
        ),
        ("study.json", '{"title": "mine"}', "is not a study's"),
        ("study.json", '{"format": 1, "sett', "is damaged"),
        pytest.param("study.json", "[" * 100_000, "study.json is damaged", id="nested deep"),
    ],
)
def test_a_folder_with_anything_else_is_refused(name, contents, message, tmp_path, in_turn):
    (tmp_path / name).write_text(contents)
    with pytest.raises(ValueError, match=message):
        sim.study(regression(), "full", folder=tmp_path, executor=in_turn(most=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schemes": []}, "at least one"),
        ({"schemes": ["full", "full"]}, "another label"),
        ({"trials": 10**6}, "trials must be a whole number from 1 to 500"),
        ({"seeds": [0, 1]}, "other than the search's 0"),
        ({"seeds": [1, 1]}, "different ones"),
        ({"seed": 1}, "unknown option of a study 'seed'"),
        ({"executor": 4}, "must be a concurrent.futures.Executor"),
        ({"extend": 0.5}, "extend must be"),
        ({"extend": 2, "schedule": lambda step: 1}, "whose schedule is given step by step"),
        ({"timeout": 0}, "timeout must be"),
        ({"start": "full"}, "start is a Study or"),
        ({"start": {"ful": ("full", 0.1)}}, "unknown label in start 'ful'"),
        ({"start": {"full": 0.1}}, "a pair"),
        ({"start": {"full": ("demo", 0.1)}}, "another method"),
        ({"start": {"full": ("full:update=sign", 0.1)}}, "no update.betas"),
        ({"accumulate": 0}, "accumulate must be"),
    ],
)
def test_a_mistake_leaves_the_folder_free(options, message, tmp_path, in_turn):
    usual = {"schemes": "full", "folder": tmp_path, "executor": in_turn()}
    with pytest.raises(ValueError, match=message):
        sim.study(regression(), **usual | options)
    assert not list(tmp_path.iterdir())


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
