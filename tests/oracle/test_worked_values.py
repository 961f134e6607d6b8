"""The oracle against values worked out from the specification's formulas, without its code."""

import hashlib
import math
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import reference as ref
from reference.demo import basis
from reference.randomness import gaussian, random_elements
from reference.schedule import Schedule
from reference.wire import round_to, wire_mean


def run(scheme, x, *steps, shards=1, lr=1.0, weight_decay=0.0):
    """The state of one tensor after steps, each of which lists every rank's gradient."""
    tensor = ref.Tensor(np.shape(x), scheme, lr, weight_decay)
    setup = ref.Setup((tensor,), len(steps[0]) // shards, shards)
    state = ref.initial_state(setup, [x])
    for t, ranks in enumerate(steps):
        gradients = [[None if g is None else np.array(g, dtype=float)] for g in ranks]
        state = ref.step(setup, t, state, gradients)
    return state[0]


@pytest.mark.parametrize(
    ("rule", "moved"),
    [
        (ref.Sign(), 1 - 1),
        (ref.SGD(), 4 - 2),
        (ref.SGD(momentum=0.5), 4 + 0),
        (ref.SGD(momentum=0.5, nesterov=True), 6 - 2),
        # m = 2, 0 and v = 8, 6.
        (ref.AdamW(betas=(0.5, 0.5), eps=1), 4 / 5 + 0),
        (ref.AdamW(betas=(0, 0.5), eps=1), 4 / 5 - 2 / (math.sqrt(6 / 0.75) + 1)),
        (ref.AdamW(betas=(0.5, 0.5), eps=1, bias_correction=False), 2 / (math.sqrt(8) + 1)),
        (ref.Adopt(betas=(0.5, 0.5)), 0.5 * -2 / 4),
    ],
)
def test_rules_on_gradients_4_then_minus_2(rule, moved):
    assert_allclose(run(ref.NoSync(update=rule), [0], [[4]], [[-2]])["x"], [[-moved]])


def test_adopt_skips_decay_at_first_and_clamps_by_age():
    scheme = ref.NoSync(update=ref.Adopt(betas=(0, 0.5)))
    assert run(scheme, [1], [[3]], weight_decay=0.5)["x"] == 1
    assert_allclose(run(scheme, [0], [[1]], [[9]], [[99]])["x"], -(1 + 2**0.25))


def test_muon_maps_singular_values_of_the_whole_tall_matrix():
    g = [[3, 0], [0, 0], [0, 4], [0, 0]]
    sigma = np.array([0.6, 0.8])
    for _ in range(5):
        sigma = 3.4445 * sigma - 4.7750 * sigma**3 + 2.0315 * sigma**5
    x = run(ref.NoSync(update="muon"), np.zeros((4, 2)), [g, g], shards=2)["x"][0]
    assert_allclose(x, -math.sqrt(2) * (np.array(g) != 0) * sigma, rtol=1e-6)


def test_wires_round_as_numpy_does_and_clamp():
    v = np.random.default_rng(0).normal(size=2000) * np.logspace(-9, 3, 2000)
    assert_array_equal(round_to(v, "fp16"), v.astype(np.float16))
    assert_array_equal(round_to(v * 1e-35, "fp32"), (v * 1e-35).astype(np.float32))
    assert round_to(np.array([1e6, -1e6]), "fp16").tolist() == [32768, -32768]
    assert wire_mean(np.full((4, 1), 1e6), "fp16")[0] == 32768
    assert wire_mean(np.array([[5.0], [0.1], [-9.0]]), "sign")[0] == 1 / 3
    assert wire_mean(np.array([[768.0], [3.0], [3.0]]), "bf16")[0] == 256  # 256 + 1 ties to even.


def test_missing_and_non_finite_gradients_are_zero_for_their_shard_only():
    ranks = [[np.nan, 2, 2, 2], [2, 2, 2, 2], None, [8, 8, 8, 8]]
    x = run(ref.NoSync(update="sgd"), np.zeros(4), ranks, shards=2)["x"]
    assert x.tolist() == [[0, 0, -2, -2], [-4, -4, -4, -4]]


def test_shards_follow_torch_chunk():
    assert ref.Tensor((5, 3), ref.Full()).shard_shapes(4) == [(2, 3), (2, 3), (1, 3), (0, 3)]
    assert ref.Tensor((), ref.Full()).shard_shapes(2) == [(1,), (1,)]


def test_bases():
    u, j = np.ogrid[:5, :5]
    formula = np.sqrt(np.where(u == 0, 1, 2) / 5) * np.cos(np.pi * (2 * j + 1) * u / 10)
    assert_allclose(basis("dct", 5, 0), formula, atol=1e-15)
    triangle = basis("random", 4, 7).T @ gaussian(4, 4, "basis", 7, 4)
    assert_allclose(np.tril(triangle, -1), 0, atol=1e-14)
    assert (np.diag(triangle) > 0).all()


def test_gaussian_reads_the_stream_in_row_major_order():
    u = int.from_bytes(hashlib.shake_256(b"powersgd,3").digest(8)[4:], "little")
    assert_allclose(gaussian(3, 2, "powersgd", 3)[0, 1], NormalDist().inv_cdf((u + 0.5) / 2**32))


def test_demo_sends_the_mean_of_a_nearly_constant_tile():
    state = run(ref.DeMo(topk=1, alpha=0.5, update="sgd"), np.zeros((2, 2)), [[[5, 3], [4, 4]]])
    assert_allclose(state["x"][0], np.full((2, 2), -4))
    assert_allclose(state["momentum"][0], [[3, 1], [2, 2]])


@pytest.mark.parametrize(
    ("options", "Q"),
    [
        ({}, [2, 2, 0, 6]),
        ({"average": "all"}, [2, 1, 0, 3]),
        ({"wire": "sign"}, [0.5, 1, 0, 1]),
    ],
)
def test_demo_averages(options, Q):
    scheme = ref.DeMo(topk=2, basis="identity", update="sgd", **options)
    state = run(scheme, np.zeros(4), [[4, 2, -2, 0], [0, 0, 0, 6]])
    assert (-state["x"]).tolist() == [Q, Q]
    assert state["momentum"].tolist() == [[0, 0, -2, 0], [0, 0, 0, 0]]


def test_demo_edge_blocks_and_flat_runs():
    g = np.arange(1, 10).reshape(3, 3)
    for flat, sent in [(False, [5, 6, 8, 9]), (True, [2, 4, 6, 8, 9])]:
        scheme = ref.DeMo(topk=1, chunk=2, flat=flat, basis="identity")
        assert g[run(scheme, np.zeros((3, 3)), [g])["x"][0] != 0].tolist() == sent


def test_striding_sends_what_has_built_up():
    state = run(ref.Striding(fraction=0.5, beta=0.5, update="sgd"), [0, 0, 0], *[[[2, 2, 2]]] * 2)
    assert state["x"].tolist() == [[-2, -3, -2]]
    assert state["momentum"].tolist() == [[2, 0, 2]]


def test_random_elements_are_distinct_and_equally_likely():
    for n in range(1, 70):
        assert sorted(random_elements(n, 1.0, 0, n, 0)) == list(range(n))
    counts = np.bincount([e for t in range(2000) for e in random_elements(10, 0.3, 0, t, 0)])
    assert np.abs(counts - 600).max() < 4 * math.sqrt(2000 * 0.3 * 0.7)


def test_powersgd_recovers_a_matrix_of_lower_rank_and_keeps_the_idle_column():
    mean, own = np.outer([1, 2, 3, 4, 5], [2, 0, 1, 0, 2]), np.eye(5)
    state = run(ref.PowerSGD(rank=2, update="sgd"), np.zeros((5, 5)), [mean + own, mean - own])
    assert_allclose(state["x"][0], -mean, atol=1e-5)
    assert_allclose(state["error"], [own, -own], atol=1e-5)
    assert_allclose(abs(state["factor"][0, 0, :, 0]), np.array([2, 0, 1, 0, 2]) / 3, atol=1e-6)
    assert_array_equal(state["factor"][0, 0, :, 1], gaussian(5, 2, "powersgd", 0)[:, 1])


@pytest.mark.parametrize(("mix", "x"), [(0, [0.7, 0.7]), (0.5, [0.75, 0.65])])
def test_outer_average(mix, x):
    assert_allclose(run(ref.LocalSGD(period=1, mix=mix), [1], [[0.2], [0.4]])["x"][:, 0], x)


def test_diloco_takes_nesterov_steps_with_one_replica():
    x = run(ref.DiLoCo(period=1, inner="sgd"), [0], [[1]], [[1]])["x"]
    assert_allclose(x, -0.7 * (1 + 0.9) - 0.7 * (1 + 0.9 * 1.9))


def test_a_delayed_exchange_is_pending_until_it_lands():
    scheme, step = ref.LocalSGD(period=2, delay=1), [[1], [3]]
    waiting = run(scheme, [0], step, step)
    assert (waiting["x"].tolist(), waiting["pending"].tolist()) == ([[-2], [-6]], [[4], [4]])
    landed = run(scheme, [0], step, step, step)
    assert (landed["x"].tolist(), landed["pending"].tolist()) == ([[-4], [-4]], [[0], [0]])


def test_desloc_clips_and_averages_before_the_inner_step():
    scheme = ref.DesLoc(period=1, state_periods=(1,), inner=ref.SGD(momentum=0.5))
    state = run(scheme, [0], [[7], [0]], [[0], [-7]])
    assert state["inner.m"].tolist() == [[0.25], [-0.75]]
    assert state["x"].tolist() == [[-0.75], [0.25]]


def test_a_reset_restarts_the_bias_correction():
    scheme = ref.LocalAdam(period=2, state_periods=("reset", "reset"))
    assert_allclose(run(scheme, [0], [[1]], [[1]], [[-0.5]])["x"], -1, rtol=1e-6)


def test_a_compressed_outer_step_counts_rounds_and_feeds_back():
    scheme = ref.LocalSGD(period=2, compress=ref.Striding(fraction=0.5, beta=1))
    state = run(scheme, [0, 0], *[[[1, 1]]] * 4)
    assert (state["x"].tolist(), state["momentum"].tolist()) == ([[-2, -4]], [[2, 0]])


def test_a_late_update_rests_at_step_0_and_its_rule_is_a_step_younger():
    scheme = ref.Full(delay=1, update=ref.AdamW(betas=(0.5, 0.5), eps=1))
    first = run(scheme, [8.0], [[2], [6]], weight_decay=0.5)
    assert (first["x"][0], first["update.m"][0], first["pending"][0]) == (8, 0, 4)
    second = run(scheme, [8.0], [[2], [6]], [[-1], [-3]], weight_decay=0.5)
    assert second["x"][0] == pytest.approx(8 - 4 / 5 - 4) and second["pending"][0] == -2


def test_those_that_stay_send_a_late_mean_again():
    setup = ref.Setup((ref.Tensor((1,), ref.Full(delay=1, update="sgd"), lr=1.0),), replicas=2)
    gradients = [[[np.array([2.0])], [np.array([6.0])]], [[np.zeros(1)]] * 2]
    [state] = ref.run(setup, [np.zeros(1)], gradients, members={1: [1, None]})
    assert state["x"].tolist() == [[-6], [-6]]


def test_a_pair_loses_nothing_of_its_sum_to_rounding():
    state = run(ref.Pair(wire="bf16", update="sgd"), [0.0], [[257], [2]])
    assert state["x"].tolist() == [[-257 + 127], [-2 - 127]]


def test_gossip_is_diloco_with_a_pair():
    outer = {"period": 1, "inner": "sgd", "outer": "sgd", "outer_lr": 1.0, "wire": "bf16"}
    for scheme in (ref.Gossip(**outer), ref.DiLoCo(compress=ref.Pair(), **outer)):
        # The weights 257 and 2 are rounded, and not their changes, which bf16 holds exactly.
        assert run(scheme, [1.0], [[-256], [-1]])["x"].tolist() == [[130], [129]]


def test_a_summed_wire_rounds_each_replicas_share():
    class Integers(ref.Wire):
        summed_as = "integer"

        def round(self, values):
            return np.rint(values)

    state = run(ref.Full(wire=Integers(), update="sgd"), [0.0], [[2.5], [7.5]])
    assert (state["x"].tolist(), state["error"].tolist()) == ([[-5], [-5]], [[0.5], [-0.5]])
    with pytest.raises(ValueError, match="summed_as is 'half'; choose from fp32"):
        type("Halves", (ref.Wire,), {"summed_as": "half"})


def test_fragments_are_dealt_by_size():
    scheme = ref.DiLoCo(period=5, fragments=2)
    setup = ref.Setup(tuple(ref.Tensor((n,), scheme) for n in (2, 5, 3, 2)))
    assert [Schedule.of(setup, i).offset for i in range(4)] == [2, 0, 2, 0]


def test_a_newcomer_starts_from_the_mean():
    [state] = ref.join([run(ref.NoSync(update=ref.SGD(momentum=0.5)), [0], [[1], [3]])])
    assert (state["x"][2], state["update.m"][2]) == (-2, 2)


@pytest.mark.parametrize(
    ("scheme", "shape", "replicas", "nbytes"),
    [
        (ref.DeMo(), (64, 64), 2, 32 * 5.5),
        (ref.DeMo(wire="bf16"), (64, 64), 2, 32 * 3.5),
        (ref.DeMo(wire="sign"), (64, 64), 200, 32 * 1.75),
        (ref.DeMo(), (64, 64), 1, 0),
        (ref.DeMo(), (), 2, 4),
        (ref.Full(wire="sign"), (15,), 7, 4),
        (ref.Full(wire="sign"), (15,), 8, 15),
        (ref.Full(wire="sign"), (15,), 127, 15),
        (ref.Full(wire="sign"), (15,), 128, 24),
        (ref.Random(fraction=0.1), (30,), 2, 12),
        (ref.Striding(fraction=0.4, wire="fp16"), (10,), 2, 8),
        (ref.PowerSGD(rank=2), (5, 6), 2, 88),
        (ref.PowerSGD(rank=2), (4, 4), 2, 64),
        (ref.NoSync(), (9,), 2, 0),
    ],
)
def test_payload_bytes(scheme, shape, replicas, nbytes):
    setup = ref.Setup((ref.Tensor(shape, scheme),), replicas)
    assert ref.payload_bytes(setup, 0) == ref.mean_payload_bytes(setup) == [nbytes] * replicas


def test_desloc_sends_170_times_less_than_full_and_half_of_local_adam():
    def cycle(scheme):
        setup = ref.Setup((ref.Tensor((10,), scheme),), replicas=2)
        total = sum(ref.payload_bytes(setup, t)[0] for t in range(1, 1537))
        assert total == 1536 * ref.mean_payload_bytes(setup)[0]
        return total

    desloc = cycle(ref.DesLoc(period=256))
    assert cycle(ref.Full()) / desloc == 1536 / 9
    assert cycle(ref.LocalAdam(period=256)) == 2 * desloc


def test_an_unknown_choice_is_refused_with_the_valid_ones():
    with pytest.raises(ValueError, match="wire is 'fp8'; choose from fp32, bf16, fp16, sign"):
        ref.Full(wire="fp8")
