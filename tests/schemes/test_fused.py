"""The Triton kernels, without a GPU: under Triton's interpreter, and compiled offline.

Triton reads TRITON_INTERPRET when it is imported, which torch may have done by now. Whatever needs
the interpreter therefore runs in another process.
"""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from unittest.mock import patch

import pytest
import torch
from torch.torch_version import TorchVersion

import detonation as dt
import reference as ref
from detonation import kernels
from detonation.core.descent import Rate
from detonation.kernels import kernels_for
from detonation.kernels.bases import Basis
from detonation.kernels.packing import packing
from detonation.kernels.portable import Kernels
from detonation.kernels.tiling import SparseCoefficients, tile
from reference import Setup, Tensor
from reference.conformance import Case, Step, replay
from simulator.verification import OnVirtualRanks

if not find_spec("triton"):
    pytest.skip("Triton is not installed", allow_module_level=True)

CPU = torch.device("cpu")
SCHEDULED, TIES = (Step(), Step(lr_factor=0.5)), (Step("integers"), Step("ones"))


@pytest.fixture(scope="module")
def interpreter():
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        with patch.dict(os.environ, TRITON_INTERPRET="1", DETONATION_KERNEL="triton"):
            assert process.submit(name_of_kernels).result() == "triton"
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def name_of_kernels():
    (name,) = dt.DeMo().requirements(CPU).values()
    return name


def against_the_oracle(case):
    """Returns the kit's tally, the kernels that were launched, and whether a mean was stored."""
    from detonation.kernels import fused

    decode = fused.FusedKernels.decode
    with (
        patch.object(fused, "launch", wraps=fused.launch) as launch,
        patch.object(fused.FusedKernels, "decode", autospec=True, side_effect=decode) as stored,
        patch.object(Kernels, "encode", autospec=True, side_effect=Kernels.encode) as plain,
        patch.object(Kernels, "decode", side_effect=AssertionError("decode gave way")),
    ):
        tally = replay(OnVirtualRanks(), "oracle", case)
    assert not any(tiling.kept for (_, tiling, *_), _ in plain.call_args_list)
    return tally, {call.args[0].__name__ for call in launch.call_args_list}, stored.called


def case_of(scheme, shapes, replicas=2, shards=1, pattern=SCHEDULED):
    """Tensors alternate between two rates, of which one has weight decay."""
    tensors = tuple(
        Tensor(shape, scheme, lr=0.01 * (1 + n % 2), weight_decay=0.5 * (n % 2))
        for n, shape in enumerate(shapes)
    )
    return Case(Setup(tensors, replicas, shards), len(pattern), pattern, start="normal")


