"""The DeMo scheme: what is encoded, and how the replicas' messages become one update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from detonation.core.checks import flag, one_of, whole_number
from detonation.core.descent import Rate
from detonation.core.exchange import Exchange
from detonation.core.rule import RuleInput
from detonation.core.scheme import Knob
from detonation.core.shard import Shard
from detonation.core.signals import Signal, decoded
from detonation.core.state import State
from detonation.kernels import kernels_for
from detonation.kernels.bases import BASES, Basis
from detonation.kernels.kept import Kept
from detonation.kernels.tiling import Tiling, tile
from detonation.rules import Sign
from detonation.schemes.compressor import Compressor, boost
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

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        message, read = self._encode(shard, g, step)
        del g  # A bundle's is a copy, which need not wait with the message.
        gathered = yield from message.gather()
        return decoded(lambda: _elements(shard, read(gathered)), shard)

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
        shapes = tuple(own.layout.matrices for own in shard.parts)
        return tile(shapes, self.chunk, self.topk, self.flat, shard.slab)

    def _step(self, shard: Shard, step: int) -> Exchange[None]:
        """Under the default rule, a lone shard's weights move while its tiles are in cache."""
        is_watched = shard.memo is not None or shard.notes is not None
        if type(self._rule) is not Sign or len(shard.parts) > 1 or is_watched:
            yield from super()._step(shard, step)
            return
        message, read = self._encode(shard, shard.gradient, step)
        gathered = yield from message.gather()
        x, rate = shard.weight, Rate(shard.lr, shard.weight_decay)
        if x.numel():
            shard.compute(lambda: kernels_for(x).move_by_sign(read(gathered), x, rate))

    def _encode(
        self, shard: Shard, g: Tensor, step: int
    ) -> tuple[SparseMessage, Callable[[Tensor], Kept]]:
        """This replica's message, and a function that reads everybody's."""
        tiling = self._tiling(shard)
        basis = Basis(self.basis, 0 if self._holds_coefficients else step)
        extract = partial(self._extract, shard, tiling, basis, g)
        chosen = shard.compute(extract) if tiling.kept else None
        indices, values = chosen or (g.new_zeros(tiling.kept).int(), g.new_zeros(tiling.kept))
        message = SparseMessage(indices, values, tiling.counts, tiling.largest_blocks, self._wire)
        if chosen and message.dropped is not None:
            self._add(shard, tiling, basis, indices, self.alpha * message.dropped)

        def read(gathered: Tensor) -> Kept:
            indices, values = message.read(gathered)
            return Kept(tiling, basis, indices, values.to(shard.dtype), self.average == "senders")

        return message, read

    def _extract(
        self, shard: Shard, tiling: Tiling, basis: Basis, g: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Steps 1 to 3 of Algorithm 1."""
        momentum, encode = shard.state["momentum"], partial(kernels_for(g).encode, tiling, basis)
        if self._holds_coefficients:
            indices, values = encode(g, momentum, self.beta, self.alpha)
        else:
            indices, values = encode(momentum.mul_(self.beta).add_(g), shard.zeros(), 0.0, 0.0)
            self._add(shard, tiling, basis, indices, -self.alpha * values)
        if self._wire.in_any_order:
            return indices, values
        order = tiling.places(indices).argsort()
        return indices[order], values[order]

    def _add(
        self, shard: Shard, tiling: Tiling, basis: Basis, indices: Tensor, values: Tensor
    ) -> None:
        """Add these coefficients to the momentum."""
        momentum = shard.state["momentum"]
        if self._holds_coefficients:
            momentum.view(-1).index_add_(0, tiling.places(indices), values)
            return
        kept = Kept(tiling, basis, indices[None], values[None], by_senders=True)
        for window, elements in kernels_for(values).patches(kept):
            window(momentum).add_(elements)


def _elements(shard: Shard, kept: Kept) -> Signal:
    kernels, size = kernels_for(kept.values), kept.tiling.size
    if size > shard.slab:
        return kernels.patches(kept)
    return kernels.decode(kept).view(shard.shape) if size else shard.zeros()
