"""Real ranks, virtual ranks and the oracle agree on weights, state and bytes."""

import inspect

import pytest
from hypothesis import strategies as st

import detonation as dt
import reference as ref
from detonation.core import layout, plan
from reference import Setup, Tensor
from reference.conformance import Case, Oracle, Step, check, replay, strategies
from simulator.drivers.dry_run import dry_run
from simulator.verification import OnVirtualRanks
from simulator.verification.twins import translate
from tests.support.rotation import one_in

SCHEMES = list(strategies.ALL_SCHEMES)
ANY_SCHEME = st.one_of(list(strategies.ALL_SCHEMES.values()))


@pytest.fixture(params=["default", "torch"])
def kernel(request, monkeypatch):
    """DeMo's compiled kernel, if it is installed, and its plain torch path."""
    monkeypatch.delenv("DETONATION_KERNEL", raising=False)
    if request.param == "torch":
        monkeypatch.setenv("DETONATION_KERNEL", "torch")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_generated_options(ours, scheme, effort):
    meshes = strategies.MESHES
    if not isinstance(ours, OnVirtualRanks):  # On real ranks, the simpler meshes take turns.
        simpler = [mesh for mesh in meshes if mesh != (2, 2)]
        meshes = [(2, 2), *one_in(len(simpler), simpler, SCHEMES.index(scheme))]
    for mesh in meshes:
        ours.meshes, variant = [mesh], strategies.MESHES.index(mesh)
        assert check(ours, "oracle", scheme, **effort(3, variant)).examples


@pytest.mark.parametrize("basis", ["dct", "identity", "random"])
def test_demo_in_each_basis(virtual, basis, kernel, effort):
    check(virtual, "oracle", strategies.demo(basis=basis), **effort(20))


@pytest.mark.parametrize("mesh", [(2, 3), (1, 4)])
def test_uneven_and_empty_shards(ours, mesh, effort):
    ours.meshes = [mesh]
    check(ours, "oracle", ANY_SCHEME, **effort(8))


def test_five_rows_over_four_shards(ours):
    compressed = ref.DiLoCo(period=2, delay=1, compress=ref.DeMo(topk=99), inner="muon")
    schemes = [ref.DeMo(topk=99), ref.Random(), ref.Striding(), ref.PowerSGD(rank=1), compressed]
    setup = Setup(tuple(Tensor((5, 3), scheme, lr=0.1) for scheme in schemes), 2, 4)
    replay(ours, "oracle", Case(setup, steps=5, start="normal"))


@pytest.mark.parametrize("replicas", [7, 8, 127, 128])
def test_each_message_format_of_the_sign_wire(virtual, replicas):
    options = {"wire": "sign", "update": "sgd"}
    schemes = [ref.Full(**options), ref.Random(fraction=0.5, **options), ref.DeMo(**options)]
    setup = Setup(tuple(Tensor((17,), scheme, lr=1.0) for scheme in schemes), replicas)
    # All ones is the largest sum, which an integer too narrow would wrap.
    replay(virtual, "oracle", Case(setup, steps=2, pattern=(Step("integers"), Step("ones"))))
    assert set(virtual.predicted_bytes().values()) == {virtual.payload_bytes()[0] / 2}


def test_eight_replicas(effort):
    check(OnVirtualRanks(meshes=[(8, 1)]), "oracle", ANY_SCHEME, **effort(15))


@pytest.mark.parametrize(
    ("scheme", "values"),
    [
        (ref.DeMo(), "normal"),
        (ref.DeMo(topk=8, alpha=0.2, wire="bf16", average="all", update="sgd"), "normal"),
        (ref.DeMo(topk=4, chunk=32, flat=True, wire="sign"), "normal"),
        (ref.DeMo(topk=8, basis="random"), "normal"),
        (ref.DeMo(topk=8, basis="identity", update="adamw"), "integers"),
        (ref.DeMo(topk=128, basis="identity"), "integers"),
        (ref.Random(fraction=1 / 32), "normal"),
    ],
    ids=lambda value: str(translate(value, ref, dt)),
)
def test_full_size_tiles(ours, scheme, values, kernel):
    setup = Setup((Tensor((130, 70), scheme, lr=0.01),), replicas=2)
    tally = replay(ours, "oracle", Case(setup, steps=2, pattern=(Step(values),)))
    assert tally.excused <= 0.02 * tally.compared


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("shape", [(3, 19, 16), (1, 16, 18)], ids=str)
def test_stacks(ours, shape, shards, kernel):
    schemes = [ref.DeMo(topk=4), ref.DeMo(topk=2, chunk=12, basis="random", update="sgd")]
    schemes += [ref.DeMo(topk=2, flat=True), ref.PowerSGD(rank=2, update="sgd")]
    schemes += [ref.Full(update=ref.Muon(steps=2)), ref.DiLoCo(period=2, compress=schemes[0])]
    setup = Setup(tuple(Tensor(shape, scheme, lr=0.01) for scheme in schemes), 2, shards)
    tally = replay(ours, "oracle", Case(setup, steps=2))
    assert tally.excused <= 0.02 * tally.compared


