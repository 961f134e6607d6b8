"""Finds the gradients that hold a NaN or an infinity."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from detonation.core.layout import flatten, working_dtype

_QUICKER_JOINED = 2**12  # Elements. On a CPU, starting a norm takes as long as copying so many.


def not_finite(gradients: Sequence[Tensor | None]) -> list[int]:
    """Their positions. If there is none and no norm overflows, the host waits only once."""
    given = [gradient for gradient in gradients if gradient is not None]
    norms: list[Tensor] = []
    for dtype in {gradient.dtype for gradient in given}:
        alike = [gradient for gradient in given if gradient.dtype == dtype]
        if alike[0].is_cpu and (small := [g for g in alike if g.numel() < _QUICKER_JOINED]):
            alike = [g for g in alike if g.numel() >= _QUICKER_JOINED]
            alike.append(flatten([gradient.contiguous() for gradient in small]))
        norms += torch._foreach_norm(alike, dtype=working_dtype(dtype))
    if not norms or math.isfinite(torch.stack(norms).sum().item()):
        return []
    finite = iter(torch.stack([gradient.isfinite().all() for gradient in given]).tolist())
    return [n for n, gradient in enumerate(gradients) if gradient is not None and not next(finite)]
