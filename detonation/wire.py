"""How values travel: rounded to a wire type, then summed or gathered over the replicas."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.functional import pad

from detonation.exchange import Collective, Exchange
from detonation.packing import index_bits, pack, packed_bytes, unpack

FLOAT_WIRES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WIRES = (*FLOAT_WIRES, "sign")
SIGNS_ARE_SUMMED_FROM = 8  # Replicas. Fewer gather them, which is fewer bytes.

# Half of each type's range, which leaves room for the rounding of a sum.
_LIMITS = {"bf16": 2.0**127, "fp16": 2.0**15}


def mean(values: Tensor, wire: str, replicas: int) -> Exchange[Tensor]:
    """The mean over replicas of a tensor that has the same shape on each."""
    flat = values.reshape(-1)
    if wire == "sign":
        total = (yield from _sum_signs(flat, replicas)).to(values.dtype) / replicas
    else:
        # Dividing first keeps a 16-bit sum finite.
        share = (_clamp(flat, wire) / replicas).to(FLOAT_WIRES[wire])
        total = (yield Collective("all_reduce", "replica", share)).to(values.dtype)
    return total.view(values.shape)


def encode(indices: Tensor, places: int, values: Tensor, wire: str) -> Tensor:
    """A message of packed indices, each below `places`, followed by their values."""
    return torch.cat([pack(indices, index_bits(places)), _value_bytes(values, wire)])


def narrow(message: Tensor, count: int, wire: str) -> Tensor:
    """A message of `count` values for the fp32 wire, as one for `wire`."""
    if wire == "fp32":
        return message
    head = len(message) - 4 * count
    values = message[head:].clone().view(torch.float32)  # The copy aligns them.
    return torch.cat([message[:head], _value_bytes(values, wire)])


def decode(messages: Tensor, places: int, count: int, wire: str) -> tuple[Tensor, Tensor]:
    """The indices and values of gathered messages, with a row for each replica."""
    head = packed_bytes(count, index_bits(places))
    indices, tail = unpack(messages[:, :head], index_bits(places), count), messages[:, head:]
    if wire == "sign":
        return indices, unpack(tail, 2, count) - 1
    # The copy aligns the floats, which may start at any byte of a bucket.
    aligned = tail.clone(memory_format=torch.contiguous_format).view(-1)
    return indices, aligned.view(FLOAT_WIRES[wire]).view(len(messages), count)


def message_format(replicas: int) -> Hashable:
    """Numbers of replicas with the same format send messages of the same sizes."""
    return _sign_transport(replicas)


def _value_bytes(values: Tensor, wire: str) -> Tensor:
    if wire == "sign":
        return _pack_signs(values)
    return _clamp(values, wire).to(FLOAT_WIRES[wire]).view(torch.uint8)


def _clamp(values: Tensor, wire: str) -> Tensor:
    return values.clamp(-_LIMITS[wire], _LIMITS[wire]) if wire in _LIMITS else values


def _pack_signs(values: Tensor) -> Tensor:
    return pack(values.sign().to(torch.int8) + 1, 2)


def _sign_transport(replicas: int) -> tuple[str, int]:
    """The cheapest way to sum signs exactly, and the bits that it takes for each."""
    if replicas < SIGNS_ARE_SUMMED_FROM:
        return "gather", 2
    return ("int8", 8) if replicas <= 127 else ("lanes", (2 * replicas).bit_length())


def _sum_signs(values: Tensor, replicas: int) -> Exchange[Tensor]:
    transport, bits = _sign_transport(replicas)
    count = values.numel()
    if transport == "gather":
        gathered = yield Collective("all_gather", "replica", _pack_signs(values))
        return unpack(gathered, bits, count).sum(0, dtype=torch.int32) - replicas
    if transport == "int8":
        return (yield Collective("all_reduce", "replica", values.sign().to(torch.int8)))
    # There is no int16 collective, so several counters share each int64.
    lanes = 63 // bits
    shifts = torch.arange(lanes, device=values.device) * bits
    counters = pad(values.sign().long() + 1, (0, -count % lanes)).view(-1, lanes)
    words = yield Collective("all_reduce", "replica", (counters << shifts).sum(1))
    return ((words[:, None] >> shifts) & (2**bits - 1)).view(-1)[:count] - replicas
