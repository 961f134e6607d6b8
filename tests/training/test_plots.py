"""Curves and dot plots show the runs' own figures."""

import io
from dataclasses import replace

import pytest

import simulator as sim
from tests.training.toys import regression


@pytest.fixture(scope="module")
def runs():
    schemes = {"$dense^$": "full", "local": "diloco:period=2"}
    return sim.compare(regression(), schemes, steps=6, eval_every=2)


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize(
    ("x", "y"), [("step", "loss"), ("bytes", "val_loss"), ("seconds", "drift")]
)
def test_a_curve_is_two_columns_of_the_history(runs, x, y):
    figure = sim.plot_curves({"$one^$": runs}, x, y)
    figure.savefig(io.BytesIO())
    for line, run in zip(figure.axes[0].lines, runs.values(), strict=True):
        assert line.get_xydata().tolist() == run.history[[x, y]].dropna().to_numpy().tolist()
        assert line.get_color() == sim.colour(run.scheme)


def test_smoothing_is_a_centred_mean(runs):
    line = sim.plot_curves({"": runs}, smooth=3).axes[0].lines[1]
    assert line.get_ydata()[2] == pytest.approx(runs["local"].history["loss"][1:4].mean())


def test_panels_share_a_legend_only_if_it_is_true_of_all(runs):
    assert texts(sim.plot_curves({"a": runs, "b": runs}).legends[0].get_texts()) == list(runs)
    swapped = dict(zip(runs, reversed(list(runs.values())), strict=True))
    figure = sim.plot_curves({"a": runs, "b": swapped})
    assert not figure.legends
    assert [texts(axes.get_legend().get_texts()) for axes in figure.axes] == [list(runs)] * 2


def test_panels_of_one_workload_share_axes_that_hold_them_all(runs):
    low = runs["local"]
    high = replace(low, history=low.history.assign(drift=low.history["drift"] + 1))
    first, second = sim.plot_curves({"a": {"a": low}, "b": {"b": high}}, y="drift").axes
    bottom, top = first.get_ylim()
    assert (bottom, top) == second.get_ylim() and bottom < 0 < 1 < top
    other = replace(high, workload="another")
    first, second = sim.plot_curves({"a": {"a": low}, "b": {"b": other}}, y="drift").axes
    assert first.get_ylim()[1] < second.get_ylim()[0]


@pytest.mark.filterwarnings("ignore:.*(finite|NaN)")
def test_an_ablation_has_a_dot_for_each_run_that_did_not_diverge(runs):
    dense, local = runs.values()
    wild = sim.train(regression(), "full:update=sgd", steps=12, lr=1e6)
    figure = sim.plot_ablation({"schemes": runs, "more": {"both": [dense, local], 7: wild}})
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    assert texts(axes.get_yticklabels()) == ["schemes", *runs, "more", "both", "7"]
    dots = [dot for row in axes.collections for dot in row.get_offsets().tolist()]
    losses = [dense.val_loss, local.val_loss]
    assert dots == [[loss, row] for loss, row in zip(losses * 2, (1, 2, 4, 4), strict=True)]
    assert {f"{sum(losses) / 2:.3f}", "diverged"} <= set(texts(axes.texts))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (sim.plot_curves, "titles and comparisons"),
        (lambda runs: sim.plot_curves({"a": {}}), "titles and comparisons"),
        (lambda runs: sim.plot_curves({"a": runs}, x="time"), "seconds"),
        (lambda runs: sim.plot_curves({"a": runs}, y="accuracy"), "val_loss"),
        (lambda runs: sim.plot_curves({"a": runs}, smooth=0), "smooth"),
        (lambda runs: sim.plot_curves(dict.fromkeys("abcde", runs)), "limit is 4"),
        (sim.plot_ablation, "headings and comparisons"),
        (lambda runs: sim.plot_ablation({"a": {"b": "demo"}}), "'b' must be a run"),
        (lambda runs: sim.plot_ablation(dict.fromkeys(range(40), runs)), "limit is 100"),
    ],
)
def test_mistakes_are_named(runs, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(runs)
