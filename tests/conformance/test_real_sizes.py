"""Faults that show only at real sizes are caught and shrunk, and what is left out is said."""

import numpy as np
import pytest
from hypothesis import strategies as st

import reference as ref
from reference.conformance import CHECKS, Adapter, Oracle, check, replay, strategies, verify
from reference.conformance.checks import search
from reference.conformance.real_sizes import EXAMPLES
from simulator.verification import OnVirtualRanks
from tests.conformance.test_broken import RANKING, DeafToTheScheduler, Mutant
from tests.support.rotation import one_in


@pytest.mark.parametrize("name", EXAMPLES)
def test_ours_passes(ours, name, effort):
    schemes = ["groups", "demo"]
    if not isinstance(ours, OnVirtualRanks):  # Real ranks are slower, so there they take turns.
        schemes = one_in(2, schemes, list(EXAMPLES).index(name))
    for scheme in schemes:
        assert check(ours, name, scheme, **effort(None)).examples


@pytest.mark.parametrize(
    ("turn", "scheme"), list(enumerate(["striding", "full", "powersgd", "desloc", "localsgd"]))
)
def test_so_do_the_other_schemes(virtual, turn, scheme):
    report = verify(virtual, schemes=[scheme], checks=one_in(2, EXAMPLES, turn))
    assert report.passed, report


def test_signs_are_summed_over_128_replicas_even_in_the_quick_profile(virtual):
    assert check(virtual, "many", "random").examples == 4
    assert virtual.setup.replicas == 128
    assert check(virtual, "many", "random", profile="thorough").examples == 7


def wrong_rate(when):
    """It doubles tensor i's rate `when(adapter, i)`."""

    class Wrong(Oracle):
        def step(self, gradients, lrs):
            super().step(gradients, [lr * (1 + when(self, i)) for i, lr in enumerate(lrs)])

    return Wrong()


def sizes(case):
    return [tensor.shape for tensor in case.setup.tensors], case.setup.ranks, case.steps


@pytest.mark.parametrize(
    ("name", "when", "smallest"),
    [
        ("large", lambda own, i: min(own.setup.tensors[i].shape) >= 64, ([(64, 64)], 1, 1)),
        ("large", lambda own, i: i >= 6, ([(1, 1)] * 7, 1, 1)),
        ("many", lambda own, i: own.setup.replicas >= 8, ([(1, 1)], 8, 1)),
        ("long", lambda own, i: own.t >= 100, ([(1, 1)], 1, 101)),
        ("long", lambda own, i: own.t == 256, ([(1, 1)], 1, 257)),
    ],
    ids=["whole tiles", "late tensors", "8 replicas", "late steps", "one step"],
)
def test_a_fault_is_shrunk_to_where_it_begins(name, when, smallest, monkeypatch):
    # Or the result would depend on the machine's speed.
    monkeypatch.setattr("reference.conformance.checks.SHRINK_SECONDS", 3600)
    result = search(wrong_rate(when), name, "full")
    assert sizes(result.case) == smallest
    with pytest.raises(AssertionError, match="differ from the oracle"):
        replay(wrong_rate(when), name, result.case)


@pytest.mark.parametrize(
    ("name", "when"), [("large", lambda own, i: i >= 20), ("long", lambda own, i: own.t == 1024)]
)
def test_a_fault_near_the_end_of_an_example_is_caught(name, when):
    result = search(wrong_rate(when), name, "full", shrink_attempts=0)
    assert "differ from the oracle" in result.failure


def test_a_tensor_after_the_first_bucket_is_compared():
    adapter = wrong_rate(lambda own, i: sum(t.size for t in own.setup.tensors[:i]) >= 2**22)
    assert (
        "tensor 1 of shape (12, 9)" in search(adapter, "buckets", "full", shrink_attempts=0).failure
    )


TIES_AWAY = "np.rint(v / spacing)", "np.trunc(v / spacing + np.sign(v) / 2)"


@pytest.mark.parametrize("wire", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["demo", "random", "striding", "full", "diloco", "desloc"])
def test_ties_that_round_away_from_zero_are_caught(name, wire):
    scheme = getattr(strategies, name)(wire=wire)
    assert search(Mutant(*TIES_AWAY), "halfway", scheme, shrink_attempts=0).error
    assert check(Mutant(), "halfway", scheme).examples == 1


@pytest.mark.parametrize(
    ("old", "new", "scheme"),
    [
        ('"bf16": 2.0**127', '"bf16": 2.0**126', "diloco"),
        ('"bf16": 2.0**127', '"bf16": np.inf', "gossip"),
        ("2.0**126", "2.0**127", "muloco"),
        ("2.0**-100", "2.0**-99", "sparseloco"),
        ("2.0**-100", "2.0**-101", "eager"),
        (RANKING, RANKING.replace("np.abs(blocks)", "np.abs(blocks).round(6)"), "demo"),
    ],
)
def test_a_slip_at_an_edge_is_caught(old, new, scheme):
    assert (
        "differ from the oracle"
        in search(Mutant(old, new), "edges", scheme, shrink_attempts=0).failure
    )


@pytest.mark.parametrize("name", ["messages", "edges"])
def test_low_bit_wires_are_asked_only_of_schemes_that_have_one(name):
    class Noting(Oracle):
        def start(self, setup, weights):
            asked.update(tensor.scheme.wire for tensor in setup.tensors)
            super().start(setup, weights)

    asked = set()
    check(Noting(), name, "diloco")
    assert asked <= {"fp32", "bf16"}
    check(Noting(), name, "eager")
    assert {"int2", "int4", "codebook2"} <= asked


