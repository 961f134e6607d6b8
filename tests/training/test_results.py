"""A run's clock, comparisons and the learning-rate search."""

import math

import numpy as np
import pytest

import detonation as dt
import simulator as sim
from simulator import palette
from simulator.training.tuning import search_rates
from tests.training.toys import regression

SLOW = sim.Cluster(nodes=2, gpus_per_node=2, bandwidth="100 kbps", latency="1 ms")


@pytest.mark.parametrize("text", ["full", "demo:topk=4", "striding", "diloco:period=4"])
def test_bytes_and_time_are_those_that_predict_gives(text):
    scheme = dt.parse_scheme(text)
    run = sim.train(regression(), scheme, SLOW, steps=8, compute_seconds=0.01)
    predicted = sim.predict(run.model, scheme, SLOW, batch_size=8, seq_len=1, compute_seconds=0.01)
    assert run.bytes_per_step == predicted.payload_bytes
    assert run.seconds == pytest.approx(8 * predicted.step_seconds)


def test_retiming_equals_training_on_that_cluster():
    options = {"steps": 6, "resize": {3: 4}}
    run = sim.train(regression(), "diloco:period=2", SLOW, **options)
    fast = SLOW.replace(bandwidth=["1 Gbps", "10 Mbps"])
    retimed = run.retime(fast)
    assert retimed.history.equals(sim.train(regression(), run.scheme, fast, **options).history)
    assert retimed.seconds < run.seconds / 2
    quiet, two_nodes, _, four_nodes, *_ = np.diff(run.history["seconds"], prepend=0)
    assert quiet < two_nodes < four_nodes
    with pytest.raises(ValueError, match="trained on 2 nodes x 2 GPUs"):
        run.retime(SLOW.replace(nodes=3))


@pytest.fixture(scope="module")
def comparison():
    schemes = {"<b>$dense^$</b>": "full", "half": dt.Full(wire="bf16"), "alone": "nosync"}
    return sim.compare(regression(), schemes, SLOW, steps=5, lr=[0.02, None, 0.01])


def test_a_comparison_is_against_its_first_run(comparison):
    table = comparison.table
    assert table["compression"].tolist() == [1, 2, math.inf]
    assert 1 == table["speedup"][0] < table["speedup"][1] < table["speedup"][2]
    assert table["lr"].tolist() == [0.02, sim.default_lr(dt.Full(wire="bf16")), 0.01]
    alone = sim.train(regression(), "nosync", SLOW, steps=5, lr=0.01)
    assert comparison["alone"].history.equals(alone.history)
    assert comparison.retime(SLOW.replace(bandwidth="1 Gbps")).table["speedup"][1] < 1.1


def test_labels_stay_text_in_tables_and_plots(comparison, tmp_path):
    assert f"{comparison['half'].val_loss:.3f}" in str(comparison).splitlines()[3]
    assert "&lt;b&gt;$dense^$&lt;/b&gt;" in comparison._repr_html_()
    figure = comparison.plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(comparison)
    dense, half, alone = figure.axes[1].lines
    assert dense.get_color() == palette.colour("full") != half.get_color() != alone.get_color()
    assert dense.get_linestyle() != half.get_linestyle()
    assert alone.get_xdata()[-1] == comparison["alone"].seconds
    assert "\n'=1+1," in sim.Comparison({"=1+1": comparison["half"]}).table.to_csv(index=False)


def test_rows_show_the_defaults_that_tell_them_apart():
    result = sim.compare(regression(), ["demo", "demo:topk=8", "full", "full:wire=bf16"], steps=1)
    shown = [line.split()[0] for line in str(result).splitlines()[2:]]
    assert shown == ["demo:topk=32", "demo:topk=8", "full:wire=fp32", "full:wire=bf16"]
    assert [result[label] for label in shown] == list(result.values())
    assert result["demo"].scheme == dt.DeMo()
    assert "topk=32" not in str(sim.Comparison({"demo": result["demo:topk=8"]}))


def test_no_two_schemes_of_a_plot_have_one_colour():
    schemes = [*palette.FAMILY_COLOURS, *["diloco"] * 8, *["mine"] * 5]
    assert len({style["color"] for style in palette.line_styles(schemes)}) == len(schemes)


@pytest.mark.filterwarnings("ignore:.*(finite|NaN)")
def test_a_diverged_run_is_shown_beside_the_others():
    result = sim.compare(regression(), ["full:update=sgd"] * 2, steps=12, lr=[0.1, 1e6])
    assert list(result) == ["full:update=sgd (lr 0.1)", "full:update=sgd (lr 1e+06)"]
    assert str(result).count("diverged") == 1
    assert result.plot().axes[0].get_ylim()[1] < 10


@pytest.mark.parametrize(
    ("schemes", "options", "message"),
    [
        (["full", "dem0"], {}, "dem0"),
        (["full", "full"], {}, "given twice"),
        (["full", "demo"], {"lr": [1]}, "1 learning rates for 2 schemes"),
        (["full", "demo"], {"lr": [1, -1]}, "lr must be"),
        ([], {}, "at least one"),
    ],
)
def test_a_mistake_stops_a_comparison_before_any_training(schemes, options, message):
    with pytest.raises(ValueError, match=message):
        sim.compare(regression(loss=lambda model, batch: pytest.fail()), schemes, **options)


@pytest.mark.parametrize("start", [2.0**-6, 1.0, 2.0**8])
def test_the_search_finds_the_best_rate_from_either_side(start):
    def loss(rate):
        return math.nan if rate > 4 else abs(math.log(rate))

    assert search_rates(loss, start, 2.0, 12) == 1


def test_the_search_warns_when_it_stops_at_an_edge():
    with pytest.warns(UserWarning, match="at the edge"):
        assert search_rates(lambda rate: -rate, 1.0, 2.0, 5) == 8


def test_tuning_repeats_an_interior_rate_on_each_seed():
    tuning = sim.tune(regression(), "full", steps=10, lr=1e-3, factor=4, seeds=[7, 8, 9])
    best = tuning.search["val_loss"].idxmin()
    assert 2 < best < len(tuning.search) - 1
    assert [(run.seed, run.lr) for run in tuning.runs] == [
        (seed, tuning.search["lr"][best]) for seed in (7, 8, 9)
    ]
    losses = [run.val_loss for run in tuning.runs]
    assert (tuning.val_loss, tuning.spread) == pytest.approx(
        (np.mean(losses), np.std(losses, ddof=1))
    )
    assert "over 3 seeds" in repr(tuning)
