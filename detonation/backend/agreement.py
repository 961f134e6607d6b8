"""Turns ranks that were built differently into an error on every rank, and not into a hang."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")

# The groups along the axes of a mesh. None stands for an axis of one rank.
Axes: TypeAlias = Sequence[dist.ProcessGroup | None]


def require_agreement(facts: Mapping[str, str], axes: Axes) -> None:
    """Raise on all ranks of the mesh, unless all state the same facts."""
    digest = hashlib.sha256(repr(list(facts.items())).encode()).digest()
    if len(set(gather(digest, axes).values())) == 1:
        return
    (first_rank, first), *others = gather(dict(facts), axes).items()
    for rank, other in others:
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"ranks disagree on {name}: rank {first_rank} has {first.get(name, 'none')}"
                    f" and rank {rank} has {other.get(name, 'none')}"
                )
    raise ValueError("ranks list the same parameters in different orders")


def gather(value: Value, axes: Axes) -> dict[int, Value]:
    """Every rank's value, in order of rank."""
    by_rank = {dist.get_rank() if dist.is_initialized() else 0: value}
    for group in real_axes(axes):
        parts: list[dict[int, Value]] = [{}] * group.size()
        dist.all_gather_object(parts, by_rank, group=group)
        by_rank = {rank: value for part in parts for rank, value in part.items()}
    return dict(sorted(by_rank.items()))


def real_axes(axes: Axes) -> list[dist.ProcessGroup]:
    """Those that have more than one rank."""
    return [group for group in axes if group is not None and group.size() > 1]
