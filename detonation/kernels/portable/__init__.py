"""The kernels' protocol, implemented in plain torch for any device."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.descent import Rate
from detonation.core.layout import slab_size
from detonation.core.signals import Patch
from detonation.kernels.bases import Basis
from detonation.kernels.kept import Kept
from detonation.kernels.portable import bits, padded, selection, shuffle, slabs
from detonation.kernels.randomness import Draw
from detonation.kernels.tiling import Tiling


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

    def decode(self, kept: Kept) -> Tensor:
        """The elements of the replicas' average, as a vector.

        Coefficients are summed before the transform, so that what cancels is exactly zero.
        """
        if len(kept.tiling.slabs) == 1:
            return self._decode_slab(kept).flatten()
        if _is_crumbled(kept.tiling, kept.values.device):
            return padded.decode(kept)
        elements = kept.values.new_empty(kept.tiling.size)
        for slab in kept.tiling.slabs:
            slab.window(elements).copy_(self._decode_slab(kept.of(slab)))
        return elements

    def patches(self, kept: Kept) -> Iterator[Patch]:
        """The same elements, in pieces that are no larger than a slab."""
        if kept.tiling.size <= slab_size(kept.values.device):
            yield Patch(Tensor.flatten, self.decode(kept))
            return
        for slab in kept.tiling.slabs:
            yield Patch(slab.window, self.decode(kept.of(slab)).view(slab.down * slab.height, -1))

    def move_by_sign(self, kept: Kept, x: Tensor, rate: Rate) -> None:
        """Move a contiguous `x` along their signs."""
        for window, elements in self.patches(kept):
            rate.move([window(x)], [elements.sign_()])

    def _decode_slab(self, kept: Kept) -> Tensor:
        return slabs.decode(kept)


def _is_crumbled(tiling: Tiling, device: torch.device) -> bool:
    """Whether the slabs are so small that starting their operations costs more than gathering."""
    most, count = slab_size(device), len(tiling.slabs)
    return count > 1 and tiling.size <= min(most, count * most // 16)
