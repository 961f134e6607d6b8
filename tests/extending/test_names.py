"""A text means one class, whatever other classes of that name are defined."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from functools import partial

import cloudpickle
import pytest
import torch

import detonation as dt
import simulator as sim
from detonation.checkpoint import folder
from detonation.driver import Options
from detonation.settings import names


@pytest.fixture(scope="module", autouse=True)
def collections_are_quick():
    """These tests collect garbage often, and need not go through earlier tests' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def define(monkeypatch):
    """Defines a user's class, which later tests do not see."""
    defined = []
    monkeypatch.setattr(names, "_NUMBERED", names._NUMBERED.copy())
    names.warn_once.cache_clear()

    def define(name, base, module="mine", **members):
        members |= {"__module__": module}
        defined.append(make_dataclass(name, [], bases=(base,), namespace=members, frozen=True))
        defined[-1].__module__ = module
        return defined[-1]

    yield define
    for cls in defined:
        cls.__name__ = "Forgotten"
    defined.clear()
    gc.collect()


def optimizer(scheme):
    model = torch.nn.Linear(2, 2)
    return model, dt.Optimizer(model.parameters(), scheme)


@pytest.mark.parametrize("name", ["Lion", "Muon", "AdamW", "Fresh", "Snake_Case", "Inf"])
def test_every_text_gives_back_its_class(define, name):
    users = [define(name, dt.SGD, module) for module in ("mine", "mine", "__main__", "a.b")]
    rules = [cls() for cls in (dt.Lion, dt.Muon, dt.AdamW, *users)]
    schemes = [dt.Full(update=rule) for rule in rules] + [dt.MuLoCo(inner=rule) for rule in rules]
    assert [dt.parse_scheme(str(scheme)) for scheme in schemes] == schemes


def test_a_bare_name_means_what_it_did_and_says_so(define, caplog):
    lion, muon = define("Lion", dt.SGD), define("Muon", dt.SGD)
    meanings = {"lion": lion, "dt.Lion": dt.Lion, "muon": dt.Muon, "mine.Muon": muon}
    assert {text: type(dt.Full(update=text).update) for text in meanings} == meanings
    assert caplog.messages == [
        "'lion' means mine.lion here; for another class, write detonation.lion.",
        "'muon' means detonation.muon here; for another class, write mine.muon.",
    ]


def test_printing_a_prediction_says_nothing_of_namesakes(define, caplog):
    schemes = [dt.DeMo(), define("DeMo", dt.DeMo)()]
    assert "mine.demo:topk=32" in str(sim.sweep("lm", schemes, sim.Cluster()))
    assert " demo:topk=32" in str(sim.predict("lm", schemes[0], sim.Cluster()))
    assert caplog.messages == []
    dt.parse_scheme("demo")
    assert len(caplog.messages) == 1


def test_plan_considers_the_built_in_whose_name_is_taken(define):
    define("Gossip", dt.NoSync)
    table = sim.plan("lm", sim.Cluster())
    assert any(text.startswith("detonation.gossip:") for text in table.scheme)


@pytest.mark.parametrize("built_in", [dt.Lion, dt.Muon])
def test_a_checkpoint_tells_a_users_class_from_a_built_in(define, tmp_path, built_in):
    dt.save(tmp_path / "ours", *optimizer(dt.Full(update=built_in())))
    users = define(built_in.__name__, built_in)
    dt.save(tmp_path / "users", *optimizer(dt.Full(update=users())))
    moved = define(built_in.__name__, built_in, "moved")
    for name, right, wrong in [("ours", built_in, users), ("users", moved, built_in)]:
        dt.load(tmp_path / name, *optimizer(dt.Full(update=right())))
        with pytest.raises(ValueError, match="scheme"):
            dt.load(tmp_path / name, *optimizer(dt.Full(update=wrong())))
        state = optimizer(dt.Full(update=right()))[1].state_dict()
        with pytest.raises(ValueError, match="the saved state has scheme"):
            optimizer(dt.Full(update=wrong()))[1].load_state_dict(state)


@pytest.mark.parametrize("name", ["Lion", "Muon", "AdamW"])
def test_an_earlier_checkpoint_with_a_bare_name_resumes(
    define, tmp_path, monkeypatch, caplog, name
):
    scheme = dt.Full(update=define(name, dt.SGD)())
    monkeypatch.setattr(folder, "LAST_PICKLED_FORMAT", 1)  # Only the names are of format 2 here.
    with monkeypatch.context() as earlier:
        earlier.setattr(names, "portable_name", names.bare_name)
        earlier.setattr("detonation.backend.state_dicts.STATE_FORMAT", 2)
        earlier.setattr(folder, "Manifest", partial(folder.Manifest, format=2))
        model, opt = optimizer(scheme)
        opt.step()
        dt.save(tmp_path, model, opt)
        state = opt.state_dict()
    model, opt = optimizer(scheme)
    dt.load(tmp_path, model, opt)
    assert opt.steps_taken == 1
    optimizer(scheme)[1].load_state_dict(state)
    assert f"taken to mean this run's mine.{name.lower()}" in caplog.text


def test_a_saved_run_keeps_its_classes(define, tmp_path):
    scheme = dt.DiLoCo(inner=dt.Lion(), outer=define("Plain", dt.SGD)())
    sim.train("vit", scheme, steps=1, batch_size=2).save(tmp_path / "run")
    define("Lion", dt.SGD)
    define("Plain", dt.SGD, "other")
    assert sim.Run.load(tmp_path / "run").scheme == scheme


def test_a_stored_name_whose_module_is_gone_needs_one_candidate(define):
    only = define("Plain", dt.SGD)
    assert type(dt.Full(update="gone.plain").update) is only
    define("Plain", dt.SGD, "other")
    with pytest.raises(ValueError, match=r"could mean any of mine\.plain, other\.plain"):
        dt.Full(update="gone.plain")


def test_a_name_does_not_mean_the_empty_copy_that_unpickling_leaves(define):
    mine = define("Fresh", dt.SGD)
    gc.disable()
    try:
        assert cloudpickle.loads(cloudpickle.dumps(mine)) is mine
        assert type(dt.parse_scheme("full:update=fresh").update) is mine
    finally:
        gc.enable()


def test_a_study_keeps_classes_of_one_name_apart(define, tmp_path):
    still = define("Muon", dt.Muon, direction=lambda self, g, states, ages: 0 * g)
    small = {"steps": 2, "trials": 1, "seeds": 1, "batch_size": 2, "executor": ThreadPoolExecutor()}
    schemes = [dt.Full(update=dt.Muon()), dt.Full(update=still())]
    sim.study("vit", schemes[:1], folder=tmp_path, **small)
    assert sim.study("vit", schemes, folder=tmp_path, **small).table.val_loss.nunique() == 2
    assert [runs[0].scheme for runs in sim.Study.load(tmp_path).runs.values()] == schemes
    with pytest.raises(ValueError, match="rename a class or a file"):
        sim.study("vit", [schemes[1], dt.Full(update=define("Muon", dt.Muon)())], **small)


def test_a_table_leaves_no_class_that_could_pass_for_a_users():
    known = set(Options.__subclasses__())
    assert "random:fraction=1/16" in str(sim.plan("gpt2", sim.Cluster(), [dt.Random()]))
    assert set(Options.__subclasses__()) <= known
