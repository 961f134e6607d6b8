"""A study's figures, tables and plots."""

import csv
import io
import json
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import detonation as dt
import simulator as sim
from simulator.studies.frontier import efficient, plot_frontier
from simulator.studies.standard import stored_entries
from tests.training.toys import regression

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


def test_each_seed_keeps_its_own_churn_when_it_is_retimed(in_turn):
    churn, fast = sim.Churn(fail_every="30 s", return_after="3 s"), SLOW.replace(bandwidth="1 Gbps")
    options = {"steps": 20, "trials": 1, "seeds": 2, "compute_seconds": 1, "executor": in_turn()}
    found = sim.study(regression(), "full", SLOW, members=churn, **options)
    seconds = [run.seconds for run in found.retime(fast).runs["full"]]
    assert seconds == [run.retime(fast).seconds for run in found.runs["full"]]
    assert seconds[0] != seconds[1]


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
