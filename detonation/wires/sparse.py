"""For each tensor, its packed indices followed by their values on some wire."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.wire import Wire
from detonation.kernels import kernels_for
from detonation.kernels.runs import index_bits


class SparseMessage:
    """Tensor n sends `counts[n]` indices, each below `places[n]`.

    `dropped` is what the wire drops of the values, if that is to be kept.
    """

    def __init__(
        self,
        indices: Tensor,
        values: Tensor,
        counts: Sequence[int],
        places: Sequence[int],
        wire: Wire,
    ) -> None:
        self._counts, self._widths, self._wire = counts, list(map(index_bits, places)), wire
        heads = kernels_for(indices).pack(indices, counts, self._widths)
        tails, self.dropped = wire.send(values, counts)
        pieces = list(chain.from_iterable(zip(heads, tails, strict=True)))
        self._sizes, self._bytes = [piece.numel() for piece in pieces], torch.cat(pieces)

    def gather(self) -> Exchange[Tensor]:
        return (yield Collective("all_gather", self._bytes, zero_copy=True))

    def read(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        """The indices and the values, with a row for each replica."""
        pieces = gathered.split_with_sizes(self._sizes, dim=1)
        indices = kernels_for(gathered).unpack(pieces[::2], self._counts, self._widths)
        return indices, self._wire.receive(pieces[1::2], self._counts)
