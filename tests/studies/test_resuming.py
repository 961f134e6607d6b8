"""A study goes on in its own folder, and leaves any other alone."""

from dataclasses import replace

import pytest
from torch import nn

import simulator as sim
from tests.training.toys import regression

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range")

SMALL = {"steps": 6, "trials": 2, "seeds": 2}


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
