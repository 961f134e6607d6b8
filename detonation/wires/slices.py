"""The mean of codes that cannot be summed, at the cost of a ring all-reduce.

Each replica owns a slice of every tensor. It is sent the others' codes for that slice, averages
them, and sends the mean back to all.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.shard import Shard
from detonation.kernels.runs import joined, refit


class Coder(Protocol):
    def message_bytes(self, count: int) -> int: ...

    def send_rows(self, rows: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]: ...

    def receive_rows(self, sent: Tensor, counts: Sequence[int]) -> Tensor: ...


def mean_by_slices(
    wire: Coder, shard: Shard, values: Tensor, counts: Sequence[int]
) -> Exchange[Tensor]:
    """`values` is left holding this replica's share of what both roundings drop."""
    replica, replicas, slices = shard.replica, shard.replicas, Slices(counts, shard.replicas)
    widths, size = slices.widths, sum(map(wire.message_bytes, slices.widths))

    def scatter() -> Tensor:
        rows = slices.rows(values)
        sent, dropped = wire.send_rows(rows, widths)
        dropped[replica] = rows[replica]  # Its own slice does not travel, so it is not rounded.
        values.copy_(slices.flat(dropped))
        return sent

    def reduce() -> Tensor:
        own = slices.of(replica, values)
        found = [len(part) for part in own]
        rows = wire.receive_rows(received, widths).to(values.dtype)
        rows[replica] = refit(joined(own), found, widths)
        (sent,), (dropped,) = wire.send_rows(rows.div_(replicas).sum(0, keepdim=True), widths)
        # The next mean divides this by the replicas again.
        torch._foreach_copy_(own, refit(dropped * replicas, widths, found).split_with_sizes(found))
        return sent

    def spread() -> Tensor:
        return slices.flat(wire.receive_rows(gathered, widths))

    codes = shard.compute(scatter, like=(replicas, size), dtype=torch.uint8)
    received = yield Collective("all_to_all", codes, zero_copy=True)
    codes = shard.compute(reduce, like=(size,), dtype=torch.uint8)
    gathered = yield Collective("all_gather", codes, zero_copy=True)
    return shard.compute(spread, like=(len(values),), once="mean")


class Slices:
    """Tensors of `counts` values, one after another, each padded and cut into `owners` slices."""

    def __init__(self, counts: Sequence[int], owners: int) -> None:
        self._counts, self._owners = counts, owners
        self.widths = [-(-count // owners) for count in counts]
        self._padded = [owners * width for width in self.widths]

    def rows(self, values: Tensor) -> Tensor:
        """A row for each owner, with its slice of each tensor.

        >>> Slices([3, 2], owners=2).rows(torch.tensor([1, 2, 3, 8, 9])).tolist()
        [[1, 2, 8], [3, 0, 9]]
        """
        return joined(self._by_owner(refit(values, self._counts, self._padded)))

    def flat(self, rows: Tensor) -> Tensor:
        """Undo `rows`."""
        padded = rows.flatten()
        if len(self._counts) > 1:
            padded = torch.empty_like(padded)
            torch.split_with_sizes_copy(rows, self.widths, dim=1, out=self._by_owner(padded))
        return refit(padded, self._padded, self._counts)

    def of(self, owner: int, values: Tensor) -> list[Tensor]:
        """Views of one owner's slices, without their padding."""
        runs = zip(values.split_with_sizes(self._counts), self.widths, strict=True)
        return [run[owner * width : (owner + 1) * width] for run, width in runs]

    def _by_owner(self, padded: Tensor) -> list[Tensor]:
        runs = zip(padded.split_with_sizes(self._padded), self.widths, strict=True)
        return [run.view(self._owners, width) for run, width in runs]
