"""The compiled and the plain coder of each low-bit wire agree, however awkward the values."""

import itertools
import math

import pytest
import torch

import detonation as dt
from detonation.core.layout import Layout
from detonation.core.shard import Shard
from detonation.kernels import kernels_for
from detonation.settings.text import resolve
from tests.support.rotation import one_in

WIRES = ["int8", "int4", "int2", "codebook2", "codebook3", "codebook4"]
KERNELS = ["compiled", "torch"]
COUNTS = [(0,), (1,), (2,), (65,), (3840,), (12_291,), (3, 0, 64, 2049, 1, 0, 130, 7)]
SPECIALS = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, 3.4e38, -3.4e38])
AWKWARD = {
    "normal": lambda noise: noise,
    "zeros": lambda noise: 0 * noise,
    "equal": lambda noise: torch.full_like(noise, 0.1),
    "ties": lambda noise: (4 * noise).round().clamp(-7, 7) * (1 + 2**-8),
    "around the least scale": lambda noise: noise * 2.0**-99,
    "subnormal": lambda noise: noise * 1e-44,
    "huge": lambda noise: noise * 1e38,
    "special": lambda noise: noise.where(noise < 1, SPECIALS[(100 * noise).long() % 8]),
}


def awkward_rows(kind, rows, counts):
    noise = torch.randn(rows, sum(counts), generator=torch.Generator().manual_seed(0))
    return AWKWARD[kind](noise)


def assert_same_bits(found, expected, case):
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32)), case


def last_place(value):
    """A bound on the spacing of float32 numbers up to this one."""
    return max(2.0**-23 * value, 2.0**-149)


@pytest.fixture
def use(monkeypatch):
    def use_kernel(name):
        monkeypatch.setenv("DETONATION_KERNEL", name)
        assert kernels_for(torch.zeros(1)).name == name

    return use_kernel


@pytest.mark.parametrize("name", WIRES)
def test_coders_write_and_read_the_same_bytes(name, use):
    wire = resolve(name, dt.Wire)
    for case in itertools.product(AWKWARD, COUNTS):
        kind, counts = case
        (values,), results = awkward_rows(kind, 1, counts), []
        for kernel in KERNELS:
            use(kernel)
            sent, sizes, dropped = wire.encode_all(values, counts)
            results.append((sent, dropped, wire.decode_all(sent[None], counts, sizes)))
        (sent, dropped, arrived), (plain_sent, plain_dropped, plain_arrived) = results
        assert torch.equal(sent, plain_sent), case
        assert torch.equal(dropped, plain_dropped) and dropped.isfinite().all(), case
        assert_same_bits(arrived, plain_arrived, case)
        assert_same_bits(values, awkward_rows(kind, 1, counts)[0], case)


def wire_means(wire, rows, counts, kernels, use):
    """Each replica's mean and error, where each has its own kernel."""
    errors, exchanges = torch.zeros_like(rows), []
    for replica, (values, error) in enumerate(zip(rows, errors, strict=True)):
        shard = Shard(0, Layout(values.shape), values, dt.Full())
        shard.replica, shard.replicas = replica, len(rows)
        exchanges.append(wire.mean(shard, values, error, counts=counts))
    replies, means = [None] * len(rows), []
    while not means:
        asked = []
        for exchange, reply, kernel in zip(exchanges, replies, kernels, strict=True):
            use(kernel)
            try:
                asked.append(exchange.send(reply))
            except StopIteration as end:
                means.append(end.value)
        if asked:
            sent = torch.stack([collective.tensor for collective in asked])
            replies = sent.transpose(0, 1) if asked[0].kind == "all_to_all" else [sent] * len(rows)
    return torch.stack(means), errors


@pytest.mark.parametrize(
    ("name", "replicas"),
    # From three replicas on, the mean is taken in slices.
    [
        (name, count)
        for turn, name in enumerate(WIRES)
        for count in [2, *one_in(3, [3, 4, 5], turn)]
    ],
)
def test_replicas_with_different_coders_get_the_same_mean(name, replicas, use):
    wire, mixed = resolve(name, dt.Wire), (KERNELS * replicas)[:replicas]
    for case in itertools.product(AWKWARD, COUNTS):
        kind, counts = case
        rows = awkward_rows(kind, replicas, counts)
        means, errors = wire_means(wire, rows, counts, mixed, use)
        assert means.isfinite().all(), case
        assert_same_bits(means, means[:1].expand_as(means), case)
        plain_means, plain_errors = wire_means(wire, rows, counts, ["torch"] * replicas, use)
        if replicas == 2:
            assert torch.equal(means, plain_means) and torch.equal(errors, plain_errors), case
        # An owner may sum in any order, which can move a step of rounding from mean to error.
        found = means[0] + errors.double().mean(0)
        expected = plain_means[0] + plain_errors.double().mean(0)
        largest = max(rows.nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        rounding = replicas * last_place(largest)
        torch.testing.assert_close(found, expected, rtol=0, atol=rounding, msg=str(case))
