"""The DeMo scheme: what is encoded, and how the replicas' messages become one update."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from detonation import wire
from detonation.compiled import SIDE, kernels_for
from detonation.descent import Patch, Signal, decoded
from detonation.exchange import Collective, Exchange
from detonation.schemes.compressor import Compressor
from detonation.schemes.demo import fused
from detonation.schemes.demo.average import inverse_of_average
from detonation.schemes.demo.bases import BASES, Basis
from detonation.schemes.demo.blocks import Slab, Tiling, tile
from detonation.schemes.demo.topk import extract_largest
from detonation.shard import Shard, slab_size

MAX_CHUNK = 4096  # A basis is a dense chunk x chunk matrix.


@dataclass(frozen=True, kw_only=True)
class DeMo(Compressor):
    """Send the `topk` largest DCT coefficients of each block of the momentum (arXiv 2411.19870).

    On a sharded model this is FlexDeMo (arXiv 2502.06728). Blocks are `chunk` x `chunk` tiles, or
    runs of `chunk` with `flat`. Unlike the released codes, edge blocks are simply smaller, and the
    learning rate is not folded into the momentum.

    A fixed transform is linear, so the momentum is held as coefficients, block after block. A step
    then takes one forward transform and one inverse.

    >>> print(DeMo(topk=8, wire="sign"))
    demo:topk=8,wire=sign
    """

    topk: int = 32
    chunk: int = 64
    flat: bool = False
    basis: str = "dct"
    average: str = "senders"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer("topk", 1)
        self._check_integer("chunk", 1, MAX_CHUNK)
        self._check_flag("flat")
        self._check_choice("basis", BASES)
        self._check_choice("average", ("senders", "all"))

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        tiling = self._tiling(shard)
        basis = Basis(self.basis, 0 if self._holds_coefficients else step)
        message = self._encode(tiling, basis, shard.state["momentum"], g)
        gathered = yield Collective("all_gather", "replica", message)
        return decoded(self._decode(tiling, basis, gathered, g.dtype), shard, step)

    def export_state(self, shard: Shard) -> dict[str, Tensor]:
        state = super().export_state(shard)
        if self._holds_coefficients:
            held, basis = state["momentum"].double(), Basis(self.basis)
            state["momentum"] = torch.empty_like(held)
            for slab in self._tiling(shard).slabs:
                slab.window(state["momentum"]).copy_(basis.inverse(slab, slab.coefficients(held)))
        return state

    def import_state(self, shard: Shard, state: dict[str, Tensor]) -> None:
        super().import_state(shard, state)
        if self._holds_coefficients and "momentum" in state:
            held, basis = shard.state["momentum"], Basis(self.basis)
            elements = state["momentum"].to(held.device, torch.float64).contiguous()
            for slab in self._tiling(shard).slabs:
                slab.coefficients(held).copy_(basis.forward(slab, elements))

    @property
    def _holds_coefficients(self) -> bool:
        return self.basis != "random"

    def _tiling(self, shard: Shard) -> Tiling:
        size = slab_size(shard.weight.device)
        return tile(shard.layout.shape, self.chunk, self.topk, self.flat, size)

    def _fused_kernels(self, like: Tensor) -> ModuleType | None:
        is_usual = self.basis == "dct" and self.chunk == SIDE and not self.flat
        return kernels_for(like) if is_usual else None

    def _encode(self, tiling: Tiling, basis: Basis, momentum: Tensor, g: Tensor) -> Tensor:
        if tiling.kept and (kernels := self._fused_kernels(g)):
            return fused.encode(kernels, tiling, momentum, g, self.beta, self.alpha, self.wire)
        indices, values = g.new_empty(tiling.kept, dtype=torch.int32), g.new_empty(tiling.kept)
        for slab in () if g.is_meta else tiling.slabs:
            self._extract(slab, basis, momentum, g, indices[slab.sent], values[slab.sent])
        return wire.encode(indices, tiling.largest_block, values, self.wire)

    def _extract(
        self, slab: Slab, basis: Basis, momentum: Tensor, g: Tensor, indices: Tensor, values: Tensor
    ) -> None:
        """Steps 1 to 3 of Algorithm 1, on one slab while it is in cache."""
        if self._holds_coefficients:
            coefficients = slab.coefficients(momentum)
            basis.accumulate(coefficients, self.beta, slab, g)
            extract_largest(coefficients, self.alpha, indices, values)
        else:
            slab.window(momentum).mul_(self.beta).add_(slab.window(g))
            extract_largest(basis.forward(slab, momentum), self.alpha, indices, values)
            selected = inverse_of_average(slab, basis, indices[None], values[None], by_senders=True)
            slab.window(momentum).sub_(selected, alpha=self.alpha)

    def _decode(
        self, tiling: Tiling, basis: Basis, gathered: Tensor, dtype: torch.dtype
    ) -> Iterator[Patch]:
        if not tiling.kept:
            return
        indices, values = wire.decode(gathered, tiling.largest_block, tiling.kept, self.wire)
        by_senders = self.average == "senders"
        for slab in tiling.slabs:
            sent = indices[:, slab.sent], values[:, slab.sent].to(dtype)
            if kernels := self._fused_kernels(sent[1]):
                average = fused.inverse_of_average(kernels, slab, *sent, by_senders=by_senders)
            else:
                average = inverse_of_average(slab, basis, *sent, by_senders=by_senders)
            yield Patch(slab.window, average)
