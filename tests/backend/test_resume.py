"""Checkpoints on real ranks: the same mesh, and others."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

import detonation as dt
from detonation.backend.placement import layout_of, local_part
from tests.support.ranks import new_team, of_every_rank, on_ranks, run_on
from tests.support.toys import (
    Dot,
    assert_same,
    prepared,
    push,
    snapshot,
    tokens,
    train,
    weights,
    whole,
)

SCHEMES = [
    "full:update=muon",
    "nosync",
    "demo:topk=4,chunk=4,update=adamw",
    "demo:topk=4,basis=random,wire=sign",
    "random:fraction=1/4",
    "striding:fraction=1/4",
    "powersgd:rank=1",
    "diloco:period=4",
    "diloco:period=4,delay=3,fragments=2,mix=0.5,compress=demo(topk=4)",
    "desloc:period=4,state_periods=(8,reset)",
    "localadam:period=4,delay=2",
    "localsgd:period=4",
    "full:wire=int4,update=lion",
    "sparseloco:period=4,topk=4,fragments=2",
    "muloco:period=4,wire=int2",
    "diloco:period=4,eager=true,wire=int8",
    "gossip:period=4,delay=3",
]
RUNS = [{"scheme": scheme} for scheme in SCHEMES] + [{"scheme": "demo", "dtype": torch.bfloat16}]


def save_at_6_and_go_on(path, options):
    model, opt = prepared(dropout=0.2, **options)
    torch.manual_seed(dist.get_rank())
    train(model, opt, 6)
    dt.save(path, model, opt, extra={"rank": dist.get_rank()})
    train(model, opt, 13)
    return snapshot(model, opt)


def resume(path, options):
    model, opt = prepared(dropout=0.2, seed=1, **options)
    assert dt.load(path, model, opt) == {"rank": dist.get_rank()}
    assert opt.steps_taken == 6
    train(model, opt, 13)
    return snapshot(model, opt)


@pytest.fixture(scope="module")
def other_processes():
    team = new_team(4)
    yield team
    team.close()


@pytest.mark.parametrize("options", RUNS, ids=str)
def test_saved_at_step_6_step_13_is_bit_identical(options, other_processes, tmp_path):
    unbroken = run_on(4, save_at_6_and_go_on, tmp_path, options)
    resumed = run_on(other_processes, resume, tmp_path, options)
    for actual, expected in zip(resumed, unbroken, strict=True):
        assert_same(actual, expected)


@on_ranks(4)
def test_saving_does_not_change_the_run(tmp_path):
    options = {"scheme": "diloco:period=4,delay=3"}
    model, opt = prepared(dropout=0.2, **options)
    torch.manual_seed(dist.get_rank())
    train(model, opt, 13)
    assert_same(save_at_6_and_go_on(tmp_path, options), snapshot(model, opt))


def with_momentum(value, shards=2):
    """A run whose weights and momentum are all `value`."""
    model, opt = dt.prepare(Dot(torch.zeros(4)), "random", shards=shards)
    local_part(model.weights[0]).fill_(value)
    opt.state[model.weights[0]]["momentum"].fill_(value)
    return model, opt


def loaded_momentum(path, shards=2):
    model, opt = with_momentum(99, shards)
    dt.load(path, model, opt)
    (value,) = {*opt.state[model.weights[0]]["momentum"].tolist(), *whole(model.weights[0])}
    return value


@on_ranks(4)
def test_each_replica_gets_its_own_momentum_back(tmp_path):
    own = (-1) ** (dist.get_rank() // 2)
    dt.save(tmp_path, *with_momentum(own))
    assert loaded_momentum(tmp_path) == own


@on_ranks(4)
def test_nodes_need_no_shared_disk_and_may_return_in_another_order(tmp_path):
    node = dist.get_rank() // 2
    dt.save(tmp_path / f"node{node}", *with_momentum(node))
    assert len(list(tmp_path.glob(f"node{node}/*/replica-*"))) == 2
    assert loaded_momentum(tmp_path / f"node{node}") == node
    assert loaded_momentum(tmp_path / f"node{1 - node}") == node


def test_newcomers_take_the_mean_and_leavers_are_dropped(tmp_path):
    run_on(2, lambda: dt.save(tmp_path / "0", *with_momentum([1, 4][dist.get_rank()], shards=1)))
    grown = run_on(4, lambda: loaded_momentum(tmp_path / str(dist.get_rank() // 3), shards=1))
    assert grown == [1, 4, 2.5, 2.5]
    run_on(4, lambda: dt.save(tmp_path / "four", *with_momentum(dist.get_rank(), shards=1)))
    assert run_on(4, loaded_momentum, tmp_path / "four") == [0, 0, 1, 1]


def test_the_run_goes_on_without_a_node_that_is_lost_for_good(tmp_path):
    def disk():
        return tmp_path / str(dist.get_rank())

    def load_from(path):
        with pytest.warns(RuntimeWarning, match="no node has replica-1-shard-0"):
            return loaded_momentum(path, shards=1)

    run_on(4, lambda: dt.save(disk(), *with_momentum([1, 100, 3, 8][dist.get_rank()], shards=1)))
    shutil.rmtree(tmp_path / "1")
    assert run_on(4, lambda: load_from(disk())) == [1, 4, 3, 8]
    assert run_on(2, lambda: load_from(tmp_path / str(2 * dist.get_rank()))) == [1, 3]


def test_newcomers_agree_with_the_others_bit_for_bit(tmp_path):
    def run(until):
        model, opt = prepared("desloc:period=4,outer=sgd(momentum=0.9),delay=3", shards=1)
        if until > 6:
            dt.load(tmp_path, model, opt)
        train(model, opt, until)
        dt.save(tmp_path, model, opt)
        return opt.replicas_agree()

    assert all(run_on(3, run, 6) + run_on(4, run, 13))


def whole_state(model, opt):
    """The replica's weights and row-shaped state, in the specification's form."""
    opt.state_dict()
    held, names = weights(model), {p: name for name, p in model.named_parameters()}
    for parameter, shard in opt._runner.shards.items():
        own = {
            entry: whole(state.export(shard.held[entry])) for entry, state in shard.declared.items()
        }
        first = dist.get_rank() - opt.mesh.get_local_rank("shard")
        shards = of_every_rank(own)[first : first + layout_of(parameter).shards]
        for entry in own.keys() - {"factor", "error"}:
            held[f"{names[parameter]} {entry}"] = np.concatenate([part[entry] for part in shards])
    return held


@pytest.mark.parametrize(
    ("scheme", "before", "after"),
    [
        ("demo:topk=2,chunk=4,update=adamw", 1, 2),
        ("diloco:period=4,delay=3,compress=demo(topk=2,chunk=4)", 2, 1),
        ("desloc:period=4", 2, 4),
        ("powersgd:rank=3", 1, 4),
        ("powersgd:rank=3", 4, 1),
    ],
)
@on_ranks(4)
def test_another_number_of_shards_holds_the_same_state(scheme, before, after, tmp_path):
    model, opt = prepared(scheme, shards=before)
    train(model, opt, 6)
    dt.save(tmp_path, model, opt)
    saved = of_every_rank(whole_state(model, opt))[::before]
    model, opt = prepared(scheme, shards=after, seed=1)
    dt.load(tmp_path, model, opt)
    mean = {name: np.mean([replica[name] for replica in saved], axis=0) for name in saved[0]}
    expected = [*saved, mean, mean, mean][dist.get_rank() // after]
    assert_same(whole_state(model, opt), expected, tolerance=1e-6)
    train(model, opt, 9)
    assert opt.replicas_agree()


@on_ranks(2)
def test_powersgd_keeps_its_error_and_factor_where_a_shard_still_has_them(tmp_path):
    model, opt = dt.prepare(Dot(torch.zeros(9, 8)), "powersgd:rank=1", shards=2)
    push(model, opt, torch.randn(9, 8))
    dt.save(tmp_path, model, opt)
    saved = of_every_rank(opt.state[model.weights[0]])
    model, opt = dt.prepare(Dot(torch.zeros(9, 8)), "powersgd:rank=1", shards=1)
    dt.load(tmp_path, model, opt)
    state = opt.state[model.weights[0]]
    assert torch.equal(state["error"], torch.cat([shard["error"] for shard in saved]))
    assert torch.equal(state["factor"], saved[-1]["factor"])


@on_ranks(4)
def test_after_loading_a_scheduler_still_sets_the_rate(tmp_path):
    model, opt = prepared("demo", weight_decay=0.1)
    train(model, opt, 2)
    dt.save(tmp_path, model, opt)
    model, opt = prepared("demo", seed=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: float(step < 1))
    model(tokens(0))  # FSDP now holds the root's gathered weights.
    dt.load(tmp_path, model, opt)
    train(model, opt, 3)
    scheduler.step()
    before = weights(model)
    train(model, opt, 4)
    assert_same(weights(model), before)
