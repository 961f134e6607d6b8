"""Adapters as others use them: with a selector that the oracle has never heard of, or a mistake."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import import_module

import pytest
import torch
from hypothesis import strategies as st

import detonation as dt
from reference import DeMo, Setup, Tensor
from reference.conformance import Case, ConformanceError, Oracle, check, replay, verify
from simulator.launch.team import WorkerError
from simulator.verification import OnRealRanks, OnVirtualRanks


def selector(select, count=lambda size: 1, shared=False):
    """Defined in a function, as in a notebook, so that workers cannot import it by name."""
    members = {"select": staticmethod(select), "count": staticmethod(count), "shared": shared}
    return dataclass(frozen=True, kw_only=True)(type("Invented", (dt.Selector,), members))()


def largest():
    return selector(lambda momentum, *_: momentum.abs().argmax()[None])


def test_a_sound_selector_passes_every_law_and_skips_the_oracle():
    report = verify(OnVirtualRanks(largest()), examples=3)
    idle = [name for name, result in report.results["invented"].items() if not result.examples]
    assert report.passed
    assert idle == [
        "oracle",
        "shards",
        "halfway",
    ]  # It has not promised that shards change nothing.


@pytest.mark.parametrize("law", ["conserve", "agree", "bytes", "reload"])
def test_it_runs_on_real_ranks(real, law):
    replay(real, law, Case(Setup((Tensor((5, 3), largest()),), 2, 2), steps=2))


@pytest.mark.parametrize(
    ("law", "broken"),
    [
        ("repeat", selector(lambda m, *_: torch.randint(len(m), (1,)))),
        ("reach", selector(lambda m, *_: torch.tensor([0]))),
        ("conserve", selector(lambda m, *_: torch.tensor([0, 0])[: len(m)], lambda n: min(n, 2))),
        ("agree", selector(lambda m, *_: m.abs().argmax()[None], shared=True)),
    ],
    ids=["impure", "stuck", "repeated index", "not really shared"],
)
@pytest.mark.parametrize("seed", range(3))
def test_the_quick_profile_catches_a_broken_selector(law, broken, seed):
    with pytest.raises(ConformanceError, match=r"^rank \d.*expected.*actual"):
        check(OnVirtualRanks(), law, broken, seed=seed, shrink_attempts=0)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda *_: 1 / 0, "(?s)on rank 0:.*ZeroDivisionError"),
        (lambda *_: os._exit(1), "rank 0 died in step"),
        (lambda *_: time.sleep(60), "ranks 0 hung in step"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_failing_rank_is_named_and_replaced(select, message):
    case = Case(Setup((Tensor((3,), selector(select)),)))
    with OnRealRanks() as adapter:
        adapter.start(case.setup, case.weights())
        adapter._team.timeout_seconds = 1 if "hung" in message else 60
        with pytest.raises(WorkerError, match=message):
            adapter.step(case.gradients(0), case.lrs(0))
        replay(adapter, "zero", Case(Setup((Tensor((3,), largest()),))))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda self: [], "state.. must give, for each of 1 ranks"),
        (lambda self: [[{"x": [0.0] * 50}]], r"x: expected shape \(1,\), actual shape \(50,\)"),
        (lambda self: {}["oops"], "the implementation raised KeyError"),
    ],
)
def test_a_mistake_in_an_adapter_is_explained(state, message):
    with pytest.raises(ConformanceError, match=message):
        check(type("Mistaken", (Oracle,), {"state": state})(), "oracle", "full")


def test_the_kit_does_not_import_torch():
    code = "import sys, reference.conformance; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_law_asks_for_options_that_an_adapter_has_ruled_out():
    class SignOnly(Oracle):
        def start(self, setup, weights):
            assert {tensor.scheme for tensor in setup.tensors} == {DeMo(beta=0.5)}
            super().start(setup, weights)

    adapter = SignOnly()
    adapter.schemes = {"demo": st.just(DeMo(beta=0.5))}
    assert verify(adapter, examples=2).passed


def test_real_ranks_import_from_the_folder_that_a_notebook_has_moved_to(tmp_path, monkeypatch):
    (tmp_path / "picks.py").write_text("def first(m, *_):\n    return m.abs().argmax()[None]\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    scheme = selector(import_module("picks").first)
    with OnRealRanks() as adapter:
        replay(adapter, "zero", Case(Setup((Tensor((3,), scheme),))))


def test_examples_that_pass_while_a_failure_is_shrunk_are_not_counted():
    wrongly_shared = selector(lambda m, *_: m.abs().argmax()[None], shared=True)
    report = verify(OnVirtualRanks(wrongly_shared), checks=["agree"], examples=20)
    assert report.failures
    assert report.examples < 20
