"""DeMo's coefficients as they arrive."""

from typing import NamedTuple

from torch import Tensor

from detonation.kernels.bases import Basis
from detonation.kernels.tiling import Slab, Tiling


class Kept(NamedTuple):
    """`indices`, which count inside a block, and `values` have a row for each replica. A
    coefficient's average is over its senders, or over all replicas."""

    tiling: Tiling
    basis: Basis
    indices: Tensor
    values: Tensor
    by_senders: bool

    def of(self, slab: Slab) -> "Kept":
        """Those of one slab, as a matrix of its own."""
        indices, values = self.indices[:, slab.sent], self.values[:, slab.sent]
        return Kept(self.tiling.alone(slab), self.basis, indices, values, self.by_senders)
