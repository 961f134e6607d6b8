"""CUDA's kernels, in Triton, which comes with torch's CUDA builds."""

import warnings
from typing import ClassVar

import torch
import triton
from torch import Tensor

from detonation.kernels.bases import Basis, tile_bases
from detonation.kernels.cuda import tiles
from detonation.kernels.kept import Kept
from detonation.kernels.portable import Kernels
from detonation.kernels.tiling import SIDE, Tiling, blocks_on, tile

# Every block is worked on as a whole tile. This many are worth it however small they are.
FEW_BLOCKS = 2**14


class TritonKernels(Kernels):
    name: ClassVar[str] = "triton"

    def encode(
        self, tiling: Tiling, basis: Basis, g: Tensor, held: Tensor, beta: float, alpha: float
    ) -> tuple[Tensor, Tensor]:
        if not _suits(tiling, basis):
            return super().encode(tiling, basis, g, held, beta, alpha)
        indices, values = g.new_empty(tiling.kept, dtype=torch.int32), g.new_empty(tiling.kept)
        tables = blocks_on(tiling, g.device), tile_bases(basis, g.device)
        with torch.cuda.device(g.device):
            tiles.encode[(len(tiling.blocks),)](
                *tables, g, held, indices, values, float(beta), float(1 - alpha)
            )
        return indices, values

    def decode(self, kept: Kept) -> Tensor:
        tiling, basis, indices, values, by_senders = kept
        if not _suits(tiling, basis):
            return super().decode(kept)
        out, sent = values.new_empty(tiling.size), (indices.contiguous(), values.contiguous())
        tables = blocks_on(tiling, out.device), tile_bases(basis, out.device)
        with torch.cuda.device(out.device):
            tiles.decode[(len(tiling.blocks),)](
                *tables, *sent, out, len(indices), tiling.kept, int(by_senders), num_stages=1
            )
        return out


def load(device: torch.device) -> Kernels | None:
    """None for a device without the matrix units that the kernels use, or if they do not build."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    kernels, zeros = TritonKernels(), torch.zeros(2, 4, dtype=torch.float32, device=device)
    try:
        kernels.encode(
            tile(((1, 4),), SIDE, 1, False, 4), Basis("dct"), zeros[0], zeros[1], 0.0, 0.0
        )
    except Exception as error:  # Triton needs a C compiler, which many images leave out.
        message = (
            f"Triton {triton.__version__} cannot build DeMo's kernels, so slower ones are used"
        )
        warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=2)
        return None
    return kernels


def _suits(tiling: Tiling, basis: Basis) -> bool:
    fills_tiles = len(tiling.blocks) <= max(FEW_BLOCKS, 8 * tiling.size // SIDE**2)
    return basis.name == "dct" and tiling.chunk <= SIDE and fills_tiles
