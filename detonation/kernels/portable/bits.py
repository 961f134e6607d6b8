"""Fields of a few bits each, to and from bytes."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from detonation.kernels.runs import joined, packed_bytes, refit, upload


def pack(fields: Tensor, counts: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
    runs = list(fields.split_with_sizes(counts))
    for width, members in _by_width(widths).items():
        sizes = [packed_bytes(counts[n], width) for n in members]
        packed = _regroup([runs[n] for n in members], width, 8, sizes, torch.uint8)
        for n, run in zip(members, packed.split_with_sizes(sizes), strict=True):
            runs[n] = run
    return runs


def unpack(packed: Sequence[Tensor], counts: Sequence[int], widths: Sequence[int]) -> Tensor:
    runs, by_width = list(packed), _by_width(widths)
    for width, members in by_width.items():
        sizes = [counts[n] for n in members]
        fields = _regroup([runs[n] for n in members], 8, width, sizes, torch.int32)
        if len(by_width) == 1:
            return fields
        for n, run in zip(members, fields.split_with_sizes(sizes, -1), strict=True):
            runs[n] = run
    return joined(runs)


def _by_width(widths: Sequence[int]) -> dict[int, list[int]]:
    return {width: [n for n, own in enumerate(widths) if own == width] for width in set(widths)}


def _regroup(
    runs: list[Tensor], old: int, new: int, wanted: list[int], dtype: torch.dtype
) -> Tensor:
    """Read each run of `old`-bit fields as `wanted` fields of `new` bits."""
    rows, lengths = runs[0].shape[:-1], [run.shape[-1] for run in runs]
    if not sum(lengths) * old * new or runs[0].is_meta:
        return runs[0].new_zeros(*rows, sum(wanted), dtype=dtype)
    # A group is the fewest bits that hold whole fields of both widths.
    takes, gives = new // math.gcd(old, new), old // math.gcd(old, new)
    groups = [-(-length // takes) for length in lengths]
    fields = refit(joined(runs), lengths, [count * takes for count in groups])
    sources, up, down = _recipe(old, new, fields.device)
    words = (fields.reshape(-1, takes)[:, sources] << up).sum(-1, dtype=up.dtype)
    words >>= down
    words = (words if dtype == torch.uint8 else words.bitwise_and_(2**new - 1)).to(dtype)
    return refit(words.view(*rows, -1), [count * gives for count in groups], wanted)


@cache
def _recipe(old: int, new: int, device: torch.device) -> tuple[Tensor, ...]:
    """For each new field of a group: the old ones that it spans, their places in a word, and its
    own place there."""
    bits = math.lcm(old, new)
    first, down = np.divmod(np.arange(0, bits, new), old)
    spanned = np.arange(-(-(down.max() + new) // old))
    kind = np.int32 if len(spanned) * old < 32 else np.int64
    sources = np.minimum(first[:, None] + spanned, bits // old - 1)
    return tuple(upload(part.astype(kind), device) for part in (sources, spanned * old, down))
