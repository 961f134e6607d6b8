"""What the low-bit wires share: a few bits for each value, and a table that gives them sizes."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.exchange import Exchange
from detonation.core.shard import Shard
from detonation.core.wire import Encoded, Wire
from detonation.kernels import kernels_for
from detonation.kernels.packing import Packing, packing, typed
from detonation.kernels.runs import Counts
from detonation.wires.slices import mean_by_slices

LIMIT = 2.0**126  # Leaves room for a scale's rounding, and for the sum of two messages.
SLICED_FROM = 3  # Replicas. Two gather the codes, which is as many bytes in one collective.


class LowBit(Wire):
    """Its own methods take several messages at once, as rows that are cut alike into `counts`."""

    table_dtype: ClassVar[torch.dtype]

    @property
    @abstractmethod
    def bits(self) -> int: ...

    @abstractmethod
    def table_length(self, count: int) -> int: ...

    @abstractmethod
    def quantise(self, rows: Tensor, counts: Counts) -> tuple[Tensor, Tensor]:
        """The codes, and the tables one after another. It may overwrite `rows`."""

    @abstractmethod
    def look_up(self, codes: Tensor, tables: Tensor, counts: Counts) -> Tensor:
        """The float32 values that they stand for."""

    def encode(self, values: Tensor) -> Tensor:
        return self.encode_all(values, (len(values),)).sent

    def decode(self, message: Tensor, count: int) -> Tensor:
        return self.decode_rows(message[None], (count,))[0]

    def message_format(self, replicas: int) -> int:
        return replicas if replicas >= SLICED_FROM else 0

    def encode_all(self, values: Tensor, counts: Counts) -> Encoded:
        (sent,), (dropped,) = self.encode_rows(values[None], counts)
        return Encoded(sent, self._packing(counts).sizes, dropped)

    def decode_all(self, rows: Tensor, counts: Counts, sizes: Counts) -> Tensor:
        return self.decode_rows(rows, counts)

    def encode_rows(self, rows: Tensor, counts: Counts) -> tuple[Tensor, Tensor]:
        """Each row's bytes, and what they drop."""
        layout = self._packing(counts)
        if rows.is_meta or not any(counts):
            sent = rows.new_zeros(len(rows), sum(layout.sizes), dtype=torch.uint8)
            return sent, torch.zeros_like(rows)
        finite = rows.nan_to_num(0, 0, 0)  # Or the error would hold it for good.
        codes, tables = self.quantise(finite.clamp(-LIMIT, LIMIT).float(), counts)
        sent = kernels_for(codes).pack(layout, codes, tables.view(torch.uint8))
        return sent, finite.sub_(self.look_up(codes, tables, counts))

    def decode_rows(self, rows: Tensor, counts: Counts) -> Tensor:
        if rows.is_meta or not any(counts):
            return rows.new_zeros(len(rows), sum(counts), dtype=torch.float32)
        codes, tables = kernels_for(rows).unpack(self._packing(counts), rows)
        return self.look_up(codes, typed(tables, self.table_dtype), counts)

    def _packing(self, counts: Counts) -> Packing:
        tails = tuple(self.table_length(count) * self.table_dtype.itemsize for count in counts)
        return packing(counts, (self.bits,) * len(counts), tails)

    def _average(self, shard: Shard, values: Tensor, counts: Counts) -> Exchange[Tensor]:
        if shard.replicas < SLICED_FROM:
            return super()._average(shard, values, counts)
        return mean_by_slices(self, shard, values.view(-1), counts)
