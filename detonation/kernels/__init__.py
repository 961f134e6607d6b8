"""Arithmetic that schemes and wires share, on all the tensors of a bundle at once.

Layouts are worked out once and cached: `tiling` has the table of DeMo's tiles, `packing` the bytes
of a message, and `runs` the indices that rearrange a vector. `bases` and `randomness` give what all
replicas must compute alike.

`portable.Kernels` is the protocol, and its implementation in plain torch for any device. The others
override what they do faster: `compiled` on a CPU, and `meta` in a dry run.
"""

import os
from functools import cache

import torch
from torch import Tensor

from detonation.core.checks import one_of
from detonation.kernels.meta import MetaKernels
from detonation.kernels.portable import Kernels

_PORTABLE, _META = Kernels(), MetaKernels()


def kernels_for(tensor: Tensor) -> Kernels:
    """The fastest that are installed, can serve this tensor, and are not switched off."""
    choice = os.environ.get("DETONATION_KERNEL", "compiled")
    one_of("DETONATION_KERNEL", choice, ("compiled", "torch"))
    if tensor.is_meta:
        return _META
    serves = tensor.is_cpu and tensor.dtype != torch.float64
    return _compiled() if serves and choice == "compiled" else _PORTABLE


@cache
def _compiled() -> Kernels:
    try:
        from detonation.kernels.compiled import NumbaKernels
    except ImportError:
        return _PORTABLE
    return NumbaKernels()
