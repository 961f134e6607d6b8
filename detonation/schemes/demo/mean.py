"""The replicas' mean under DeMo, as the kept coefficients of every tile."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from torch import Tensor

from detonation.core.descent import Rate
from detonation.core.rule import Rule
from detonation.core.shard import Shard
from detonation.core.signals import Compressed, Rates
from detonation.kernels import kernels_for
from detonation.kernels.tiling import SparseCoefficients
from detonation.rules import SGD, Sign


class TileMean(Compressed):
    """It is transformed back a batch of tiles at a time, or in the same pass as the update."""

    def __init__(self, shard: Shard, read: Callable[[], SparseCoefficients]) -> None:
        self._shard, self._read = shard, read

    @cached_property
    def _kept(self) -> SparseCoefficients:
        return self._shard.once("coefficients", self._read)

    def pieces(self) -> Iterator[Tensor]:
        kept = self._kept
        for number, batch in enumerate(kept.tiling.batches):
            yield self._shard.once(number, partial(kernels_for(kept.values).decode, kept, batch))

    def move(self, rule: Rule, xs: Sequence[Tensor], rates: Rates) -> bool:
        if type(rule) not in (Sign, SGD):
            return False
        kept, distinct = self._kept, {rate: Rate(*rate) for rate in set(rates)}
        each = [distinct[rate] for rate in rates]
        return kernels_for(kept.values).decode_and_update(kept, xs, each, type(rule) is Sign)
