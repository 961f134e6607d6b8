"""The kernels' protocol, implemented in plain torch for any device."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.descent import Rate
from detonation.core.layout import slab_size
from detonation.kernels.bases import Basis
from detonation.kernels.portable import bits, padded, selection, shuffle, slabs
from detonation.kernels.randomness import Draw
from detonation.kernels.tiling import Slab, Tiling


class Kernels:
    """Each call serves any number of tensors, with operations that do not grow with it."""

    name: ClassVar[str] = "torch"

    def pack(self, fields: Tensor, counts: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
        """The bytes of each run of integers below 2**width, least significant bit first.

        >>> (packed,) = Kernels().pack(torch.tensor([0xABC, 0x123, 0x456]), [3], [12])
        >>> packed.numpy().tobytes().hex(" ")
        'bc 3a 12 56 04'
        """
        return bits.pack(fields, counts, widths)

    def unpack(
        self, packed: Sequence[Tensor], counts: Sequence[int], widths: Sequence[int]
    ) -> Tensor:
        """Undo `pack` on runs with a row for each replica, giving int32."""
        return bits.unpack(packed, counts, widths)

    def shuffle(self, draws: Sequence[Draw], device: torch.device) -> Tensor:
        """The integers of one draw after another."""
        return shuffle.shuffle(draws, device)

    def largest(self, blocks: Tensor, keep: int) -> Tensor:
        """The indices of each row's `keep` largest magnitudes, in any order. Ties go to the lowest.

        >>> Kernels().largest(torch.tensor([[2.0, -2.0, 2.0, 0.0]]), 2).sort().values
        tensor([[0, 1]])
        """
        return selection.largest(blocks, keep)

    def encode(
        self, tiling: Tiling, basis: Basis, g: Tensor, held: Tensor, beta: float, alpha: float
    ) -> tuple[Tensor, Tensor]:
        """held = beta * held + the transform of `g`. The largest coefficients of each block then
        lose `alpha`. Returns their indices inside their blocks, as int32, and their values."""
        if _is_crumbled(tiling, g.device):
            return padded.encode(tiling, basis, g, held, beta, alpha, self.largest)
        indices, values = g.new_empty(tiling.kept, dtype=torch.int32), g.new_empty(tiling.kept)
        for slab in tiling.slabs:  # Each is searched while it is in cache.
            coefficients = slab.coefficients(held)
            slabs.accumulate(slab, basis, g, coefficients, beta)
            chosen = self.largest(coefficients, slab.keep)
            kept = torch.gather(coefficients, 1, chosen, out=values[slab.sent].view(chosen.shape))
            coefficients.scatter_(1, chosen, kept * (1 - alpha))
            indices[slab.sent] = chosen.flatten()
        return indices, values

    def decode(
        self, tiling: Tiling, basis: Basis, indices: Tensor, values: Tensor, by_senders: bool
    ) -> Tensor:
        """The elements of the replicas' average, as a vector. The inputs have a row for each.

        Coefficients are summed before the transform, so that what cancels is exactly zero.
        """
        if _is_crumbled(tiling, values.device):
            return padded.decode(tiling, basis, indices, values, by_senders)
        if len(tiling.slabs) == 1:
            return self._decode_slab(tiling.slabs[0], basis, indices, values, by_senders).flatten()
        elements = values.new_empty(tiling.size)
        for slab in tiling.slabs:
            sent = indices[:, slab.sent], values[:, slab.sent]
            slab.window(elements).copy_(self._decode_slab(slab, basis, *sent, by_senders))
        return elements

    def move_by_sign(
        self,
        tiling: Tiling,
        basis: Basis,
        indices: Tensor,
        values: Tensor,
        by_senders: bool,
        x: Tensor,
        rate: Rate,
    ) -> bool:
        """Move `x` along the sign of what `decode` gives, in one pass. False if it cannot."""
        return False

    def _decode_slab(
        self, slab: Slab, basis: Basis, indices: Tensor, values: Tensor, by_senders: bool
    ) -> Tensor:
        return slabs.decode(slab, basis, indices, values, by_senders)


def _is_crumbled(tiling: Tiling, device: torch.device) -> bool:
    """Whether the slabs are so small that starting their operations costs more than gathering."""
    most, count = slab_size(device), len(tiling.slabs)
    return count > 1 and tiling.size <= min(most, count * most // 16)
