"""Keeps the settings that speed up a model's passes out of the optimizer's arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def in_full_precision(device: torch.device) -> Iterator[None]:
    """With autocast, TF32 or its like on a CPU, a transform would keep only three digits."""
    library: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    matmul = library.matmul
    chosen = matmul.fp32_precision
    casts = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    is_coarse = chosen not in ("none", "ieee")
    if is_coarse:
        matmul.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False) if casts else nullcontext():
            yield
    finally:
        if is_coarse:
            matmul.fp32_precision = "none"  # If it followed torch's general setting, it still does.
            if matmul.fp32_precision != chosen:
                matmul.fp32_precision = chosen
