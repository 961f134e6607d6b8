"""Fields of a few bits each, packed into bytes, least significant bit first."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from detonation.kernels import kernels_for


def packed_bytes(count: int, width: int) -> int:
    return -(-count * width // 8)


def index_bits(size: int) -> int:
    """The width of a field that can name any of `size` places."""
    return max(size - 1, 0).bit_length()


def pack(fields: Tensor, width: int) -> Tensor:
    """Pack a vector of non-negative integers below 2**width.

    >>> pack(torch.tensor([0xABC, 0x123, 0x456]), 12).numpy().tobytes().hex(" ")
    'bc 3a 12 56 04'
    """
    count = fields.numel()
    if not count * width or fields.is_meta:
        return fields.new_empty(packed_bytes(count, width), dtype=torch.uint8)
    if kernels := kernels_for(fields):
        return torch.from_numpy(kernels.pack(fields.numpy(), width))
    per_group, group_bytes = _group(width)
    groups = pad(fields, (0, -count % per_group)).view(-1, per_group)
    packed = fields.new_zeros(len(groups), group_bytes, dtype=torch.uint8)
    for column, shift, span in _placements(width):
        shifted = (groups[:, column, None].long() << shift).view(-1).view(torch.uint8).view(-1, 8)
        packed[:, span].bitwise_or_(shifted[:, : span.stop - span.start])
    return packed.view(-1)[: packed_bytes(count, width)]


def unpack(packed: Tensor, width: int, count: int) -> Tensor:
    """Undo `pack` on each row of `packed`, giving `count` int32 fields a row."""
    rows = len(packed)
    if not count * width or packed.is_meta:
        return packed.new_zeros(rows, count, dtype=torch.int32)
    if kernels := kernels_for(packed):
        fields = packed.new_empty(rows, count, dtype=torch.int32)
        kernels.unpack(packed.contiguous().numpy(), width, fields.numpy())
        return fields
    per_group, group_bytes = _group(width)
    groups = pad(packed, (0, -packed.shape[1] % group_bytes)).reshape(-1, group_bytes)
    fields = packed.new_empty(len(groups), per_group, dtype=torch.int32)
    for column, shift, span in _placements(width):
        word = groups[:, span.start].long()
        for byte in range(1, span.stop - span.start):
            word |= groups[:, span.start + byte].long() << 8 * byte
        fields[:, column] = word.bitwise_right_shift_(shift).bitwise_and_(2**width - 1)
    return fields.view(rows, -1)[:, :count]


def _group(width: int) -> tuple[int, int]:
    """The fewest fields that fill whole bytes, and those bytes."""
    bits = math.lcm(width, 8)
    return bits // width, bits // 8


def _placements(width: int) -> Iterator[tuple[int, int, slice]]:
    """For each field of a group: its number, its first bit in its first byte, and its bytes."""
    for column in range(_group(width)[0]):
        start, shift = divmod(column * width, 8)
        yield column, shift, slice(start, packed_bytes(column + 1, width))
