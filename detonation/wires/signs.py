"""The sign wire: -1, 0 or 1 for each value, summed exactly."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from detonation.core.exchange import Collective, Exchange
from detonation.core.shard import Shard
from detonation.kernels.packing import pack, unpack
from detonation.wires.cast import Cast

SUMMED_FROM = 8  # Replicas. Fewer gather the signs, which is fewer bytes.


class Signs(Cast):
    keeps_sizes: ClassVar[bool] = False

    @classmethod
    def _name(cls) -> str:
        return "sign"

    def encode(self, values: Tensor) -> Tensor:
        return pack(values.sign().to(torch.int8) + 1, 2)

    def decode(self, message: Tensor, count: int) -> Tensor:
        return unpack(torch.atleast_2d(message), 2, count).view(*message.shape[:-1], count) - 1

    def message_format(self, replicas: int) -> int:
        """The bits for each sign, in the cheapest way to sum them."""
        if replicas < SUMMED_FROM:
            return 2
        return 8 if replicas <= 127 else (2 * replicas).bit_length()

    def _average(self, shard: Shard, values: Tensor) -> Exchange[Tensor]:
        total = yield from self._sum(values.reshape(-1), shard.replicas)
        return total.to(values.dtype) / shard.replicas

    def _sum(self, values: Tensor, replicas: int) -> Exchange[Tensor]:
        bits, count = self.message_format(replicas), len(values)
        if bits == 2:
            gathered = yield Collective("all_gather", self.encode(values), zero_copy=True)
            return unpack(gathered, bits, count).sum(0, dtype=torch.int32) - replicas
        if bits == 8:
            return (yield Collective("all_reduce", values.sign().to(torch.int8), zero_copy=True))
        # There is no int16 collective, so several counters share each int64.
        lanes = 63 // bits
        shifts = torch.arange(lanes, device=values.device) * bits
        counters = pad(values.sign().long() + 1, (0, -count % lanes)).view(-1, lanes)
        words = yield Collective("all_reduce", (counters << shifts).sum(1), zero_copy=True)
        return ((words[:, None] >> shifts) & (2**bits - 1)).view(-1)[:count] - replicas
