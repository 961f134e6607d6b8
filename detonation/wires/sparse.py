"""For each tensor, its packed indices followed by their values on some wire."""

from functools import lru_cache

from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.wire import Wire
from detonation.kernels import kernels_for
from detonation.kernels.packing import index_bits, packing
from detonation.kernels.runs import Counts


class SparseMessage:
    """A message in which tensor n sends `counts[n]` indices, each below `places[n]`.

    `dropped` is what the wire drops of the values, if that is to be kept.
    """

    def __init__(
        self, indices: Tensor, values: Tensor, counts: Counts, places: Counts, wire: Wire
    ) -> None:
        tails, sizes, self.dropped = wire.encode_all(values, counts)
        self._packing, self._wire = packing(counts, _widths(places), sizes), wire
        self._bytes = kernels_for(values).pack(self._packing, indices, tails)

    def gather(self) -> Exchange[Tensor]:
        return (yield Collective("all_gather", self._bytes, zero_copy=True))

    def read(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        """The indices and the values, with a row for each replica."""
        indices, tails = kernels_for(gathered).unpack(self._packing, gathered)
        return indices, self._wire.decode_all(tails, self._packing.counts, self._packing.tails)


@lru_cache(maxsize=4096)
def _widths(places: Counts) -> Counts:
    return tuple(map(index_bits, places))
