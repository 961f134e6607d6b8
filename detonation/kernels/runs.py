"""Vectors that are made of runs, one for each tensor. No function makes an operation for each."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor


def packed_bytes(count: int, width: int) -> int:
    return -(-count * width // 8)


def index_bits(size: int) -> int:
    """The width of a field that can name any of `size` places."""
    return max(size - 1, 0).bit_length()


def starts(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(lengths[:-1])]


def joined(runs: Sequence[Tensor]) -> Tensor:
    """Along the last axis. One run is not copied."""
    return runs[0] if len(runs) == 1 else torch.cat(list(runs), dim=-1)


def refit(values: Tensor, lengths: Sequence[int], wanted: Sequence[int]) -> Tensor:
    """Cut each run along the last axis, or pad it with zeros, to its wanted length.

    >>> refit(torch.tensor([1, 2, 3]), [1, 2], [2, 1])
    tensor([1, 0, 2])
    """
    if list(lengths) == list(wanted):
        return values
    missing = max(new - old for old, new in zip(lengths, wanted, strict=True))
    zeros = values.new_zeros(*values.shape[:-1], max(missing, 0))
    pieces = []
    for run, new in zip(values.split_with_sizes(lengths, -1), wanted, strict=True):
        old = run.shape[-1]
        pieces += [run, zeros[..., : new - old]] if new > old else [run[..., :new]]
    return joined(pieces)


def for_each_entry(numbers: Sequence[int], lengths: Sequence[int], device: torch.device) -> Any:
    """Each run's number, as often as the run is long. For one run it stays a number.

    >>> for_each_entry([7, 9], [1, 2], torch.device("cpu"))
    tensor([7, 9, 9])
    """
    if len(numbers) == 1:
        return numbers[0]
    each, repeats = upload(np.array([numbers, lengths], np.int64), device)
    return each.repeat_interleave(repeats, output_size=sum(lengths))


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Without making the host wait for the device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    source = tensor.pin_memory() if device.type == "cuda" else tensor
    return torch.empty(source.shape, dtype=source.dtype, device=device).copy_(
        source, non_blocking=True
    )
