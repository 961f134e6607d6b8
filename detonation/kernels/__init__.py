"""Arithmetic that schemes and wires share, on many tensors at once.

`portable.Kernels` is the protocol, and its implementation in plain torch for any device. The
compiled kernels for the CPU override what they do faster.
"""

import os
from functools import cache

import torch
from torch import Tensor

from detonation.core.checks import one_of
from detonation.kernels.portable import Kernels

_PORTABLE = Kernels()


def kernels_for(tensor: Tensor) -> Kernels:
    """The fastest that are installed, can serve this tensor, and are not switched off."""
    choice = os.environ.get("DETONATION_KERNEL", "compiled")
    one_of("DETONATION_KERNEL", choice, ("compiled", "torch"))
    serves = tensor.is_cpu and tensor.dtype != torch.float64
    return _compiled() if serves and choice == "compiled" else _PORTABLE


@cache
def _compiled() -> Kernels:
    try:
        from detonation.kernels.compiled import NumbaKernels
    except ImportError:
        return _PORTABLE
    return NumbaKernels()
