from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import simulator as sim
from simulator.workloads.permutation import KeyedPermutation
from simulator.workloads.sampler import Sampler

NUMBERS = sim.Workload(
    model=nn.Identity,
    train=list(range(120)),
    validation=[0],
    loss=lambda model, batch: batch.sum(),
    batch_size=5,
    labels=np.arange(120) % 4,
)


@settings(max_examples=30)
@given(
    visits=st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 3), st.sampled_from([4, 8]))),
    skew=st.sampled_from([0, 0.5, 1]),
    batch_size=st.integers(1, 300),
)
def test_a_batch_does_not_depend_on_those_drawn_before(visits, skew, batch_size):
    options = {"seed": 3, "shards": 2, "skew": skew, "batch_size": batch_size}
    used = Sampler(NUMBERS, **options)
    for visit in visits:
        fresh = Sampler(NUMBERS, **options).indices(*visit)
        assert len(fresh) == batch_size
        assert np.array_equal(used.indices(*visit), fresh)


@pytest.mark.parametrize("skew", [0, 0.5, 1])
def test_an_epoch_has_every_example_once_in_a_new_order(skew):
    sampler = Sampler(NUMBERS, skew=skew, shards=2)
    first, second = (
        [i for step in steps for rank in range(4) for i in sampler.indices(step, rank, 4)]
        for steps in (range(6), range(6, 12))
    )
    assert sorted(first) == sorted(second) == list(range(120))
    assert first != second


def test_ranks_and_micro_batches_divide_one_global_batch():
    whole = Sampler(NUMBERS, batch_size=16).batches(9, 0, 1)[0]
    sampler = Sampler(NUMBERS, batch_size=2, accumulate=4)
    pieces = [batch.tolist() for rank in (0, 1) for batch in sampler.batches(9, rank, 2)]
    assert pieces == whole.view(8, 2).tolist()
    assert not np.array_equal(Sampler(NUMBERS, batch_size=16, seed=1).indices(9, 0, 1), whole)


def test_skew_sets_how_far_a_replica_keeps_to_its_own_class():
    def own_share(skew):
        parts = Sampler(NUMBERS, skew=skew).parts(4)
        return np.mean([np.array(part) % 4 == replica for replica, part in enumerate(parts)])

    assert [own_share(0), own_share(1)] == [0.25, 1]
    assert own_share(0.5) == pytest.approx(0.5 + 0.5 / 4, abs=0.07)


def test_a_partition_may_be_uneven():
    sampler = Sampler(NUMBERS, partition=[[7, 8], range(100, 120)])
    seen = [{i for t in range(4) for i in sampler.indices(t, rank, 2)} for rank in (0, 1)]
    assert seen == [{7, 8}, set(range(100, 120))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skew": 2}, r"skew must be a number in \[0, 1\]"),
        ({"skew": "1"}, "skew must be"),
        ({"accumulate": 10**9}, "accumulate must be .* to 100,000"),
        ({"partition": 3}, "non-empty list"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"partition": [[0], [120]]}, r"partition\[1\] .* from 0 to 119"),
        ({"partition": [[0], []]}, "non-empty"),
        ({"partition": [[0]]}, "1 parts for 200 replicas"),
        ({"partition": [[0]], "skew": 1}, "not both"),
        ({"skew": 1}, "120 examples cannot be split over 200"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Sampler(NUMBERS, **options).indices(0, 0, 200)


def test_no_skew_is_the_default():
    assert np.array_equal(*(Sampler(NUMBERS, skew=own).indices(0, 1, 2) for own in (None, 0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": sim.Cluster(nodes=1000, gpus_per_node=1024)}, "100,000, not 1024000"),
        ({"cluster": sim.Cluster(nodes=200), "accumulate": 1000}, "100,000, not 200000"),
        ({"batch_size": 10_000, "accumulate": 10_000}, "batch_size x accumulate"),
    ],
)
def test_a_step_that_would_take_hours_is_refused(options, message):
    data = [torch.ones(1)]
    tiny = sim.Workload(
        model=lambda: nn.Linear(1, 1), train=data, validation=data, loss=lambda m, x: m(x).sum()
    )
    with pytest.raises(ValueError, match=message):
        sim.train(tiny, "full", **options)


@pytest.mark.parametrize("size", [1, 2, 17, 100, 1001])
def test_a_keyed_permutation_has_every_number_once_however_it_is_sliced(size):
    order = KeyedPermutation(size, [0])
    assert sorted(order[:]) == list(range(size))
    assert np.array_equal(np.concatenate([order[:7], order[7 : size + 7]]), order[:])


def test_a_huge_dataset_is_drawn_evenly_and_anew_for_each_seed_and_epoch():
    size = 10**10
    huge = replace(NUMBERS, train=range(size), labels=None, batch_size=10_000)
    first, other_seed, next_epoch = (
        Sampler(huge, seed=seed).indices(step, 0, 1) for seed, step in [(0, 0), (1, 0), (0, 10**6)]
    )
    assert len({*first, *other_seed, *next_epoch}) == 30_000
    assert np.bincount(first * 10 // size) == pytest.approx([1000] * 10, rel=0.1)
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.04


def test_a_small_dataset_keeps_the_released_order():
    released = np.random.default_rng([3, 1, 0]).permutation(120)[:5]
    assert np.array_equal(Sampler(NUMBERS, seed=3).indices(0, 0, 1), released)
