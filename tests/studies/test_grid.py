"""A study at each of several values."""

import numpy as np
import pytest
from torch import nn

import simulator as sim
from tests.training.toys import regression

pytestmark = pytest.mark.filterwarnings("ignore::simulator.studies.entry.RowWarning")

SMALL = {"steps": 4, "trials": 2, "seeds": 2}


def trials_of(executor, kind):
    tasks = [task for task in executor.tasks if task["seed"] == 0]
    return [task for task in tasks if type(task["scheme"]).__name__ == kind]


def test_replicas_share_one_batch_and_start_from_their_neighbours_best(tmp_path, in_turn):
    def run(executor, replicas):
        options = SMALL | {"over": {"replicas": replicas}, "folder": tmp_path}
        return sim.study_grid(regression(), ["full", "nosync"], executor=executor, **options)

    grid = run(executor := in_turn(), [2, 8])
    few, many = (study.runs["full"][0] for study in grid.studies.values())
    assert (few.cluster.nodes, many.cluster.nodes) == (2, 8)
    alone = sim.train(
        regression(), many.scheme, sim.Cluster(nodes=1), steps=4, lr=many.lr, seed=1, batch_size=16
    )
    assert many.val_loss == pytest.approx(alone.val_loss, rel=1e-4)
    assert [task["lr"] for task in trials_of(executor, "Full")] == [0.004, 0.008, 0.008, 0.016]
    assert grid.table[["replicas", "trials"]].values.tolist() == [[2, 2]] * 2 + [[8, 2]] * 2

    longer = run(more := in_turn(), [2, 8, 16])
    assert len(more.tasks) == len(executor.tasks) / 2
    assert longer.table[:4].equals(grid.table)
    assert sim.Grid.load(tmp_path).table.equals(longer.table)
    with pytest.raises(ValueError, match="holds another study: its grid is replicas"):
        sim.study(regression(), "full", folder=tmp_path)


def test_an_option_changes_only_the_schemes_that_leave_it_open(tmp_path, in_turn):
    schemes = {"=dense": "full", "diloco": "diloco", "fixed": "localsgd:period=2"}
    options = SMALL | {"over": {"period": np.array([1, 4])}, "folder": tmp_path}
    grid = sim.study_grid(regression(), schemes, executor=(executor := in_turn()), **options)
    assert [len(trials_of(executor, kind)) for kind in ("Full", "LocalSGD")] == [2, 2]
    assert [task["scheme"].period for task in trials_of(executor, "DiLoCo")] == [1, 1, 4, 4]
    loaded = sim.Grid.load(tmp_path)
    assert str(loaded) == str(grid) and "at period=4, diloco: the run holds only 1" in str(grid)
    assert grid.to_csv().splitlines()[1].startswith("1,'=dense,")
    assert all("period" in text.split("scheme")[0] for text in (grid.to_markdown(), str(grid)))

    axes = grid.plot().axes[0]
    rows = grid.table.query("scheme == 'diloco'")
    line, _, (bars,) = axes.containers[1].lines
    assert line.get_xydata().tolist() == rows[["period", "gap_percent"]].values.tolist()
    ends = 100 * rows[["difference_low", "difference_high"]] / grid.table["val_loss"][0]
    np.testing.assert_allclose(np.array(bars.get_segments())[:, :, 1], ends)


def test_a_function_builds_the_workload_at_each_value(in_turn):
    def workload(width):
        return regression(lambda: nn.Sequential(nn.Linear(8, width), nn.Linear(width, 1)))

    over = {"hidden": [2, 8]}
    grid = sim.study_grid(workload, "full", over=over, executor=in_turn(), **SMALL)
    assert grid.table["bytes_per_step"].tolist() == [4 * 21, 4 * 81]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"replicas": [2], "period": [2]}, "one name"),
        ({"replicas": 2}, "one name"),
        ({"replicas": [2, 2]}, "different numbers"),
        ({"replicas": [2, 3]}, "16 examples in all cannot be divided among 3"),
        ({"period": [2, 0]}, "period must be"),
        ({"width": [64]}, "a function that builds the workload"),
    ],
)
def test_a_value_that_cannot_work_is_refused_before_any_run(over, message, tmp_path, in_turn):
    with pytest.raises(ValueError, match=message):
        sim.study_grid(regression(), "diloco", over=over, folder=tmp_path, executor=in_turn(most=0))
    assert not list(tmp_path.iterdir())
