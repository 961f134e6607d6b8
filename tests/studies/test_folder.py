"""A folder never gives a wrong result, and can be read without the author's classes."""

import json
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import detonation as dt
import simulator as sim
from simulator.studies import folder as folders
from tests.training.toys import mlp, regression, squared_error

TINY = {"steps": 2, "trials": 1, "seeds": 1}


def with_one_label_changed(split):
    inputs, targets = (tensor.repeat_interleave(20, 0) for tensor in regression().train.tensors)
    same = replace(regression(), **{split: TensorDataset(inputs, targets)})
    targets = targets.clone()
    targets[1001] += 1
    return same, replace(same, **{split: TensorDataset(inputs, targets)})


def with_layers(first, second):
    return [regression(lambda layer=own: mlp().insert(1, layer())) for own in (first, second)]


def partly_frozen():
    model = mlp()
    model[0].bias.requires_grad_(False)
    return model


def shrunk():
    model = mlp()
    model[0].weight.data *= 0.99
    return model


def penalised_in_training(model, batch):
    return squared_error(model, batch) + 0.01 * model.training * model[0].weight.square().sum()


CHANGES = {
    "dropout": with_layers(lambda: nn.Dropout(0.0), lambda: nn.Dropout(0.1)),
    "a constant": with_layers(lambda: nn.LeakyReLU(0.01), lambda: nn.LeakyReLU(0.02)),
    "a buffer's momentum": with_layers(
        lambda: nn.BatchNorm1d(16), lambda: nn.BatchNorm1d(16, momentum=0.5)
    ),
    "a label": with_one_label_changed("train"),
    "a held-out label": with_one_label_changed("validation"),
    "initialisation": (regression(), regression(shrunk)),
    "frozen weights": (regression(), regression(partly_frozen)),
    "the loss": (regression(), regression(loss=penalised_in_training)),
    "collate": (regression(), replace(regression(), collate=lambda own: default_collate(own[:6]))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_workload_is_not_given_old_results(change, tmp_path, in_turn):
    first, second = CHANGES[change]
    sim.study(first, "full", folder=tmp_path, executor=in_turn(), **TINY)
    with pytest.raises(ValueError, match="holds another study"):
        sim.study(second, "full", folder=tmp_path, executor=in_turn(), **TINY)
    sim.study(first, "full", folder=tmp_path, executor=in_turn(most=0), **TINY)


@pytest.mark.parametrize("name", ["ids.npy", "ids.jsonl"])
def test_one_changed_token_is_another_study(name, tmp_path, in_turn):
    def study(ids):
        np.save(tmp_path / "ids.npy", ids)
        (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": ids.tolist()}) + "\n")
        workload = sim.load_workload("lm", tmp_path / name, layers=1, seq_len=4)
        sim.study(workload, "full", folder=tmp_path / "study", executor=in_turn(), **TINY)

    ids = np.arange(5000) % 50
    study(ids)
    study(ids)
    ids[12] = 0
    with pytest.raises(ValueError, match="its checksum of the training data"):
        study(ids)


def test_other_rounding_is_the_same_study_and_other_versions_are_warned_of(
    tmp_path, in_turn, monkeypatch
):
    sim.study(regression(), "full", folder=tmp_path, executor=in_turn(), **TINY)
    rounded = regression(loss=lambda model, batch: squared_error(model, batch) * (1 + 1e-6))
    monkeypatch.setattr(folders.platform, "python_version", lambda: "4.0.0")
    with pytest.warns(UserWarning, match=r"was begun with Python 3\S+ \(now 4.0.0\)"):
        sim.study(rounded, "full", folder=tmp_path, executor=in_turn(most=0), **TINY)


def test_of_two_studies_that_both_find_the_folder_empty_one_is_refused(
    tmp_path, in_turn, monkeypatch
):
    both, versions = threading.Barrier(2, timeout=60), folders._versions
    waited = set()

    def once_both_have_looked():
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            both.wait()
        return versions()

    def claim(steps):
        with folders.Folder(tmp_path).claimed({"steps": steps}, {}):
            return steps

    monkeypatch.setattr(folders, "_versions", once_both_have_looked)
    with ThreadPoolExecutor(2) as threads:
        claims = [threads.submit(claim, steps) for steps in (2, 3)]
    [winner] = [own.result() for own in claims if own.exception() is None]
    assert any("holds another study" in str(own.exception()) for own in claims)
    assert folders.Folder(tmp_path).header()["setting"] == {"steps": winner}


def test_a_folder_is_claimed_before_its_first_result(tmp_path, in_turn):
    class Queued(in_turn):
        def submit(self, *task):
            with pytest.raises(ValueError, match="holds another study"):
                sim.study(regression(shrunk), "full", folder=tmp_path, executor=in_turn(), **TINY)
            return super().submit(*task)

    sim.study(regression(), "full", folder=tmp_path, executor=Queued(), **TINY)


@dataclass(frozen=True, kw_only=True)
class Shaped(dt.Rule):
    shape: Callable = torch.sign

    def direction(self, g, states, ages):
        return self.shape(g)


def scaled(factor):
    return dt.MuLoCo(period=1, rest=Shaped(shape=lambda g: factor * g.sign()))


def test_schemes_that_differ_in_a_function_never_share_results(tmp_path, in_turn):
    def study(schemes, executor):
        return sim.study(regression(), schemes, folder=tmp_path, executor=executor, **TINY)

    with pytest.raises(ValueError, match="give their functions different names"):
        study({"one": scaled(1), "two": scaled(2)}, in_turn(most=0))
    assert not list(tmp_path.iterdir())
    one, two = (study([scaled(factor)], in_turn()).table["val_loss"][0] for factor in (1, 2))
    assert one != two == sim.Study.load(tmp_path).table["val_loss"][0]
    assert study([scaled(1)], in_turn(most=0)).table["val_loss"][0] == one


def test_a_study_is_read_without_the_authors_classes(tmp_path, in_turn):
    schemes = {"full": "full", "mine": dt.DiLoCo(period=2, inner=Shaped())}
    options = TINY | {"steps": 40, "folder": tmp_path, "executor": in_turn()}
    sim.study(regression(), schemes, **options)
    slow = sim.Cluster(bandwidth="10 kbps")
    found = sim.study(regression(), schemes, slow, **options)
    for file in tmp_path.glob("*/*-seed-*.json"):  # As in a process that has no such class.
        contents = json.loads(file.read_text().replace("shaped", "unheard_of"))
        del contents["checksum"]
        folders.Folder(file.parent).write(file.name, contents)

    loaded = sim.Study.load(tmp_path)
    assert loaded.table.equals(found.table) and loaded.trials.equals(found.trials)
    assert (str(loaded), loaded.to_latex()) == (str(found), found.to_latex())
    assert len(loaded.plot().axes[0].containers) == 2
    assert sim.predict("gpt2", "diloco:period=2", slow, evidence=loaded).step_seconds > 0
    with pytest.raises(ValueError, match="define its classes"):
        loaded.retime(sim.Cluster())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, in_turn):
    folder = tmp_path_factory.mktemp("finished")
    sim.study(regression(), "full", folder=folder, executor=in_turn(), **TINY)
    return folder


@pytest.mark.parametrize(
    "name", ["study.json", "results.json", "trial-0.json", "trial-0-seed-1.json"]
)
def test_a_damaged_file_is_named(name, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "copy")
    [file] = folder.rglob(name)
    whole = file.read_text()
    contents = json.loads(whole)
    lacking = [{key: contents[key] for key in contents.keys() - {gone}} for gone in contents]
    digit = whole.index("0")
    for damaged in (whole[:-5], f"{whole[:digit]}1{whole[digit + 1 :]}", *map(json.dumps, lacking)):
        file.write_text(damaged)
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            sim.Study.load(folder)


def test_an_incomplete_file_of_the_first_format_is_named(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "copy")
    (folder / "study.json").write_text('{"format": 1, "setting": {}}')
    for name, key in [
        ("results.json", "cluster"),
        ("trial-0.json", "point"),
        ("trial-0-seed-1.json", "seed"),
        ("trial-0-seed-1.json", "history"),
    ]:
        [file] = folder.rglob(name)
        whole = file.read_text()
        contents = json.loads(whole)
        del contents[key], contents["checksum"]
        file.write_text(json.dumps(contents))
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            sim.Study.load(folder)
        file.write_text(whole)
