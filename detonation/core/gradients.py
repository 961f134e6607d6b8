"""Finds the gradients that hold a NaN or an infinity."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from detonation.core.layout import working_dtype


def not_finite(gradients: Sequence[Tensor | None]) -> list[int]:
    """Their positions. If there is none and no norm overflows, the host waits only once."""
    given = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}
    norms: list[Tensor] = []
    for dtype in {gradient.dtype for gradient in given.values()}:
        alike = [gradient for gradient in given.values() if gradient.dtype == dtype]
        if alike[0].is_cpu:  # There a sum is quicker, and shows the same.
            norms += [gradient.sum() for gradient in alike]
        else:
            norms += torch._foreach_norm(alike, dtype=working_dtype(dtype))
    if not norms or math.isfinite(torch.stack(norms).sum().item()):
        return []
    finite = torch.stack([gradient.isfinite().all() for gradient in given.values()]).tolist()
    return [n for n, is_finite in zip(given, finite, strict=True) if not is_finite]