CASES = {
    # A whole tile, one at each edge and a corner; a vector; and rows that are not aligned.
    "dct": case_of(ref.DeMo(topk=8), [(70, 68), (70,), (33, 35)], replicas=3),
    "defaults": case_of(ref.DeMo(), [(33, 35), (70,)]),
    "identity-ties": case_of(ref.DeMo(basis="identity"), [(66, 64), (9,), (3, 5)], pattern=TIES),
    "sparseloco": case_of(ref.SparseLoCo(period=1, inner="sgd"), [(64, 68), (7,)]),
    "more-kept-than-threads": case_of(
        ref.DeMo(topk=300, basis="identity", update="sgd", average="all", alpha=0.5),
        [(40, 64), (9, 9)],
    ),
    "another-rule": case_of(ref.DeMo(topk=3, update="adamw", wire="int4"), [(5, 6), (11,)]),
    "small-chunks": case_of(ref.DeMo(topk=2, chunk=16, wire="sign"), [(1, 17, 16), (20,)], 2, 2),
    "flat": case_of(ref.DeMo(topk=1, flat=True, wire="bf16"), [(9, 8)], replicas=5),
    "extreme-scales": case_of(
        ref.DeMo(update="sgd"), [(12, 40)], pattern=(Step("spread", -57), Step("sparse", 57))
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_steps_follow_the_oracle(interpreter, name):
    tally, launched, stored = interpreter(against_the_oracle, CASES[name])
    assert launched == {"encode", "pack", "unpack", "decode"}
    assert stored == (name == "another-rule")
    assert tally.excused <= 0.02 * tally.compared


def encoded_apart_and_joined(shift):
    """Encodes one gradient from a list of views that start `shift` floats off, and then whole."""
    tiling = tile(((36, 40), (0, 8), (1, 5), (3, 4)), 64, 6, False, 2**18)
    g = torch.randn(sum(tiling.sizes), generator=torch.Generator().manual_seed(0))
    views = [torch.cat([torch.ones(shift), part])[shift:] for part in g.split(tiling.sizes)]
    results = []
    for given in (views, g):
        momentum = torch.ones_like(g)
        sent = kernels_for(g).encode(tiling, Basis("dct"), given, momentum, 0.9, 1.0)
        results.append([result.tolist() for result in (*sent, momentum)])
    return results


@pytest.mark.parametrize("shift", [0, 1])
def test_gradients_give_the_same_bits_wherever_they_lie(interpreter, shift):
    apart, joined = interpreter(encoded_apart_and_joined, shift)
    assert apart == joined


def moved_by(values, basis, by_sign):
    """Returns what becomes of weights of 1 when every replica sends the same three indices."""
    tiling, x = tile(((4, 5),), 64, 3, False, 2**18), torch.ones(20)
    values = torch.tensor(values)[:, None].expand(-1, 3)
    indices = torch.tensor([0, 7, 19], dtype=torch.int32).expand(len(values), -1)
    kept = SparseCoefficients(tiling, Basis(basis), indices, values, by_senders=True)
    assert kernels_for(x).decode_and_update(kept, [x], [Rate(1.0)], by_sign)
    return x.tolist(), x._version


def test_what_cancels_moves_nothing_and_autograd_sees_the_write(interpreter):
    x, version = interpreter(moved_by, [0.3, -0.3], "dct", True)
    assert x == [1.0] * 20
    assert version > 0


def test_values_are_summed_in_replica_order(interpreter):
    # In float32, 2^24 + 1 is 2^24.
    assert interpreter(moved_by, [2.0**24, 1.0, -(2.0**24), 2.0], "identity", False)[0][7] == 0.5
    assert interpreter(moved_by, [2.0**24, -(2.0**24), 1.0, 2.0], "identity", False)[0][7] == 0.25


def decoded_in_batches():
    tiling = tile(((3, 4), (12, 6)), 4, 2, False, 32)
    g = torch.randn(84, generator=torch.Generator().manual_seed(0))
    indices, values = Kernels().encode(tiling, Basis("dct"), g, torch.zeros(84), 0.0, 1.0)
    kept = SparseCoefficients(tiling, Basis("dct"), indices[None], values[None], by_senders=True)
    both = kernels_for(g), Kernels()
    return [[each.decode(kept, batch).numpy() for batch in tiling.batches] for each in both]


def test_each_batch_is_decoded_from_its_first_element(interpreter):
    fused, plain = interpreter(decoded_in_batches)
    assert len(plain) > 1
    torch.testing.assert_close(fused, plain)


def packed_by_both(counts, widths, tails, dtype):
    layout, noise = packing(counts, widths, tails), torch.Generator().manual_seed(0)
    bucket = torch.randint(256, (3, sum(layout.sizes) + 5), generator=noise).byte()
    messages, results = bucket[:, 3:-2], []
    for each in kernels_for(messages), Kernels():
        fields, tail_bytes = each.unpack(layout, messages)
        fields = fields.to(dtype)
        rows = each.pack(layout, fields, tail_bytes)
        repeated = each.pack(layout, fields[1].expand(2, -1), tail_bytes[1].expand(2, -1))
        vector = each.pack(layout, fields[2], tail_bytes[2])
        results.append([part.tolist() for part in (fields, tail_bytes, rows, repeated, vector)])
    return results


@pytest.mark.parametrize(
    ("counts", "widths", "tails", "dtype"),
    [
        ((1030, 0, 9), (12, 6, 31), (4120, 0, 1), torch.int32),
        ((11, 3, 17, 9, 0, 8), (1, 0, 5, 27, 4, 8), (0, 2, 0, 3, 2049, 0), torch.int64),
        ((515, 7), (2, 7), (0, 0), torch.int8),
        ((0,), (3,), (0,), torch.uint8),
    ],
)
def test_messages_have_the_plain_kernels_bits(interpreter, counts, widths, tails, dtype):
    fused, plain = interpreter(packed_by_both, counts, widths, tails, dtype)
    assert fused == plain


def steps_without_fused_tiles(scheme, dtype):
    """Returns a weight after one step with the setting, and after one on the plain kernels."""
    weights = []
    for choice in ("triton", "torch"):
        weight = torch.zeros(9, 70, dtype=dtype, requires_grad=True)
        weight.grad = torch.randn(9, 70, dtype=dtype, generator=torch.Generator().manual_seed(0))
        with patch.dict(os.environ, DETONATION_KERNEL=choice):
            dt.Optimizer([weight], scheme, lr=1.0).step()
        weights.append(weight.tolist())
    return weights


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("demo:chunk=65,update=sgd", torch.float32),
        ("demo:basis=random,update=sgd", torch.float32),
        ("demo:update=sgd", torch.float64),
    ],
)
def test_what_they_do_not_cover_goes_to_the_plain_kernels(interpreter, scheme, dtype):
    with_setting, plain = interpreter(steps_without_fused_tiles, scheme, dtype)
    assert with_setting == plain


