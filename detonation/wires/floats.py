"""Floating-point wires, whose values are summed as they travel."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.shard import Shard
from detonation.core.wire import Wire


class Float(Wire):
    keeps_error: ClassVar[bool] = False
    in_any_order: ClassVar[bool] = True
    limit: ClassVar[float | None] = None  # Half the type's range leaves room for a sum's rounding.

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    def encode(self, values: Tensor) -> Tensor:
        return self._clamp(values).to(self.dtype).view(torch.uint8)

    def decode(self, message: Tensor, count: int) -> Tensor:
        return self.receive([message[None]], [count])[0]

    def send(self, values: Tensor, counts: Sequence[int]) -> tuple[Sequence[Tensor], None]:
        return self.encode(values).split_with_sizes([n * self.dtype.itemsize for n in counts]), None

    def receive(self, messages: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        # The copy also aligns the floats, which may start at any byte of a bucket.
        aligned = torch.cat(list(messages), dim=1)
        return aligned.view(-1).view(self.dtype).view(len(aligned), sum(counts))

    def _average(self, shard: Shard, values: Tensor, counts: Sequence[int]) -> Exchange[Tensor]:
        def share() -> Tensor:  # Dividing first keeps a 16-bit sum finite.
            return (self._clamp(values.reshape(-1)) / shard.replicas).to(self.dtype)

        return _summed(shard.compute(share, like=(values.numel(),), dtype=self.dtype))

    def _clamp(self, values: Tensor) -> Tensor:
        return values.clamp(-self.limit, self.limit) if self.limit else values


def _summed(own: Tensor) -> Exchange[Tensor]:
    return (yield Collective("all_reduce", own, zero_copy=True))


class Fp32(Float):
    dtype, for_states = torch.float32, "fp32"


class Bf16(Float):
    dtype, limit = torch.bfloat16, 2.0**127


class Fp16(Float):
    dtype, limit = torch.float16, 2.0**15
