"""The form in which DeMo holds its momentum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from detonation.core.state import State
from detonation.kernels.bases import Basis
from detonation.kernels.portable import slabs
from detonation.kernels.tiling import Tiling


@dataclass(frozen=True, kw_only=True)
class Coefficients(State):
    """A momentum that is held transformed, block after block.

    A fixed transform is linear, so a step then takes only one forward transform and one inverse.
    """

    tiling: Tiling
    basis: Basis

    def export(self, held: Tensor) -> Tensor:
        held = held.double()
        elements = torch.empty_like(held)
        for slab in self.tiling.slabs:
            blocks = slabs.inverse(slab, self.basis, slab.coefficients(held))
            slab.window(elements).copy_(slab.as_matrix(blocks))
        return elements

    def restore(self, held: Tensor, values: Tensor) -> None:
        elements = values.to(held.device, torch.float64).contiguous()
        for slab in self.tiling.slabs:
            coefficients = elements.new_zeros(slab.blocks, slab.height * slab.width)
            slabs.accumulate(slab, self.basis, elements, coefficients, 0.0)
            slab.coefficients(held).copy_(coefficients)
