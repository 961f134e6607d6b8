"""The CPU's kernels: Numba loops for what torch has no fast operation for, on NumPy views."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from detonation.core.descent import Rate
from detonation.kernels.bases import Basis, tile_bases
from detonation.kernels.compiled import bits, factors, selection, shuffle, tiles
from detonation.kernels.kept import Kept
from detonation.kernels.portable import Kernels
from detonation.kernels.randomness import Draw
from detonation.kernels.runs import joined, packed_bytes, starts
from detonation.kernels.tiling import SIDE, Tiling


class NumbaKernels(Kernels):
    name: ClassVar[str] = "compiled"

    def pack(self, fields: Tensor, counts: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
        sizes = list(map(packed_bytes, counts, widths))
        packed = np.empty(sum(sizes), np.uint8)
        bits.pack(fields.numpy(), np.array([counts, widths]), packed)
        return list(torch.from_numpy(packed).split_with_sizes(sizes))

    def unpack(
        self, packed: Sequence[Tensor], counts: Sequence[int], widths: Sequence[int]
    ) -> Tensor:
        fields = np.empty((len(packed[0]), sum(counts)), np.int32)
        bits.unpack(joined(packed).contiguous().numpy(), np.array([counts, widths]), fields)
        return torch.from_numpy(fields)

    def shuffle(self, draws: Sequence[Draw], device: torch.device) -> Tensor:
        counts = [own.taken for own in draws]
        indices = np.empty(sum(counts), np.int64)
        for own, start in zip(draws, starts(counts), strict=True):
            out = indices[start : start + own.taken]
            shuffle.shuffle(own.tables, own.low_bits, own.bits, own.size, own.shift, out)
        return torch.from_numpy(indices)

    def largest(self, blocks: Tensor, keep: int) -> Tensor:
        return torch.from_numpy(selection.largest(blocks.numpy(), keep)).long()

    def encode(
        self, tiling: Tiling, basis: Basis, g: Tensor, held: Tensor, beta: float, alpha: float
    ) -> tuple[Tensor, Tensor]:
        if not _is_usual(tiling, basis):
            return super().encode(tiling, basis, g, held, beta, alpha)
        flat, bases = (g.numpy().ravel(), held.numpy().ravel()), tile_bases(basis, g.device).numpy()
        indices, values = tiles.encode(tiling.blocks, bases, *flat, beta, alpha, tiling.kept)
        return torch.from_numpy(indices), torch.from_numpy(values)

    def decode(self, kept: Kept) -> Tensor:
        if not _is_usual(kept.tiling, kept.basis):
            return super().decode(kept)
        return _decode_tiles(kept, kept.values.new_empty(kept.tiling.size), None)

    def move_by_sign(self, kept: Kept, x: Tensor, rate: Rate) -> None:
        if not _is_usual(kept.tiling, kept.basis):
            super().move_by_sign(kept, x, rate)
            return
        _decode_tiles(kept, x, (rate.fading, float(rate.lr)))
        increment_version(x)  # As torch's operations do, so that autograd notices.

    def _decode_slab(self, kept: Kept) -> Tensor:
        (slab,), basis, values = kept.tiling.slabs, kept.basis, kept.values
        if basis.name == "identity":
            return super()._decode_slab(kept)
        terms = min(len(values) * slab.keep, slab.height)
        left, right = (values.new_zeros(slab.blocks, terms, n) for n in (slab.height, slab.width))
        bases = basis.matrix(slab.height, values), basis.matrix(slab.width, values)
        factors.factor_average(*_arrays(kept), *(t.numpy() for t in (*bases, left, right)))
        return slab.as_matrix(left.mT @ right if slab.height > 1 else right)


def _decode_tiles(kept: Kept, out: Tensor, rate: tuple[float, float] | None) -> Tensor:
    bases = tile_bases(kept.basis, out.device).numpy()
    tiles.decode(kept.tiling.blocks, bases, *_arrays(kept), out.numpy().ravel(), rate)
    return out


def _arrays(kept: Kept) -> tuple[np.ndarray, np.ndarray, bool]:
    return kept.indices.contiguous().numpy(), kept.values.contiguous().numpy(), kept.by_senders


def _is_usual(tiling: Tiling, basis: Basis) -> bool:
    return basis.name == "dct" and tiling.chunk == SIDE
