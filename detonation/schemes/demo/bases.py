"""The orthogonal transforms between a slab's elements and its coefficients."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from detonation.kernels.randomness import gaussian
from detonation.schemes.demo.blocks import Slab

BASES = ("dct", "random", "identity")


@dataclass(frozen=True)
class Basis:
    """C = B_h X B_w^T for each h x w block X. Only the random basis depends on `step`."""

    name: str
    step: int = 0

    def accumulate(self, coefficients: Tensor, beta: float, slab: Slab, elements: Tensor) -> None:
        """coefficients = beta * coefficients + the transform of this slab of `elements`."""
        if self.name == "identity":
            held = slab.arrange(coefficients)
            torch.add(slab.window(elements), held, alpha=beta, out=held)
            return
        rows = self._transform_columns(slab, elements).reshape(-1, slab.width)
        coefficients.view(-1, slab.width).addmm_(rows, self.matrix(slab.width, rows).T, beta=beta)

    def forward(self, slab: Slab, elements: Tensor) -> Tensor:
        coefficients = elements.new_zeros(slab.blocks, slab.height * slab.width)
        self.accumulate(coefficients, 0.0, slab, elements)
        return coefficients

    def inverse(self, slab: Slab, coefficients: Tensor) -> Tensor:
        """The elements, in the shape of `slab.window`."""
        x = coefficients.view(slab.blocks, slab.height, slab.width)
        if self.name != "identity":
            x = x @ self.matrix(slab.width, x)
            x = self.matrix(slab.height, x).T @ x if slab.height > 1 else x
        return slab.arrange(x)

    def matrix(self, size: int, like: Tensor) -> Tensor:
        return _matrix(self.name, size, self.step, like.dtype, like.device)

    def _transform_columns(self, slab: Slab, elements: Tensor) -> Tensor:
        """B_h X for each block, as (down, across, height, width)."""
        x = slab.window(elements)
        if slab.height > 1:
            x = (self.matrix(slab.height, x) @ x.flatten(2)).view(x.shape)
        return x.transpose(1, 2)


@lru_cache(maxsize=256)
def _matrix(name: str, size: int, step: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Built in float64 on the CPU, so that every device holds the same values."""
    matrix = _random_basis(size, step) if name == "random" and size > 1 else _dct(size)
    return matrix.to(device, dtype).contiguous()


def _dct(size: int) -> Tensor:
    points = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = torch.cos(torch.outer(points, points + 0.5) * math.pi / size) * math.sqrt(2 / size)
    matrix[0] = math.sqrt(1 / size)
    return matrix


def _random_basis(size: int, step: int) -> Tensor:
    q, r = torch.linalg.qr(gaussian(f"basis,{step},{size}", size, size))
    return q * r.diagonal().sign()
