"""The DeMo scheme: what is encoded, and how the replicas' messages become one update."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from detonation.core.checks import flag, one_of, whole_number
from detonation.core.exchange import Exchange
from detonation.core.layout import bundle_size
from detonation.core.rule import RuleInput
from detonation.core.scheme import Knob
from detonation.core.shard import Shard
from detonation.core.signals import Signal, to_dense
from detonation.core.state import State
from detonation.kernels import kernels_for
from detonation.kernels.bases import BASES, Basis
from detonation.kernels.tiling import SparseCoefficients, Tiling, tile
from detonation.schemes.compressor import Compressor, boost
from detonation.schemes.demo.mean import TileMean
from detonation.schemes.demo.momentum import Coefficients
from detonation.wires.sparse import SparseMessage

MAX_CHUNK = 4096  # A basis is a dense chunk x chunk matrix.


@dataclass(frozen=True, kw_only=True)
class DeMo(Compressor):
    """Send the momentum's largest DCT coefficients, tile by tile (Peng et al., arXiv 2411.19870).

        m = beta * m + g;  q = inverse_dct(top_k(dct(m)));  m -= alpha * q
        x -= lr * update(mean(q))

    On a sharded model this is FlexDeMo (From et al., arXiv 2502.06728). Replicas stay identical.
    They gather each other's messages, so a node's traffic grows with their number. Unlike the
    released codes, tiles at an edge are simply smaller, and the rate is not folded into m.

    Args:
        topk: The coefficients that are sent of each tile.
        chunk: A tile is `chunk` x `chunk` elements of a matrix, or `chunk` of a vector.
        flat: Whether to treat every tensor as a vector.
        basis: The transform: "dct", "identity" for none, or "random", drawn anew at each step.
        average: A coefficient's sum is divided by its "senders", or by "all" the replicas.
        beta: The decay of m.
        alpha: The share of what was sent that leaves m.
        update: The rule that turns the mean into a direction, or its text. "adamw" gives
            Decoupled AdamW.
        wire: The form in which values travel: "fp32", "bf16", "fp16", "sign", "int8", "int4",
            "int2", "codebook2", "codebook3", "codebook4", or a `Wire`. From "int8" on, what
            rounding drops stays in m.

    >>> import torch
    >>> from detonation import Optimizer
    >>> model = torch.nn.Linear(64, 64)
    >>> opt = Optimizer(model.parameters(), DeMo(topk=8, wire="bf16"), lr=1e-3)
    >>> model(torch.ones(64)).sum().backward()
    >>> opt.step()
    >>> print(opt.param_groups[0]["scheme"])
    demo:topk=8,wire=bf16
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

    def combine(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        tiling = self._tiling(shard)
        basis = Basis(self.basis, 0 if self._holds_coefficients else step)
        indices, values = self._extract(shard, tiling, basis, g)
        del g  # It may be a copy, which need not wait with the message.
        message = SparseMessage(indices, values, tiling.counts, tiling.largest_tiles, self._wire)
        if message.dropped is not None:
            self._add(shard, tiling, basis, indices, self.alpha * message.dropped)
        gathered = yield from message.gather()

        def read() -> SparseCoefficients:
            indices, values = message.read(gathered)
            by_senders = self.average == "senders"
            return SparseCoefficients(tiling, basis, indices, values.to(shard.dtype), by_senders)

        return TileMean(shard, read)

    @property
    def knob(self) -> Knob:
        return Knob("topk", 1, self._block)

    def requirements(self, device: torch.device) -> Mapping[str, str]:
        """Kernels round differently, so replicas on different ones would drift apart."""
        remedy = "install the fast extra on every node, or set DETONATION_KERNEL=torch"
        return {f"DeMo's kernel ({remedy})": kernels_for(torch.empty(0, device=device)).name}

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
        shapes = tuple(part.layout.matrices for part in shard.parts)
        return tile(shapes, self.chunk, self.topk, self.flat, bundle_size(shard.device))

    def _extract(
        self, shard: Shard, tiling: Tiling, basis: Basis, g: Signal
    ) -> tuple[Tensor, Tensor]:
        """Steps 1 to 3 of Algorithm 1."""
        momentum, in_order = shard.state["momentum"], not self._wire.in_any_order
        encode = partial(kernels_for(momentum).encode, tiling, basis, in_order=in_order)
        if self._holds_coefficients:
            g = g if isinstance(g, list) else to_dense(g, shard)
            return encode(g, momentum, self.beta, self.alpha)
        momentum.mul_(self.beta).add_(to_dense(g, shard))
        indices, values = encode(momentum, shard.zeros(), 0.0, 0.0)
        self._add(shard, tiling, basis, indices, -self.alpha * values)
        return indices, values

    def _add(
        self, shard: Shard, tiling: Tiling, basis: Basis, indices: Tensor, values: Tensor
    ) -> None:
        """Add these coefficients to the momentum."""
        momentum = shard.state["momentum"].view(-1)
        if shard.is_traced:  # The table of a large model's tiles would be slow to lay out.
            return
        if self._holds_coefficients:
            momentum.index_add_(0, tiling.places(indices), values)
            return
        kept = SparseCoefficients(tiling, basis, indices[None], values[None], by_senders=True)
        for batch in tiling.batches:
            momentum[batch.span].add_(kernels_for(momentum).decode(kept, batch))