def first_use_with(fault):
    """Returns the kernels' name and the warnings, after two uses with a fault in them."""
    from detonation.kernels import fused
    from detonation.kernels.fused import bits, tiles

    transform = tiles._transform

    def as_coarse_as_tf32(*arguments, **options):
        return transform(*arguments, **options) * (1 + 2.0**-11)

    faults = {
        "transform": patch.object(tiles, "_transform", as_coarse_as_tf32),
        "update": patch.object(tiles, "DESCEND_BY_SIGN", tiles.DESCEND),
        "tails": patch.object(bits, "_copy", lambda source, target, count: None),
        "compiler": patch.object(fused, "launch", side_effect=RuntimeError("ptxas failed")),
    }
    with (
        faults[fault],
        patch.object(kernels, "_fused", cache(kernels._fused.__wrapped__)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        names = {name_of_kernels(), name_of_kernels()}
    return names, [str(each.message) for each in caught if "Triton" in str(each.message)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("transform", "chosen values in the dct basis differ"),
        ("update", "updated weights in the identity basis differ"),
        ("tails", "unpacked tails differ"),
        ("compiler", "ptxas failed"),
    ],
)
def test_broken_kernels_give_way_with_one_warning(interpreter, fault, reason, monkeypatch):
    monkeypatch.delenv("DETONATION_KERNEL", raising=False)
    names, (warning,) = interpreter(first_use_with, fault)
    assert names == {name_of_kernels()}
    assert reason in warning


@pytest.fixture
def opted_in(monkeypatch):
    """Sets DETONATION_KERNEL as in a new process, and returns the name of the default kernels."""
    monkeypatch.delenv("DETONATION_KERNEL", raising=False)
    default = name_of_kernels()
    monkeypatch.setenv("DETONATION_KERNEL", "triton")
    monkeypatch.setattr(kernels, "_fused", cache(kernels._fused.__wrapped__))
    return default


@pytest.mark.filterwarnings("error")
def test_a_cpu_keeps_its_default_without_the_interpreter(opted_in):
    assert name_of_kernels() == opted_in


def test_a_missing_triton_names_the_remedy(opted_in, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("detonation.kernels.fused")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match=r"pip install 'detonation-toolkit\[triton\]'"):
        assert name_of_kernels() == opted_in


@pytest.mark.xfail(
    TorchVersion(version("triton")) >= "3.8",
    reason="Triton 3.9 spills a few bytes in encode",
    raises=AssertionError,
)
def test_every_variant_compiles_without_spills():
    from tests.support.triton_probes import ARCHITECTURES, compiled_rows

    with ProcessPoolExecutor(len(ARCHITECTURES), get_context("spawn")) as compilers:
        for rows in compilers.map(compiled_rows, ARCHITECTURES):
            assert len(rows) == 2 + 2 * 2 * 4  # Messages, and two kernels by bases by blocks.
            assert [row for row in rows if row["spilled bytes"]] == []
            stores = {row["16-byte stores"] > 0 for row in rows if row["block"].endswith("aligned")}
            assert stores == {True}


def test_a_step_of_gpt2_makes_at_most_30_calls():
    from simulator.costs.models.describe import describe
    from tests.support.stand_in_gpu import executor
    from tests.support.triton_probes import calls

    with executor() as gpu:
        for replicas, upload_tables in (4, False), (32, True):
            counting = gpu.submit(calls, describe("gpt2").shapes, "demo", replicas, upload_tables)
            step = counting.result()
            assert step.operations + step.views <= 30
