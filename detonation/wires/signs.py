"""The sign wire: -1, 0 or 1 for each value, summed exactly."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.shard import Shard
from detonation.core.wire import Wire
from detonation.kernels import kernels_for
from detonation.kernels.runs import joined, refit

SUMMED_FROM = 8  # Replicas. Fewer gather the signs, which is fewer bytes.


class Signs(Wire):
    keeps_error: ClassVar[bool] = False
    in_any_order: ClassVar[bool] = True
    keeps_sizes: ClassVar[bool] = False

    @classmethod
    def _name(cls) -> str:
        return "sign"

    def encode(self, values: Tensor) -> Tensor:
        return self.send(values, [len(values)])[0][0]

    def decode(self, message: Tensor, count: int) -> Tensor:
        return self.receive([message[None]], [count])[0]

    def send(self, values: Tensor, counts: Sequence[int]) -> tuple[Sequence[Tensor], None]:
        codes = values.sign().to(torch.int8).add_(1)
        return kernels_for(codes).pack(codes, counts, [2] * len(counts)), None

    def receive(self, messages: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return kernels_for(messages[0]).unpack(messages, counts, [2] * len(counts)).sub_(1)

    def message_format(self, replicas: int) -> int:
        """The bits for each sign, in the cheapest way to sum them."""
        if replicas < SUMMED_FROM:
            return 2
        return 8 if replicas <= 127 else (2 * replicas).bit_length()

    def _average(self, shard: Shard, values: Tensor, counts: Sequence[int]) -> Exchange[Tensor]:
        dtype, signs = values.dtype, values.reshape(-1).sign().to(torch.int8)
        del values
        total = yield from self._sum(signs, counts, shard.replicas)
        return total.to(dtype).div_(shard.replicas)

    def _sum(self, signs: Tensor, counts: Sequence[int], replicas: int) -> Exchange[Tensor]:
        bits = self.message_format(replicas)
        if bits == 2:
            messages, _ = self.send(signs, counts)
            gathered = yield Collective("all_gather", joined(messages), zero_copy=True)
            sizes, total = [len(message) for message in messages], torch.zeros_like(signs)
            for row in gathered:  # Unpacked, all the rows together would be large.
                total += self.receive(row[None].split_with_sizes(sizes, dim=1), counts)[0]
            return total
        if bits == 8:
            return (yield Collective("all_reduce", signs, zero_copy=True))
        # There is no int16 collective, so several counters share each int64.
        lanes = 63 // bits
        shifts = torch.arange(lanes, device=signs.device) * bits
        padded = [count + -count % lanes for count in counts]
        words = (refit(signs + 1, counts, padded).view(-1, lanes) << shifts).sum(1)
        words = yield Collective("all_reduce", words, zero_copy=True)
        totals = ((words[:, None] >> shifts) & (2**bits - 1)).view(-1)
        return refit(totals, padded, counts) - replicas
