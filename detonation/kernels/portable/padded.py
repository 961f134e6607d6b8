"""DeMo's transforms on blocks of many sizes at once, gathered into a stack of one size.

A block is padded by repeating its last row and column. The bases are padded with zeros, so the
repeats count for nothing when they are read, and add zero when they are written.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from detonation.core.layout import slab_size
from detonation.kernels.bases import Basis
from detonation.kernels.kept import Kept
from detonation.kernels.portable import slabs
from detonation.kernels.runs import upload
from detonation.kernels.tiling import Tiling

MOST_PADDING = 1.5


def encode(
    tiling: Tiling,
    basis: Basis,
    g: Tensor,
    held: Tensor,
    beta: float,
    alpha: float,
    largest: Callable[[Tensor, int], Tensor],
) -> tuple[Tensor, Tensor]:
    held = held.view(-1).mul_(beta)
    indices = g.new_empty(tiling.kept + 1, dtype=torch.int32)  # The last takes what pads.
    for stack in _stacks(tiling, g.device):
        elements, coefficients = stack.places()
        held.index_add_(0, coefficients, stack.transform(basis, g.view(-1), elements).view(-1))
        del elements, coefficients
        chosen = largest(stack.rows(held), stack.keep)
        stack.write(chosen, indices)
    places = tiling.places(indices[:-1])
    values = held.index_select(0, places)
    held[places] = values * (1 - alpha)
    return indices[:-1], values


def decode(kept: Kept) -> Tensor:
    tiling, basis, indices, values, by_senders = kept
    average = slabs.average(tiling.places(indices), values, tiling.size, by_senders)
    out = torch.zeros_like(average)
    for stack in _stacks(tiling, values.device):
        elements, coefficients = stack.places()
        out.index_add_(
            0, elements, stack.transform(basis, average, coefficients, back=True).view(-1)
        )
    return out


@dataclass(frozen=True)
class _Stack:
    """Its tensors have the shape (blocks, 1, 1), and are named as in `Tiling.blocks`."""

    heights: tuple[int, ...]  # Those that occur, rising.
    widths: tuple[int, ...]
    keep: int  # The most of any block.
    keeps_differ: bool
    counting: Tensor  # 0, 1, 2, ...
    corner: Tensor
    columns: Tensor
    width: Tensor
    held: Tensor
    sent: Tensor
    kept: Tensor
    last_row: Tensor
    last_column: Tensor
    last: Tensor
    which_height: Tensor
    which_width: Tensor

    def places(self) -> tuple[Tensor, Tensor]:
        """The flat indices of the padded blocks' elements, and of their coefficients."""
        rows = self.counting[: self.heights[-1], None].minimum(self.last_row)
        columns = self.counting[: self.widths[-1]].minimum(self.last_column)
        elements = self.corner.addcmul(rows, self.columns) + columns
        return elements.view(-1), (self.held.addcmul(rows, self.width) + columns).view(-1)

    def transform(self, basis: Basis, source: Tensor, places: Tensor, back: bool = False) -> Tensor:
        def matrices(sizes: tuple[int, ...], which: Tensor) -> Tensor:
            stacked = basis.matrices(sizes, source)
            stacked = stacked.index_select(0, which.view(-1)) if len(sizes) > 1 else stacked[0]
            return stacked.mT if back else stacked

        x = source.index_select(0, places).view(-1, self.heights[-1], self.widths[-1])
        x = x @ matrices(self.widths, self.which_width).mT
        if self.heights == (1,):
            return x
        return matrices(self.heights, self.which_height).expand(len(x), -1, -1).bmm(x)

    def rows(self, held: Tensor) -> Tensor:
        """Each block's coefficients and then zeros, which come last and so lose every tie."""
        inside = self.counting.minimum(self.last[:, 0])
        rows = held.index_select(0, inside.add_(self.held[:, 0]).view(-1)).view(inside.shape)
        return rows.masked_fill_(self.counting > self.last[:, 0], 0)

    def write(self, chosen: Tensor, indices: Tensor) -> None:
        if not self.keeps_differ and chosen.numel() == len(indices) - 1:  # It has every block.
            indices[:-1] = chosen.flatten()
            return
        slots = self.sent[:, 0] + self.counting[: self.keep]
        if self.keeps_differ:
            chosen = chosen.sort().values
            slots.masked_fill_(self.counting[: self.keep] >= self.kept[:, 0], len(indices) - 1)
        indices[slots] = chosen.int()


@lru_cache(maxsize=256)
def _stacks(tiling: Tiling, device: torch.device) -> list[_Stack]:
    """Sizes share a stack for as long as padding adds little."""
    sizes, members = np.unique(tiling.blocks[:, 2:4], axis=0, return_inverse=True)
    counts, slack = np.bincount(members), slab_size(device) // 8
    groups: list[list[int]] = []
    for size in np.argsort(-sizes.prod(axis=1), kind="stable"):
        group = [*groups[-1], size] if groups else []
        if group and _room(sizes[group]) * counts[group].sum() <= max(
            MOST_PADDING * sizes[group].prod(axis=1) @ counts[group], slack
        ):
            groups[-1] = group
        else:
            groups.append([size])
    return [_stack(tiling.blocks[np.isin(members, group)], device) for group in groups]


def _room(sizes: np.ndarray) -> int:
    """For each block: the elements of its padded form, or of its own basis if that is larger."""
    height, width = sides = sizes.max(axis=0)
    return int(max([height * width, *sides[sizes.min(axis=0) < sides] ** 2]))


def _stack(blocks: np.ndarray, device: torch.device) -> _Stack:
    corner, columns, height, width, held, sent, kept = blocks.T
    heights, which_height = np.unique(height, return_inverse=True)
    widths, which_width = np.unique(width, return_inverse=True)
    fields = [corner, columns, width, held, sent, kept, height - 1, width - 1, height * width - 1]
    return _Stack(
        tuple(heights.tolist()),
        tuple(widths.tolist()),
        int(kept.max()),
        bool(kept.min() < kept.max()),
        torch.arange(int(heights[-1] * widths[-1]), dtype=torch.int32, device=device),
        *upload(np.array([*fields, which_height, which_width], np.int32), device)[..., None, None],
    )