@pytest.mark.parametrize("name", ["messages", "edges"])
@pytest.mark.parametrize("kernel", ["torch", "torch-only"])
def test_the_plain_kernels_pass(virtual, kernel, name, monkeypatch):
    monkeypatch.setenv("DETONATION_KERNEL", kernel)
    if kernel == "torch-only":
        monkeypatch.delattr("detonation.kernels.portable.selection._largest_on_cpu")
    assert check(virtual, name, "demo").examples


class Silent(Oracle):
    """It counts nothing in a step that is not compared."""

    def step(self, gradients, lrs):
        before = self.sent.copy()
        super().step(gradients, lrs)
        self.sent = before if self.t == 300 else self.sent


class Forgetful(Oracle):
    def step(self, gradients, lrs):
        super().step(gradients, lrs)
        self.oracle_state = [
            own | {"x": ref.round_to(own["x"], self.setup.dtype)} for own in self.oracle_state
        ]


class Truncating(Oracle):
    def state(self):
        ranks = super().state()
        return [[own | {"x.stored": np.trunc(own["x"] * 64) / 64} for own in r] for r in ranks]


class Copying(Oracle):
    """A newcomer copies replica 0."""

    def resize(self, replicas):
        super().resize(replicas)
        for own in self.oracle_state:
            own["momentum"][-1] = own["momentum"][0]


@pytest.mark.parametrize(
    ("adapter", "name", "message"),
    [
        (Silent(), "long", "payload bytes since step 257"),
        (Forgetful(), "16-bit", "differ from the oracle"),
        (Truncating(), "16-bit", "are not x rounded to bf16"),
        (Copying(), "members", r"rank 2 .* momentum"),
    ],
)
def test_other_faults_are_named(adapter, name, message):
    with pytest.raises(AssertionError, match=message):
        check(adapter, name, "demo", shrink_attempts=0)


class Plain(Adapter):
    """It has only what is required, and fails if the kit passes one of its limits."""

    meshes, faults, constant_lr = ((1, 1), (2, 1)), ("nan",), True

    def __init__(self):
        wires = st.sampled_from(["fp32", "fp16"])
        self.schemes = {"random": strategies.random(wire=wires, beta=0.5, update="sign")}
        self.leaves_out = {"long": "a step takes a second"}

    def supports(self, setup):
        return all(tensor.size < 10_000 for tensor in setup.tensors)

    def start(self, setup, weights):
        assert self.supports(setup) and (setup.replicas, setup.shards) in self.meshes
        assert setup.dtype == "fp32" and setup.tensors[0].scheme.beta == 0.5
        assert setup.tensors[0].scheme.wire in ("fp32", "fp16")
        self.inner = DeafToTheScheduler()
        self.inner.start(setup, weights)

    def step(self, gradients, lrs):
        self.inner.step(gradients, lrs)

    def state(self):
        return self.inner.state()


def test_an_adapters_limits_are_kept_and_printed():
    report = verify(Plain(), examples=12)
    assert report.passed, report
    assert report.results["random"]["halfway"].examples == 1
    assert str(report).partition("Left out:\n")[2].splitlines() == [
        "  bytes: the adapter lacks payload_bytes() or predicted_bytes()",
        "  conserve: it changes the scheme's options; allow that with takes_any_options",
        "  reload: the adapter has no reload()",
        "  shards: the scheme does not promise the same result on any number of shards;"
        " a scheme of yours opts in with shard_invariant = True",
        "  shares: the adapter does not set takes_shares",
        "  part of large: supports() refuses some of its tensors",
        "  buckets: supports() refuses some of its tensors",
        "  buckets: supports() refuses a tensor that fills a bucket",
        "  many: the adapter has no mesh of 9 replicas or more",
        "  part of messages: supports() refuses some of its tensors",
        "  long: a step takes a second",
        "  16-bit: the adapter's dtypes have neither bf16 nor fp16",
        "  members: the adapter has no resize()",
        "  meshes other than 1x1, 2x1",
        "  options that the adapter's schemes do not offer",
        "  gradients that are missing or inf",
        "  changes of the learning rate",
    ]


def test_every_empty_cell_has_a_reason():
    adapter = Oracle()
    adapter.meshes = [(1, 2)]
    adapter.supports = lambda setup: max(tensor.size for tensor in setup.tensors) < 200
    report = verify(adapter, schemes=["nosync", "localadam"], examples=1)
    cells = [result for row in report.results.values() for result in row.values()]
    assert len(cells) == 2 * len(CHECKS)
    assert [cell.check for cell in cells if not (cell.examples or cell.left_out)] == []


def test_a_slip_in_leaves_out_is_refused():
    adapter = Oracle()
    adapter.leaves_out = {"lung": "too slow"}
    with pytest.raises(ValueError, match="unknown check 'lung'"):
        verify(adapter)


def test_the_long_example_keeps_every_default():
    adapter = Oracle()
    check(adapter, "long", "desloc")
    assert (adapter.setup.tensors[0].scheme, adapter.t) == (ref.DesLoc(), 1030)
    check(adapter, "large", "demo", examples=1)
    assert adapter.setup.tensors[0].scheme == ref.DeMo()
