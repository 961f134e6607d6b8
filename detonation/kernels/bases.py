"""The orthogonal transforms between a block's elements and its coefficients."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from detonation.kernels.randomness import gaussian
from detonation.kernels.runs import upload
from detonation.kernels.tiling import SIDE

BASES = ("dct", "random", "identity")


class Basis(NamedTuple):
    """C = B_h X B_w^T for each h x w block X. Only the random basis depends on `step`."""

    name: str
    step: int = 0

    def matrix(self, size: int, like: Tensor) -> Tensor:
        return self.matrices((size,), like)[0]

    def matrices(self, sizes: tuple[int, ...], like: Tensor) -> Tensor:
        """A stack in which each is padded with zeros to the size of the largest."""
        return _matrices(self, sizes, like.dtype, like.device)


@lru_cache(maxsize=256)
def _matrices(
    basis: Basis, sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Built in float64 on the CPU, so that every device holds the same values."""
    padded = [pad(_matrix(basis, size), (0, max(sizes) - size) * 2) for size in sizes]
    return upload(torch.stack(padded).to(dtype), device)


@lru_cache(maxsize=32)
def tile_bases(basis: Basis, device: torch.device) -> Tensor:
    """For the compiled kernels: entry n holds B_n and its transpose, each in a tile's corner."""
    like = torch.empty(0, dtype=torch.float32, device=device)
    matrices = basis.matrices((1, *range(1, SIDE + 1)), like)
    return torch.stack([matrices, matrices.mT], dim=1)


def _matrix(basis: Basis, size: int) -> Tensor:
    if basis.name == "identity" or size == 1:
        return torch.eye(size, dtype=torch.float64, device="cpu")
    if basis.name == "random":
        q, r = torch.linalg.qr(gaussian(f"basis,{basis.step},{size}", size, size))
        return q * r.diagonal().sign()
    points = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = torch.cos(torch.outer(points, points + 0.5) * math.pi / size) * math.sqrt(2 / size)
    matrix[0] = math.sqrt(1 / size)
    return matrix
