"""What the low-bit wires share: a few bits for each value, and a table that gives them sizes."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.exchange import Exchange
from detonation.core.shard import Shard
from detonation.core.wire import Wire
from detonation.kernels import kernels_for
from detonation.kernels.runs import packed_bytes, refit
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
    def quantise(self, rows: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The codes, and the tables one after another. It may overwrite `rows`."""

    @abstractmethod
    def look_up(self, codes: Tensor, tables: Tensor, counts: Sequence[int]) -> Tensor:
        """The float32 values that they stand for."""

    def encode(self, values: Tensor) -> Tensor:
        return self.send(values, [len(values)])[0][0]

    def decode(self, message: Tensor, count: int) -> Tensor:
        return self.receive([message[None]], [count])[0]

    def message_bytes(self, count: int) -> int:
        return packed_bytes(count, self.bits) + self.table_length(count) * self.table_dtype.itemsize

    def message_format(self, replicas: int) -> int:
        return replicas if replicas >= SLICED_FROM else 0

    def send(self, values: Tensor, counts: Sequence[int]) -> tuple[Sequence[Tensor], Tensor]:
        (sent,), (dropped,) = self.send_rows(values[None], counts)
        return sent.split_with_sizes(list(map(self.message_bytes, counts))), dropped

    def receive(self, messages: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        if not any(counts):
            return messages[0].float()
        cuts = [packed_bytes(count, self.bits) for count in counts]
        heads = [message[:, :cut] for message, cut in zip(messages, cuts, strict=True)]
        codes = kernels_for(heads[0]).unpack(heads, counts, [self.bits] * len(counts))
        # The copy also aligns the floats, which may start at any byte of a bucket.
        tails = torch.cat([own[:, cut:] for own, cut in zip(messages, cuts, strict=True)], dim=1)
        return self.look_up(
            codes, tails.view(-1).view(self.table_dtype).view(len(tails), -1), counts
        )

    def send_rows(self, rows: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each row's bytes, and what they drop."""
        if rows.is_meta or not any(counts):
            size = sum(map(self.message_bytes, counts))
            return rows.new_zeros(len(rows), size, dtype=torch.uint8), torch.zeros_like(rows)
        finite = rows.nan_to_num(0, 0, 0)  # Or the error would hold it for good.
        codes, tables = self.quantise(finite.clamp(-LIMIT, LIMIT).float(), counts)
        lengths = [self.table_length(count) * self.table_dtype.itemsize for count in counts]
        tails = tables.view(torch.uint8).split_with_sizes(lengths, dim=1)
        pieces = chain.from_iterable(zip(self._packed(codes, counts), tails, strict=True))
        return torch.cat(list(pieces), dim=1), finite.sub_(self.look_up(codes, tables, counts))

    def receive_rows(self, sent: Tensor, counts: Sequence[int]) -> Tensor:
        return self.receive(sent.split_with_sizes(list(map(self.message_bytes, counts)), 1), counts)

    def _packed(self, codes: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Padded to whole bytes, the codes of all rows and tensors are packed as one run."""
        padded = [count + -count % 8 for count in counts]
        fields = refit(codes, counts, padded).flatten()
        (packed,) = kernels_for(fields).pack(fields, [len(fields)], [self.bits])
        runs = packed.view(len(codes), -1).split_with_sizes([n * self.bits // 8 for n in padded], 1)
        return [run[:, : packed_bytes(n, self.bits)] for run, n in zip(runs, counts, strict=True)]

    def _average(self, shard: Shard, values: Tensor, counts: Sequence[int]) -> Exchange[Tensor]:
        if shard.replicas < SLICED_FROM:
            return super()._average(shard, values, counts)
        return mean_by_slices(self, shard, values.view(-1), counts)
