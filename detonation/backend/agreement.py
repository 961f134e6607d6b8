"""Turns ranks that were built differently into an error on every rank, and not into a hang."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

import torch.distributed as dist

Value = TypeVar("Value")

# The groups along the axes of a mesh. None stands for an axis of one rank.
Axes: TypeAlias = Sequence[dist.ProcessGroup | None]
_Failure: TypeAlias = tuple[type[Exception], str]
_PORTABLE_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    OSError,
    ValueError,
    RuntimeError,
    Exception,
)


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
    by_rank = {own_rank(): value}
    for group in real_axes(axes):
        parts: list[dict[int, Value]] = [{}] * group.size()
        dist.all_gather_object(parts, by_rank, group=group)
        by_rank = {rank: value for part in parts for rank, value in part.items()}
    return dict(sorted(by_rank.items()))


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def real_axes(axes: Axes) -> list[dist.ProcessGroup]:
    """Those that have more than one rank."""
    return [group for group in axes if group is not None and group.size() > 1]


def together(work: Callable[[], Value], axes: Axes) -> Value:
    """`work()`, which makes no collective. If it fails on any rank, every rank raises."""
    try:
        result = work()
    except Exception as error:
        kind = next(k for k in type(error).__mro__ if k in _PORTABLE_ERRORS)
        gather((kind, str(error)), axes)
        raise
    for rank, failure in gather(cast(_Failure | None, None), axes).items():
        if failure:
            raise failure[0](f"on rank {rank}: {failure[1]}")
    return result
