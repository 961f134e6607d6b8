"""Turns ranks that were built differently into an error on every rank, and not into a hang."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist


def require_agreement(facts: Mapping[str, str], groups: Sequence[dist.ProcessGroup | None]) -> None:
    """Raise on all ranks of the mesh whose axes are `groups`, unless all state the same facts."""
    digest = hashlib.sha256(repr(list(facts.items())).encode()).digest()
    if len(set(_gather(digest, groups).values())) == 1:
        return
    (first_rank, first), *others = sorted(_gather(dict(facts), groups).items())
    for rank, other in others:
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"ranks disagree on {name}: rank {first_rank} has {first.get(name, 'none')}"
                    f" and rank {rank} has {other.get(name, 'none')}"
                )
    raise ValueError("ranks list the same parameters in different orders")


def _gather(value: Any, groups: Sequence[dist.ProcessGroup | None]) -> dict[int, Any]:
    by_rank = {dist.get_rank() if dist.is_initialized() else 0: value}
    for group in groups:
        if group is not None and group.size() > 1:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, by_rank, group=group)
            by_rank = {rank: value for part in parts for rank, value in part.items()}
    return by_rank
