"""A user's program against release e9e681b, for what a list of names and arguments cannot show.

This file is frozen. If a later release cannot run it, mend the release.
"""

import pytest
import torch

import detonation as dt
import simulator as sim
from reference.conformance import check, verify
from simulator.verification import OnVirtualRanks
from tests.release.e9e681b import methods

MATRIX = [(64, 64)]


def test_the_kit_holds_own_methods_against_their_twins():
    ranks = OnVirtualRanks(*methods.SCHEMES_WITH_TWINS, twins=methods.TWINS, meshes=[(2, 2)])
    assert verify(ranks, checks=["oracle"], examples=1).passed


def test_a_check_takes_its_options():
    options = {"profile": "quick", "seed": 3, "examples": 2, "shrink_attempts": 1}
    assert check(OnVirtualRanks(meshes=[(2, 1)]), "agree", "striding", **options).examples == 2


def test_own_methods_have_a_text_form():
    text = "diloco:inner=damped(beta=0.5),wire=sevenths(run=2)"
    scheme = dt.DiLoCo(inner=methods.Damped(beta=0.5), wire=methods.Sevenths(run=2))
    assert (str(scheme), dt.parse_scheme(text)) == (text, scheme)


def test_own_methods_give_their_rates_and_knobs():
    assert sim.default_lr(methods.Thinned()) == 0.07
    assert sim.default_lr(methods.Swapping(inner=methods.Damped())) == 0.03
    assert sim.at_budget(methods.Thinned(), 1 / 8, MATRIX) == methods.Thinned(stride=8)
    assert sim.at_budget(methods.Swapping(), 1 / 16, MATRIX) == methods.Swapping(period=16)


@pytest.mark.parametrize(
    ("scheme", "payload_bytes"),
    [
        (methods.Thinned(stride=4), 4096),
        (methods.Flattened(), pytest.approx(16384 / 3)),
        (methods.Swapping(period=8), 2048),
        (methods.Lagging(wire=methods.Sevenths()), 6144),
        (methods.Rotating(), 5464),
    ],
    ids=str,
)
def test_own_methods_are_priced_on_shapes_alone(scheme, payload_bytes):
    assert sim.predict(MATRIX, scheme, sim.Cluster()).payload_bytes == payload_bytes


@pytest.mark.parametrize("pace", [{"mfu": 0.3}, {"compute_seconds": 2.0}])
def test_a_prediction_takes_its_options(pace):
    cluster = sim.Cluster(nodes=4, gpus_per_node=2, node_mtbf="100 h", gpu_hour_price=2)
    options = {"shards": 2, "batch_size": 2, "seq_len": 128, "accumulate": 2, "precision": "bf16"}
    options |= {"recompute": True, "optimizer_seconds": 3.0, "total_tokens": "2B"}
    options |= {"on_failure": "restart", "checkpoint_seconds": 5, "checkpoint_interval": "30 min"}
    found = sim.predict("gpt2", "full", cluster, **options, **pace)
    assert found.step_seconds > 3 and 0 < found.goodput < 1
    assert found.tokens_per_second == pytest.approx(8 * 2 * 128 * 2 / found.step_seconds)


def test_an_optimizer_says_where_it_is_and_what_it_did():
    weight = torch.zeros(3, requires_grad=True)
    opt = dt.Optimizer([weight], methods.Thinned(stride=1), lr=0.5)
    weight.grad = torch.ones(3)
    opt.step()
    assert weight.tolist() == [-0.5] * 3
    assert (opt.mesh, opt.device, opt.node, opt.replica_count) == (None, weight.device, 0, 1)
    assert (opt.steps_taken, opt.nonfinite_gradients, opt.traffic.payload_bytes) == (1, 0, 0)
    assert [(own.step, own.nodes, own.joined) for own in opt.members] == [(0, (0,), ())]
