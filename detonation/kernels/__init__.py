"""Arithmetic that schemes and wires share. Each compiled kernel has a twin in plain torch."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

SIDE = 64  # Of the tiles that the kernels transform: DeMo's default.

_CHOICES = ("compiled", "torch")


def kernels_for(tensor: Tensor) -> ModuleType | None:
    """The kernels, if they are installed, can serve this tensor, and are not switched off."""
    choice = os.environ.get("DETONATION_KERNEL", "compiled")
    if choice not in _CHOICES:
        raise ValueError(f"DETONATION_KERNEL must be one of {', '.join(_CHOICES)}, not {choice!r}")
    serves = tensor.is_cpu and tensor.element_size() <= 4
    return _load() if serves and choice == "compiled" else None


@cache
def _load() -> ModuleType | None:
    try:
        return import_module(f"{__name__}.compiled")
    except ImportError:
        return None
