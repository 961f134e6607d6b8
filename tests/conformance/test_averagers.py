"""Any averager under either schedule, late means, and wires whose messages are summed."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import detonation as dt
import reference as ref
from reference import Setup, Tensor
from reference.conformance import Case, ConformanceError, Step, replay
from simulator.verification import OnRealRanks, OnVirtualRanks
from simulator.verification.twins import translate

options = dataclass(frozen=True, kw_only=True)
SCALE = 3.0  # No power of two, so that partial sums fall between float16's own numbers.


@options
class ScaledHalves(dt.Wire):
    summed_as = torch.float16

    def encode(self, values):
        return (SCALE * values).half().view(torch.uint8)

    def decode(self, message, count):
        return message.view(torch.float16).float() / SCALE


@options
class ScaledHalvesTwin(ref.Wire):
    summed_as = "fp16"

    def round(self, values):
        return ref.round_to(SCALE * values, "fp16") / SCALE


@options
class FixedPoint(dt.Wire):
    summed_as = torch.int32

    def encode(self, values):
        return (4 * values).round().int().view(torch.uint8)

    def decode(self, message, count):
        return message.view(torch.int32) / 4


@options
class FixedPointTwin(ref.Wire):
    summed_as = "integer"

    def round(self, values):
        return np.rint(4 * values) / 4


@options
class Bytes(dt.Wire):
    keeps_error = False

    def encode(self, values):
        return values.view(torch.uint8)

    def decode(self, message, count):
        return message.view(torch.float32)


@options
class BytesTwin(ref.Wire):
    keeps_error = False

    def round(self, values):
        return values


@options
class Smoothed(dt.Averager):
    """The mean of a running sum, whose decay depends on the turn."""

    def mean_states(self, shard):
        return {"sum": dt.State()}

    def mean(self, shard, values, turn):
        total = shard.state["sum"].mul_(0.5 ** (turn % 3)).add_(values)
        return (yield dt.Collective("all_reduce", total / shard.replicas))


@options
class SmoothedTwin(ref.Averager):
    def initial_state(self, x):
        return {"sum": 0 * x}

    def mean(self, step, values, turn):
        step.state["sum"] = 0.5 ** (turn % 3) * step.state["sum"] + values
        return step.mean(step.state["sum"], "fp32")


TWINS = {ScaledHalves: ScaledHalvesTwin, FixedPoint: FixedPointTwin, Smoothed: SmoothedTwin}
TWINS |= {Bytes: BytesTwin}
STEADY = (Step(),) * 4
# A replica leaves, and later two join, each time while a mean travels.
CHANGES = (Step(), Step(), Step(members=(0, 2)), Step(), Step(members=(None, 1, None)), Step())


def case(schemes, replicas, shards=1, pattern=STEADY):
    tensors = tuple(Tensor((12, 9), scheme, lr=0.125, weight_decay=0.1) for scheme in schemes)
    return Case(Setup(tensors, replicas, shards), len(pattern), pattern, start="normal")


def on_summed_wires():
    for wire in (ScaledHalvesTwin(), FixedPointTwin()):
        yield ref.Full(wire=wire, update="sgd")
        yield ref.Random(wire=wire, update="sgd", fraction=0.5, delay=1)
        yield ref.DiLoCo(wire=wire, period=2, inner="sgd")
        yield ref.Pair(wire=wire, update="sgd")


@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_summed_wires_match_their_twins(replicas):
    replay(OnVirtualRanks(twins=TWINS), "oracle", case(on_summed_wires(), replicas))


def test_summed_wires_and_an_averager_match_their_twins_on_real_ranks():
    schemes = [
        *on_summed_wires(),
        SmoothedTwin(delay=1),
        ref.DiLoCo(compress=SmoothedTwin(), period=2),
    ]
    with OnRealRanks(twins=TWINS) as ranks:
        replay(ranks, "oracle", case(schemes, 3))


def test_a_wire_that_gathers_does_not_pass_for_one_that_sums():
    class Gathered(FixedPoint):
        summed_as = None

    adapter = OnVirtualRanks(twins={Gathered: FixedPointTwin})
    with pytest.raises(ConformanceError, match="differ from the oracle"):
        replay(adapter, "oracle", case([ref.Full(wire=FixedPointTwin())], 2))


def test_sixteen_bit_sums_do_not_pass_for_wider_ones():
    class Wide(ScaledHalvesTwin):
        summed_as = "fp32"

    adapter = OnVirtualRanks(twins={ScaledHalves: Wide})
    with pytest.raises(ConformanceError, match="differ from the oracle"):
        replay(adapter, "oracle", case([ref.Full(wire=Wide(), update="sgd")], 2))


@pytest.mark.parametrize("shards", [1, 2])
def test_members_change_while_a_mean_travels(shards):
    late = {"delay": 1, "update": "sgd"}
    schemes = [ref.DeMo(topk=4, delay=1), ref.Random(**late), ref.Full(wire="int4", **late)]
    schemes += [ref.PowerSGD(rank=1, **late), ref.Pair(**late), ref.NoSync(delay=1)]
    averagers = ref.PowerSGD(rank=1), ref.Pair(), ref.Full(wire="int8"), SmoothedTwin()
    schemes += [ref.DiLoCo(period=2, delay=1, compress=averager) for averager in averagers]
    tally = replay(OnVirtualRanks(twins=TWINS), "machine", case(schemes, 3, shards, CHANGES))
    assert tally.excused <= 0.02 * tally.compared


@pytest.mark.parametrize("kernel", [None, "torch"])
def test_a_late_demo_on_whole_and_ragged_tiles(virtual, kernel, monkeypatch):
    monkeypatch.delenv("DETONATION_KERNEL", raising=False)
    if kernel:
        monkeypatch.setenv("DETONATION_KERNEL", kernel)
    setup = Setup((Tensor((130, 70), ref.DeMo(topk=8, delay=1), lr=0.01),), replicas=2)
    assert replay(virtual, "oracle", Case(setup, steps=3)).compared


@pytest.mark.parametrize("wire", ["fp32", BytesTwin()], ids=str)
@pytest.mark.parametrize("kind", [ref.Pair, ref.Full])
def test_a_missing_gradient_of_one_element_can_be_sent(kind, wire):
    setup = Setup((Tensor((1,), kind(wire=wire, update="sgd")),), replicas=2)
    missing = Case(setup, pattern=(Step(faults=(("missing", 0, 0),)),))
    assert replay(OnVirtualRanks(twins=TWINS), "oracle", missing).compared


def test_the_authors_options(virtual):
    inner = ref.Muon(steps=2, nesterov=False, scale_wide=True)
    schemes = [
        ref.MuLoCo(period=2, inner=inner),
        ref.SparseLoCo(period=2, topk=8, average="senders"),
    ]
    tally = replay(virtual, "oracle", case(schemes, 3, 2))
    assert tally.excused <= 0.02 * tally.compared


def test_a_twin_may_lack_an_inherited_option_that_is_not_set():
    @options
    class Prompt(ref.Scheme):
        update: ref.Rule

    OnVirtualRanks(twins={Smoothed: Prompt})
    assert translate(Smoothed(), dt, ref, {Smoothed: Prompt}) == Prompt(update=ref.AdamW())
    with pytest.raises(ValueError, match="Prompt lacks the option delay"):
        translate(Smoothed(delay=1), dt, ref, {Smoothed: Prompt})
