"""A saved state keeps each tensor under the rule that it had."""

import shutil
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import detonation as dt
from detonation.settings.names import warn_once
from tests.backend import choices
from tests.backend.choices import ENDS_AT, SAVED_AT, SCHEMES, Mixer, local_weights, new_run, train
from tests.support.ranks import on_ranks, run_on

# The tensors under Muon.
TODAY = ["mix.weight", "classifier.0.weight"]
FORMERLY = ["expert_bias", "mix.weight", "filter.weight"]

each_rest = pytest.mark.parametrize("rest", SCHEMES)


@pytest.fixture
def files(tmp_path):
    shutil.unpack_archive(choices.ARCHIVE, tmp_path)
    return tmp_path


def assert_ends_as_in_the_release(model, opt, files, rest):
    expected = torch.load(files / f"{rest}-ending-{opt.node}.pt")
    torch.testing.assert_close(train(model, opt, ENDS_AT), expected)


def resume_and_save_again(files, rest, shards, source, target):
    model, opt = new_run(SCHEMES[rest], shards)
    dt.load(files / source, model, opt)
    train(model, opt, opt.steps_taken + 1)
    dt.save(files / target, model, opt)
    assert_ends_as_in_the_release(model, opt, files, rest)


@each_rest
def test_a_checkpoint_keeps_its_choice_on_any_number_of_shards(files, rest):
    run_on(4, resume_and_save_again, files, rest, 2, rest, "same")
    run_on(2, resume_and_save_again, files, rest, 1, rest, "fewer")
    run_on(4, resume_and_save_again, files, rest, 2, "fewer", "more")


@each_rest
@on_ranks(4)
def test_a_state_dict_keeps_its_choice(files, rest):
    weights, state = torch.load(files / f"{rest}-state-{dist.get_rank()}.pt")
    for _ in range(2):  # The release's state, and then that state saved again.
        model, opt = new_run(SCHEMES[rest], shards=2)
        torch._foreach_copy_(local_weights(model), weights)
        opt.load_state_dict(state)
        state = deepcopy(opt.state_dict())
        assert_ends_as_in_the_release(model, opt, files, rest)


def alone(scheme=SCHEMES["adamw"], with_model=True):
    model = Mixer()
    return model, dt.Optimizer(model.parameters(), scheme, model=model if with_model else None)


def under_muon(model, opt):
    return [name for name, p in model.named_parameters() if "inner.v" not in opt.state[p]]


def test_it_is_said_once_and_lasts_until_another_state_is_loaded(files, caplog, monkeypatch):
    model, opt = alone()
    dt.save(files / "today", model, opt)
    warn_once.cache_clear()
    caplog.clear()
    for _ in range(2):
        dt.load(files / "adamw", model, opt)
    (said,) = [record.message for record in caplog.records if record.name == "detonation"]
    assert "earlier choice for expert_bias, filter.weight, classifier.0.weight" in said

    model.mix.bias.requires_grad_(False)  # The optimizer chooses again for what is left.
    opt.step()
    model.mix.bias.requires_grad_(True)
    opt.step()
    assert under_muon(model, opt) == under_muon(*deepcopy((model, opt))) == FORMERLY
    dt.load(files / "today", model, opt)
    assert under_muon(model, opt) == TODAY


def test_a_refused_state_leaves_the_choice_alone(files):
    model, opt = alone()
    model.register_buffer("added", torch.zeros(1))
    with pytest.raises(ValueError, match="another model"):
        dt.load(files / "adamw", model, opt)
    state = alone(with_model=False)[1].state_dict()
    with pytest.raises(ValueError, match="has nothing for tensor 0"):
        opt.load_state_dict(state | {"state": {}})
    state["param_groups"][0]["shard"] += " vector"
    with pytest.raises(ValueError, match="does not give each tensor a kind"):
        opt.load_state_dict(state)
    assert under_muon(model, opt) == TODAY


@pytest.mark.parametrize("flatten", [False, True])
def test_torchs_helpers_carry_the_choice(flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    first, second = alone(SCHEMES["lion"], with_model=False), alone(SCHEMES["lion"])
    train(*first, SAVED_AT)
    second[0].load_state_dict(first[0].state_dict())
    saved = get_optimizer_state_dict(*first, options=options)
    set_optimizer_state_dict(*second, saved, options=options)
    assert all(map(torch.equal, train(*first, ENDS_AT), train(*second, ENDS_AT)))


def test_an_elastic_node_must_be_given_the_saved_choice(files, monkeypatch):
    monkeypatch.setattr(dt.Optimizer, "_is_elastic", True)
    model, opt = alone()
    with pytest.raises(ValueError, match=r"another choice for expert_bias.*option hidden"):
        dt.load(files / "adamw", model, opt)

    model, opt = alone(f"{SCHEMES['adamw']},hidden=({','.join(FORMERLY)})")
    dt.load(files / "adamw", model, opt)
    assert (opt.steps_taken, under_muon(model, opt)) == (SAVED_AT, FORMERLY)
