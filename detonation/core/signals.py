"""The forms in which a rule's input may come, so that no dense one is built needlessly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import Tensor

from detonation.core.shard import Shard


class Patch(NamedTuple):
    """Part of a tensor's values. `window` finds that part in any tensor of the shard's shape."""

    window: Callable[[Tensor], Tensor]
    values: Tensor


class Sparse(NamedTuple):
    """Values at distinct flat indices, and zero elsewhere."""

    indices: Tensor
    values: Tensor


@dataclass
class Shared:
    """Values that every virtual rank is given, and the direction that they have without state."""

    values: Tensor
    directions: list[Tensor] | None = None


# A shard-shaped input to a rule. A list has a tensor for each part of a bundle. Patches cover
# the shard, and are computed as they are used.
Signal: TypeAlias = Tensor | list[Tensor] | Sparse | Shared | Iterator[Patch]


def decoded(decode: Callable[[], Signal], shard: Shard) -> Signal:
    """A signal that is the same on every replica, so that virtual ranks compute it once."""
    if shard.memo is None:
        return shard.compute(decode, like=shard.shape)
    return shard.compute(lambda: Shared(to_dense(decode(), shard)), once="decoded")


def to_parts(signal: Signal, shard: Shard) -> list[Tensor]:
    return signal if isinstance(signal, list) else shard.split(to_dense(signal, shard))


def to_dense(signal: Signal, shard: Shard) -> Tensor:
    if isinstance(signal, Tensor):
        return signal
    if isinstance(signal, Shared):
        return signal.values
    if isinstance(signal, list):
        return shard.flatten(signal)

    def spread() -> Tensor:
        dense = shard.zeros()
        if isinstance(signal, Sparse):
            dense.view(-1).index_copy_(0, signal.indices, signal.values)
        else:
            for window, values in signal:
                window(dense).copy_(values)
        return dense

    return shard.compute(spread, like=shard.shape)


def to_patches(signal: Signal, shard: Shard) -> Iterator[Patch]:
    if not isinstance(signal, Tensor | list | Sparse | Shared):
        return signal
    dense, size = to_dense(signal, shard), shard.slab
    if dense.numel() <= size:
        return iter([Patch(lambda tensor: tensor, dense)])
    windows = (_run_of(start, start + size) for start in range(0, dense.numel(), size))
    return (Patch(window, window(dense)) for window in windows)


def _run_of(start: int, stop: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.view(-1)[start:stop]
