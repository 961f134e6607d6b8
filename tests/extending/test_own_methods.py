"""A researcher's rule, wire or scheme gets all that the built-in ones get."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import detonation as dt
import reference as ref
import simulator as sim
from reference.conformance import CHECKS, ConformanceError, check, verify
from reference.conformance.checks import search
from reference.conformance.real_sizes import EXAMPLES
from simulator.drivers.dry_run import dry_run
from simulator.verification import OnRealRanks, OnVirtualRanks
from tests.schemes.harness import Mesh, identical, random_weights
from tests.support.ranks import of_every_rank, on_ranks, run_on
from tests.support.rotation import one_in
from tests.support.toys import Dot, assert_same, prepared, push, snapshot, train, whole
from tests.support.user_methods import methods
from tests.support.user_methods.methods import (
    RULES,
    SCHEMES,
    TWINS,
    WIRES,
    Late,
    Nibbles,
    Pairs,
    RMSProp,
    Slices,
    Ternary,
    options,
)
from tests.training.toys import regression

EVERY = [*RULES, *WIRES, *SCHEMES]
each_method = pytest.mark.parametrize("scheme", EVERY, ids=str)


@each_method
def test_the_text_form_round_trips(scheme):
    assert dt.parse_scheme(str(scheme)) == scheme


@each_method
def test_it_matches_its_twin_and_keeps_every_law(scheme):
    checks = [name for name in CHECKS if name not in EXAMPLES]
    # The checks at real sizes take turns. Each still meets a rule, a wire and a scheme.
    checks += one_in(3, EXAMPLES, EVERY.index(scheme))
    report = verify(OnVirtualRanks(scheme, twins=TWINS), checks=checks, examples=2)
    row = report.results[str(scheme)]
    idle = {name for name, cell in row.items() if not (cell.examples or cell.tally.compared)}
    assert report.passed and row["oracle"].examples, report
    if "buckets" in idle and "two paths" in str(row["buckets"].left_out):
        idle.remove("buckets")  # It has one step, which may be a tie.
    if not scheme.takes_shares:
        idle.remove("shares")
    assert idle <= {"conserve", "agree", "shards", "halfway"}


def test_real_ranks_match_the_twins():
    schemes = [RULES[2], WIRES[2], WIRES[7], Pairs(), Late(wire=Nibbles()), Slices()]
    for mesh in [(2, 2), (3, 1)]:
        with OnRealRanks(*schemes, meshes=[mesh], twins=TWINS, files=True) as ranks:
            report = verify(ranks, checks=["oracle", "bytes"], examples=2)
            assert report.passed, report
            assert all(row["oracle"].examples for row in report.results.values())


@options
class LateEpsilon(RMSProp):
    def direction(self, g, states, ages):
        super().direction(g, states, ages)
        return g / (states[0] + 1e-8).sqrt()


class Truncating(Nibbles):
    def encode(self, values):
        return super().encode(values * 0.99)


class Heavier(Pairs):
    def meet(self, shard, step):
        shard.state["v"] *= 1.01
        return super().meet(shard, step)


@pytest.mark.parametrize(
    ("scheme", "twins"),
    [
        (dt.Full(update=LateEpsilon()), {LateEpsilon: methods.RMSPropTwin}),
        (dt.DiLoCo(wire=Truncating()), {Truncating: methods.NibblesTwin}),
        (dt.DeMo(wire=Truncating()), {Truncating: methods.NibblesTwin}),
        (Heavier(period=50), {Heavier: methods.PairsTwin}),
    ],
    ids=["rule", "wire under a long period", "wire under demo", "scheme in its second round"],
)
def test_a_twin_catches_a_slip(scheme, twins):
    with pytest.raises(ConformanceError, match="differ from the oracle"):
        check(OnVirtualRanks(scheme, twins=twins), "oracle", str(scheme), shrink_attempts=0)


def test_a_step_that_cannot_be_judged_hides_no_other():
    class Wavering(methods.RMSPropTwin):
        def direction(self, g, states, ages):
            if ages[0] == 1 and bool(g.sum() / 3 * 3 > g.sum()):  # Only rounding decides this.
                return g, states
            return super().direction(g, states, ages)

    def long(rule):
        adapter = OnVirtualRanks(dt.Full(update=rule()), twins={rule: Wavering})
        return search(adapter, "long", *adapter.schemes, shrink_attempts=0)

    class Hasty(RMSProp):
        def direction(self, g, states, ages):
            return super().direction(g, states, ages) * (1 + (ages[0] > 100))

    right = long(RMSProp)
    assert (right.examples, right.error) == (0, None) and "two paths" in right.left_out[0]
    assert "differ from the oracle" in long(Hasty).failure


@pytest.mark.parametrize(
    ("rounding", "advice"),
    [
        (np.asarray, "plain array .* use NumPy's functions"),
        (lambda values: float(values.max()) * values, "leave it as an array"),
        (lambda values: values.__iadd__(1), "write a = a . b"),
        (np.fft.fft, "multiply by a real matrix"),
    ],
)
def test_a_twin_that_cannot_run_on_intervals_is_told_what_can(rounding, advice):
    class Awkward(methods.NibblesTwin):
        def round(self, values):
            return rounding(values)

    adapter = OnVirtualRanks(dt.Full(wire=Nibbles()), twins={Nibbles: Awkward})
    with pytest.raises(ConformanceError, match=advice):
        check(adapter, "oracle", "full:wire=nibbles", shrink_attempts=0)


@pytest.mark.parametrize(
    ("twins", "message"),
    [({RMSProp: ref.Sign}, "only one has beta"), ({RMSProp: methods.NibblesTwin}, "twins maps")],
)
def test_an_unlike_twin_is_refused(twins, message):
    with pytest.raises(ValueError, match=message):
        OnVirtualRanks(twins=twins)


def test_a_false_declaration_fails_the_agree_law():
    class Boastful(Pairs):
        weights_are = "equal"

    with pytest.raises(ConformanceError, match="differ from replica 0"):
        check(OnVirtualRanks(), "agree", Boastful(), shrink_attempts=0)


@pytest.mark.parametrize("scheme", [RULES[2], WIRES[7], Pairs(), Late(), Slices()], ids=str)
def test_it_trains_while_nodes_join_and_leave(scheme):
    run = sim.train(regression(), scheme, steps=60, lr=0.02, resize={20: 5, 40: 3})
    assert run.history["replicas"].unique().tolist() == [2, 5, 3]
    assert run.val_loss < 0.6 * run.history["loss"][0]


def test_a_wire_that_keeps_its_error_loses_nothing():
    mesh = Mesh(dt.Full(wire=Ternary(), update="sgd"), [torch.zeros(3)], replicas=1)
    mesh.run(100, gradients=[[torch.tensor([1.0, 0.25, 0.01])]], lr=1.0)
    assert (mesh.state("error") - mesh.weights[0][0]).tolist() == pytest.approx([100, 25, 1])
    assert mesh.weights[0][0][2] < 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_may_be_called_residual(dtype):
    scheme, start = Late(wire=Ternary()), [torch.ones(3)]
    gradients = [[torch.tensor([1.0, 0.25, 0.0])]] * 2
    mesh = Mesh(scheme, [start[0].to(dtype)]).run(201, gradients=gradients, lr=1e-3)
    assert mesh.weights[0][0].tolist() == pytest.approx([0.8, 0.95, 1.0], abs=2**-8)


def test_a_rule_sees_its_whole_shard_unless_it_is_elementwise():
    class Normalised(dt.AdamW):
        def direction(self, g, states, ages):
            return g / g.norm()

    for scheme in (dt.Full, dt.DeMo, dt.Random):
        mesh = Mesh(scheme(update=Normalised()), [torch.zeros(700, 500)]).run(1, lr=1.0)
        assert mesh.weights[0][0].double().norm().item() == pytest.approx(1, rel=1e-4)


@each_method
def test_work_that_virtual_ranks_share_changes_nothing(scheme):
    start = random_weights((9, 7), (), (20,))
    shared, alone = (Mesh(scheme, start, 3, 2, pool_work=share).run(7) for share in (True, False))
    assert all(map(identical, shared.weights, alone.weights))


def test_a_stage_may_change_what_it_sent_and_what_it_got():
    class Careless(dt.Scheme):
        def stages(self, sizes):
            return [dt.Stage(self.meet)]

        def meet(self, shard, step):
            total = yield dt.Collective("all_reduce", shard.weight)
            shard.weight += total.mul_(10)

    assert Mesh(Careless(), [torch.ones(1)], replicas=3).run(1).weights == [[31.0]] * 3


@pytest.mark.parametrize(
    ("scheme", "payload"),
    [
        (dt.Full(wire=Nibbles(run=64)), 1024 * 1024 * (0.5 + 4 / 64)),
        (dt.DiLoCo(period=10, wire=Ternary()), (1024 * 1024 + 4) / 10),
        (Pairs(period=50), 4 * 1024 * 1024 / 50),
        (Slices(), 4 * 1024 * 1024 * (3 / 4 + 1 / 4)),
    ],
    ids=str,
)
def test_it_is_priced(scheme, payload):
    assert sim.predict([(1024, 1024)], scheme, sim.Cluster(nodes=4)).payload_bytes == payload


def test_sizes_that_change_with_the_replicas_are_priced_at_each_number():
    table = sim.sweep([(6001,)], [Slices(), Pairs(period=1)], nodes=[2, 3, 8, 100])
    assert table["payload_bytes"].tolist() == [24008, 24012, 24032, 24400, *[24004] * 4]
    assert table["inter_node_bytes"][4:].nunique() == 1


def test_a_method_that_needs_values_is_refused_beyond_a_limit():
    with pytest.raises(ValueError, match=r"wire=ternary does not run on shapes .* use more shards"):
        dry_run([(2**14, 2**14)], dt.Full(wire=Ternary()), replicas=2)


def test_a_rules_matrix_products_are_priced_under_any_scheme():
    shapes, muon = [(256, 512)], dt.Muon(steps=2)
    with FlopCounterMode(display=False) as counter:
        muon.on_whole_matrix(torch.ones(shapes[0]))
    flops = counter.get_total_flops()
    assert dry_run(shapes, Pairs(inner=muon), replicas=2).flops == flops
    assert dry_run(shapes, dt.DiLoCo(period=4, outer=muon), replicas=2).flops == flops / 4


@options
class Squared(dt.Selector):
    side: float = 0.5
    shared = True

    @property
    def knob(self):
        return dt.Knob("side", 1e-3, 1.0)

    def count(self, size):
        return round(self.side**2 * size)

    def select(self, momentum, step, tensor):
        return torch.arange(self.count(len(momentum)))


def test_a_budget_turns_the_usual_knob_or_a_declared_one():
    assert sim.at_budget(Pairs(), 1 / 32) == Pairs(period=32)
    assert sim.at_budget(dt.DiLoCo(wire=Nibbles()), 1 / 32).period == 8
    assert sim.at_budget(Squared(), 1 / 16).side == pytest.approx(1 / 4, rel=0.01)


def test_the_default_rate_is_the_declared_one():
    class Timid(RMSProp):
        default_lr = 1e-4

    schemes = [Pairs(inner=Timid()), dt.DeMo(update=Timid()), Pairs(inner="sgd"), Late()]
    assert list(map(sim.default_lr, schemes)) == [1e-4, 1e-4, 0.3, 4e-3]


@pytest.mark.parametrize("scheme", [WIRES[7], Pairs(), Late(wire=Nibbles()), Slices()], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@on_ranks(4)
def test_a_sharded_run_resumes_bit_for_bit(scheme, dtype, tmp_path):
    model, opt = prepared(scheme, dtype=dtype)
    train(model, opt, 4)
    dt.save(tmp_path, model, opt)
    train(model, opt, 7)
    other, fresh = prepared(scheme, seed=1, dtype=dtype)
    dt.load(tmp_path, other, fresh)
    train(other, fresh, 7)
    assert_same(snapshot(other, fresh), snapshot(model, opt))


@on_ranks(4)
def test_states_move_to_another_mesh_as_declared(tmp_path):
    model, opt = dt.prepare(Dot(torch.zeros(5, 2)), Slices(), shards=2)
    push(model, opt, torch.arange(10.0).view(5, 2))
    dt.save(tmp_path, model, opt)
    model, opt = dt.prepare(Dot(torch.zeros(5, 2)), Slices(), shards=4)
    dt.load(tmp_path, model, opt)
    (state,) = opt.state.values()
    assert of_every_rank(state["rows"].tolist()) == [[2, 6], [10, 14], [18], []]
    assert of_every_rank(state["count"].item()) == [1, 1, 1, 0]  # No old shard overlaps the last.


def joined_on_real_ranks(scheme, gradients, folder):
    model, opt = dt.prepare(Dot(torch.ones(4, 3)), scheme, lr=0.1, shards=1)
    if dist.get_world_size() == 2:
        for step in gradients:
            push(model, opt, step[dist.get_rank()][0])
        return dt.save(folder, model, opt)
    dt.load(folder, model, opt)
    (state,) = opt.state.values()
    return {name: whole(value) for name, value in (state | {"x": model.weights[0]}).items()}


@pytest.mark.parametrize("name", ["desloc", "powersgd", "pairs"])
def test_a_newcomer_is_alike_in_the_oracle_the_simulator_and_a_checkpoint(name, tmp_path):
    scheme, twin = {
        "desloc": (dt.DesLoc(period=2, delay=1), ref.DesLoc(period=2, delay=1)),
        "powersgd": (dt.PowerSGD(rank=1), ref.PowerSGD(rank=1)),
        "pairs": (Pairs(), methods.PairsTwin(period=2, inner=ref.AdamW())),
    }[name]
    mesh = Mesh(scheme, [torch.ones(4, 3)])
    gradients = [mesh.random_gradients() for _ in range(3)]
    setup = ref.Setup((ref.Tensor((4, 3), twin, lr=0.1),), replicas=2)
    state = ref.initial_state(setup, [np.ones((4, 3))])
    for t, step in enumerate(gradients):
        mesh.step(step)
        state = ref.step(setup, t, state, [[whole(g) for g in own] for own in step])
    expected = {key: value[2].squeeze() for key, value in ref.join(state)[0].items()}
    if name == "pairs":  # It declares that a newcomer starts this one afresh.
        assert expected["v"].all()
        expected["v"] = 0 * expected["v"]

    mesh.weights.append([(mesh.weights[0][0] + mesh.weights[1][0]) / 2])
    mesh.ranks.resize(mesh.weights)
    virtual = mesh.ranks.engines[2][0].shards[0].held | {"x": mesh.weights[2][0]}
    run_on(2, joined_on_real_ranks, scheme, gradients, tmp_path)
    real = run_on(3, joined_on_real_ranks, scheme, gradients, tmp_path)[2]
    for newcomer in (virtual, real):
        actual = {key: np.asarray(value).squeeze() for key, value in newcomer.items()}
        assert_same(actual, expected, tolerance=1e-5)


@on_ranks(4)
def test_a_frozen_tensor_takes_the_mean_only_if_its_weights_stay_close():
    for scheme, expected in [(replace(Pairs(), period=9), 1), (dt.NoSync(), 4)]:
        model, opt = dt.prepare(Dot([0.0], [0.0]), scheme, lr=1.0, shards=1)
        for step in range(2):
            push(model, opt, [1.0 + step * dist.get_rank()], [1.0])
        model.weights[0].requires_grad_(False)
        push(model, opt, None, [1.0])
        assert len(set(of_every_rank(model.weights[0].item()))) == expected
