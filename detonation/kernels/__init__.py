"""Arithmetic that schemes and wires share, on many tensors at once.

`portable.Kernels` is the protocol, and its implementation in plain torch for any device. The
compiled kernels, Numba's for the CPU and Triton's for CUDA, override what they do faster.
"""

import os
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from detonation.core.checks import one_of
from detonation.kernels.portable import Kernels

_PORTABLE = Kernels()
_COMPILED = {"cpu": "compiled", "cuda": "cuda"}


def kernels_for(tensor: Tensor) -> Kernels:
    """The fastest that are installed, can serve this tensor, and are not switched off."""
    choice = os.environ.get("DETONATION_KERNEL", "compiled")
    one_of("DETONATION_KERNEL", choice, ("compiled", "torch"))
    is_plain = choice == "torch" or tensor.dtype == torch.float64
    return _PORTABLE if is_plain else _compiled_for(tensor.device)


@cache
def _compiled_for(device: torch.device) -> Kernels:
    if device.type not in _COMPILED:
        return _PORTABLE
    try:
        return import_module(f"{__name__}.{_COMPILED[device.type]}").load(device) or _PORTABLE
    except ImportError:
        return _PORTABLE
