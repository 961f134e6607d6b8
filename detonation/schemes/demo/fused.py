"""DeMo's usual case, the DCT of 64 x 64 tiles, handed whole to the compiled kernels."""

from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from detonation.core.wire import Wire
from detonation.kernels import SIDE
from detonation.kernels.packing import index_bits
from detonation.schemes.demo.bases import Basis
from detonation.schemes.demo.blocks import Slab, Tiling
from detonation.wires.sparse import narrow


def encode(
    kernels: ModuleType,
    tiling: Tiling,
    momentum: Tensor,
    g: Tensor,
    beta: float,
    alpha: float,
    wire: Wire,
) -> Tensor:
    """Steps 1 to 3 of Algorithm 1 on a whole shard, and the message that they give."""
    flat, bits = (g.numpy().ravel(), momentum.numpy().ravel()), index_bits(tiling.largest_block)
    message = kernels.encode_slabs(tiling.table, _bases(), *flat, beta, alpha, tiling.kept, bits)
    return narrow(torch.from_numpy(message), tiling.kept, wire)


def inverse_of_average(
    kernels: ModuleType, slab: Slab, indices: Tensor, values: Tensor, *, by_senders: bool
) -> Tensor:
    """One slab of Q, in the shape of `slab.window`. The inputs have a row for each replica."""
    out = values.new_empty(slab.down, slab.height, slab.across, slab.width)
    sent = indices.contiguous().numpy(), values.contiguous().numpy()
    kernels.invert_slab(*sent, by_senders, _bases(), out.numpy())
    return out


@cache
def _bases() -> np.ndarray:
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    bases = torch.zeros(SIDE + 1, 2, SIDE, SIDE, dtype=like.dtype, device=like.device)
    for size in range(1, SIDE + 1):
        matrix = Basis("dct").matrix(size, like)
        bases[size, :, :size, :size] = torch.stack([matrix, matrix.T])
    return bases.numpy()
