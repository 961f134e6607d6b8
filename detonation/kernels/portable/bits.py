"""Fields of a few bits each, to and from the bytes of a message.

Fields of one width are regrouped together. A *group* is the fewest of them that fill whole bytes,
so each tensor's fields are first padded to whole groups.
"""

import math
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from detonation.kernels.packing import Packing
from detonation.kernels.runs import Runs, starts, upload


def pack(packing: Packing, fields: Tensor, tails: Tensor) -> Tensor:
    layout = _Layout(packing, fields.device)
    padded = layout.fields.spread(fields, sum(layout.field_counts))
    runs = zip(padded.split_with_sizes(layout.field_counts, -1), layout.widths, strict=True)
    heads = [_regroup(run, width, 8, torch.uint8) for run, width in runs if width]
    return layout.message.read(torch.cat([*heads, tails], dim=-1))


def unpack(packing: Packing, messages: Tensor) -> tuple[Tensor, Tensor]:
    layout = _Layout(packing, messages.device)
    padded = layout.message.spread(messages, sum(layout.byte_counts))
    *heads, tails = padded.split_with_sizes(layout.byte_counts, -1)
    runs = [
        _regroup(head, 8, width, torch.int32) if width else head.new_zeros(len(head), n).int()
        for head, width, n in zip(heads, layout.widths, layout.field_counts, strict=True)
    ]
    fields = layout.fields.read(runs[0] if len(runs) == 1 else torch.cat(runs, dim=-1))
    return fields, tails.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=1024)
class _Layout:
    """Where each tensor's fields and bytes lie once they are padded and sorted by width."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        counts, widths, tails = packing.table.T
        padded = counts + -counts % (8 // np.gcd(widths, 8))
        order = widths.argsort(kind="stable")
        field_starts, byte_starts = np.empty_like(counts), np.empty_like(counts)
        field_starts[order] = starts(padded[order])
        byte_starts[order] = starts((padded * widths // 8)[order])
        self.widths = sorted(set(packing.widths))
        self.field_counts = [int(padded[widths == width].sum()) for width in self.widths]
        heads = [n * width // 8 for n, width in zip(self.field_counts, self.widths, strict=True)]
        self.byte_counts = [*heads, sum(packing.tails)]
        self.fields = Runs(field_starts, counts, device)
        firsts = np.column_stack([byte_starts, sum(heads) + np.array(starts(tails))])
        self.message = Runs(firsts.ravel(), np.column_stack([packing.heads, tails]).ravel(), device)


def _regroup(fields: Tensor, old: int, new: int, dtype: torch.dtype) -> Tensor:
    """Read whole groups of `old`-bit fields as fields of `new` bits."""
    sources, up, down = _recipe(old, new, fields.device)
    group = new // math.gcd(old, new)
    groups = fields.unflatten(-1, (fields.shape[-1] // group, group))
    words = (groups[..., sources] << up).sum(-1, dtype=up.dtype)
    words >>= down
    return (words if dtype == torch.uint8 else words.bitwise_and_(2**new - 1)).to(dtype).flatten(-2)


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