@pytest.mark.parametrize("shape", [(16, 16, 16), (17, 16, 16), (2, 15, 16), (2, 16, 15)], ids=str)
def test_shapes_at_the_edge_of_being_a_stack(virtual, shape):
    replay(virtual, "oracle", Case(Setup((Tensor(shape, ref.DeMo(topk=4)),), 2, 2), steps=1))


@pytest.mark.parametrize("values", ["normal", "ones", "sparse", "spread"])
@pytest.mark.parametrize("exponent", [-57, 57])
def test_a_grid_of_full_size_tiles_at_extreme_scales(virtual, values, exponent, kernel):
    setup = Setup((Tensor((128, 200), ref.DeMo(topk=4, update="sgd"), lr=0.01),), replicas=3)
    replay(virtual, "oracle", Case(setup, steps=2, pattern=(Step(values, exponent),)))


@pytest.mark.parametrize("outer", [ref.Adopt(), ref.AdamW()], ids=["adopt", "adamw"])
def test_generated_gradients_leave_an_outer_rule_its_squares(virtual, outer):
    """Once v is reset, a step without a gradient is as long as m / eps."""
    periods = "never", "reset"
    scheme = ref.DesLoc(period=1, inner="adamw", outer=outer, state_periods=periods, clip=None)
    setup, pattern = Setup((Tensor((3,), scheme, lr=1.0),), 2), (Step(exponent=57), Step("zeros"))
    with pytest.raises(AssertionError, match="differ from the oracle"):
        replay(virtual, "oracle", Case(setup, 5, pattern))
    bounded = tuple(strategies.within_range(step, setup) for step in pattern)
    assert replay(virtual, "oracle", Case(setup, 5, bounded)).compared


def test_many_slabs_and_buckets(virtual, kernel, monkeypatch, effort):
    """What only a large model would reach, with the limits scaled down to these tensors."""
    monkeypatch.setitem(layout.BUNDLE_SIZES, "cpu", 16)
    monkeypatch.setattr(plan, "DENSE_BUCKETS", (1, 2**26))
    monkeypatch.setattr(plan, "COMPRESSED_BUCKETS", (1, 2**30))
    check(virtual, "oracle", st.one_of(strategies.demo(), ANY_SCHEME), **effort(40))


class DryRun(Oracle):
    """The oracle's values with the dry run's bytes, to check those step by step on every rank."""

    def payload_bytes(self):
        shapes = [tensor.shape for tensor in self.setup.tensors]
        schemes = [translate(tensor.scheme, ref, dt) for tensor in self.setup.tensors]
        R, S = self.setup.replicas, self.setup.shards
        plans = [dry_run(shapes, schemes, replicas=R, shards=S, shard=s) for s in range(S)]
        return [sum(map(own.payload_bytes_at, range(self.t))) for own in plans] * R


def test_the_dry_run_has_the_bytes_of_every_step(effort):
    adapter = DryRun()
    adapter.meshes = [(2, 1), (2, 3), (8, 2)]
    check(adapter, "oracle", ANY_SCHEME, **effort(25))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ref.__all__
        if hasattr(dt, name) and not inspect.isabstract(getattr(dt, name))
    ],
)
def test_defaults_are_the_specifications(name):
    ours, specified = getattr(dt, name)(), getattr(ref, name)()
    for option in vars(ours).keys() & vars(specified).keys():
        assert translate(getattr(ours, option), dt, ref) == getattr(specified, option), option


@pytest.mark.parametrize("scheme", SCHEMES)
def test_unequal_shares(ours, scheme, effort):
    assert check(ours, "shares", scheme, **effort(3)).examples


def test_weighted_signs_are_gathered_among_any_number_of_replicas(virtual):
    options = {"wire": "sign", "update": "sgd"}
    schemes = [ref.Full(**options), ref.Random(fraction=0.5, **options), ref.DeMo(**options)]
    setup = Setup(tuple(Tensor((17,), scheme, lr=1.0) for scheme in schemes), replicas=9)
    assert replay(virtual, "shares", Case(setup, steps=2)).compared
