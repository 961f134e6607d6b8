"""The DeMo scheme: what is encoded, and how the replicas' messages become one update."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from detonation.core.checks import flag, one_of, whole_number
from detonation.core.exchange import Collective, Exchange
from detonation.core.rule import RuleInput
from detonation.core.scheme import Knob
from detonation.core.shard import Shard
from detonation.core.signals import Patch, Signal, decoded
from detonation.core.state import State
from detonation.kernels import SIDE, kernels_for
from detonation.schemes.compressor import Compressor, boost
from detonation.schemes.demo import fused
from detonation.schemes.demo.average import inverse_of_average
from detonation.schemes.demo.bases import BASES, Basis
from detonation.schemes.demo.blocks import Slab, Tiling, tile
from detonation.schemes.demo.topk import extract_largest
from detonation.wires import sparse

MAX_CHUNK = 4096  # A basis is a dense chunk x chunk matrix.


@dataclass(frozen=True, kw_only=True)
class Coefficients(State):
    """A momentum that is held transformed, block after block."""

    tiling: Tiling
    basis: Basis

    def export(self, held: Tensor) -> Tensor:
        held = held.double()
        elements = torch.empty_like(held)
        for slab in self.tiling.slabs:
            slab.window(elements).copy_(self.basis.inverse(slab, slab.coefficients(held)))
        return elements

    def restore(self, held: Tensor, values: Tensor) -> None:
        elements = values.to(held.device, torch.float64).contiguous()
        for slab in self.tiling.slabs:
            slab.coefficients(held).copy_(self.basis.forward(slab, elements))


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
        self._check("topk", whole_number)
        self._check("chunk", whole_number, 1, MAX_CHUNK)
        self._check("flat", flag)
        self._check("basis", one_of, BASES)
        self._check("average", one_of, ("senders", "all"))

    def own_states(self, shard: Shard) -> Mapping[str, State]:
        if not self._holds_coefficients:
            return super().own_states(shard)
        return {"momentum": Coefficients(tiling=self._tiling(shard), basis=Basis(self.basis))}

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        tiling = self._tiling(shard)
        basis = Basis(self.basis, 0 if self._holds_coefficients else step)
        message = self._encode(shard, tiling, basis, g)
        gathered = yield Collective("all_gather", message, zero_copy=True)
        return decoded(self._decode(tiling, basis, gathered, g.dtype), shard)

    @property
    def knob(self) -> Knob:
        return Knob("topk", 1, self._block)

    def requirements(self, device: torch.device) -> Mapping[str, str]:
        """The two kernels round differently, so replicas on different ones would drift apart."""
        remedy = "install the fast extra on every node, or set DETONATION_KERNEL=torch"
        compiled = kernels_for(torch.empty(0, device=device))
        return {f"DeMo's kernel ({remedy})": "compiled" if compiled else "torch"}

    def _rule_input(self) -> RuleInput:
        # The sign of a few transformed coefficients is dense again, so it needs no larger rate.
        return RuleInput(boost=boost(self.topk / self._block), sparse=self.basis == "identity")

    @property
    def _block(self) -> int:
        return self.chunk if self.flat else self.chunk**2

    @property
    def _holds_coefficients(self) -> bool:
        return self.basis != "random"

    def _tiling(self, shard: Shard) -> Tiling:
        return tile(shard.layout.matrices, self.chunk, self.topk, self.flat, shard.slab)

    def _fused_kernels(self, like: Tensor) -> ModuleType | None:
        is_usual = self.basis == "dct" and self.chunk == SIDE and not self.flat
        return kernels_for(like) if is_usual else None

    def _encode(self, shard: Shard, tiling: Tiling, basis: Basis, g: Tensor) -> Tensor:
        momentum, wire = shard.state["momentum"], self._wire
        is_cast = wire.in_any_order and not wire.keeps_error
        if tiling.kept and is_cast and (kernels := self._fused_kernels(g)):
            return fused.encode(kernels, tiling, momentum, g, self.beta, self.alpha, wire)
        indices = torch.zeros(tiling.kept, dtype=torch.int32, device=g.device)

        def extract() -> Tensor:
            values = g.new_empty(tiling.kept)
            for slab in tiling.slabs:
                self._extract(slab, basis, momentum, g, indices[slab.sent], values[slab.sent])
            return values

        values = shard.compute(extract, like=(tiling.kept,))
        message, dropped = sparse.send(indices, tiling.largest_block, values, wire)
        if dropped is not None:
            for slab in tiling.slabs:
                sent = indices[slab.sent], dropped[slab.sent]
                shard.compute(partial(self._add, slab, basis, momentum, *sent, self.alpha))
        return message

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
            self._add(slab, basis, momentum, indices, values, -self.alpha)
        if not self._wire.in_any_order:
            ordered, order = indices.view(slab.blocks, -1).sort()
            indices.copy_(ordered.view(-1))
            values.copy_(values.view(order.shape).gather(1, order).view(-1))

    def _add(
        self, slab: Slab, basis: Basis, momentum: Tensor, indices: Tensor, values: Tensor, by: float
    ) -> None:
        """Add `by` times these coefficients to the momentum."""
        if self._holds_coefficients:
            places = indices.view(slab.blocks, -1).long()
            slab.coefficients(momentum).scatter_add_(1, places, by * values.view(places.shape))
        else:
            elements = inverse_of_average(slab, basis, indices[None], values[None], by_senders=True)
            slab.window(momentum).add_(elements, alpha=by)

    def _decode(
        self, tiling: Tiling, basis: Basis, gathered: Tensor, dtype: torch.dtype
    ) -> Iterator[Patch]:
        if not tiling.kept:
            return
        indices, values = sparse.receive(gathered, tiling.largest_block, tiling.kept, self._wire)
        by_senders = self.average == "senders"
        for slab in tiling.slabs:
            sent = indices[:, slab.sent], values[:, slab.sent].to(dtype)
            if kernels := self._fused_kernels(sent[1]):
                average = fused.inverse_of_average(kernels, slab, *sent, by_senders=by_senders)
            else:
                average = inverse_of_average(slab, basis, *sent, by_senders=by_senders)
            yield Patch(slab.window, average)
