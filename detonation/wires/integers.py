"""The wires int8, int4 and int2: each value is a small multiple of its run's scale."""

from typing import ClassVar

import torch
from torch import Tensor

from detonation.kernels.coding import LEAST_SCALE, RUN, Quantiser
from detonation.kernels.runs import Counts, pad_or_trim
from detonation.wires.low_bit import LowBit


class Integers(LowBit):
    quantiser: ClassVar[Quantiser] = "integers"
    table_dtype: ClassVar[torch.dtype] = torch.bfloat16

    def table_length(self, count: int) -> int:
        return -(-count // RUN)

    def quantise(self, rows: Tensor, counts: Counts) -> tuple[Tensor, Tensor]:
        padded, most = _in_whole_runs(counts), self._most
        runs = pad_or_trim(rows, counts, padded).unflatten(1, (-1, RUN))
        scales = runs.abs().amax(2).div_(most).to(self.table_dtype)
        is_nothing = scales < LEAST_SCALE
        multiples = runs.div_(scales.float().masked_fill_(is_nothing, 1)[..., None]).round_()
        codes = multiples.clamp_(-most, most).add_(most).to(torch.uint8).flatten(1)
        return pad_or_trim(codes, padded, counts), scales.masked_fill_(is_nothing, 0)

    def look_up(self, codes: Tensor, tables: Tensor, counts: Counts) -> Tensor:
        padded = _in_whole_runs(counts)
        runs = pad_or_trim(codes, counts, padded).unflatten(1, (-1, RUN)).float().sub_(self._most)
        return pad_or_trim(runs.mul_(tables.float()[..., None]).flatten(1), padded, counts)

    @property
    def _most(self) -> int:
        return 2 ** (self.bits - 1) - 1


def _in_whole_runs(counts: Counts) -> Counts:
    return tuple(count + -count % RUN for count in counts)


class Int8(Integers):
    bits = 8


class Int4(Integers):
    bits = 4


class Int2(Integers):
    bits = 2
