"""Fits saved state to another mesh: rows are dealt anew, and newcomers take the mean."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detonation.backend.checkpoint.contents import Contents, LiveRun
from detonation.backend.checkpoint.folder import Manifest
from detonation.backend.checkpoint.parts import PartReader
from detonation.engine import new_shard
from detonation.shard import Layout


def assign_replicas(available: Sequence[int], replicas: int) -> list[list[int]]:
    """For each replica, the saved ones whose mean it starts from.

    It goes on as the saved replica of its own number, or else as a spare one, or is a newcomer.

    >>> assign_replicas([0, 2], 2), assign_replicas([0, 1], 3)
    ([[0], [2]], [[0], [1], [0, 1]])
    """
    spare = [saved for saved in available if saved >= replicas]
    return [
        [replica] if replica in available else [spare.pop(0)] if spare else list(available)
        for replica in range(replicas)
    ]


def shards_to_read(manifest: Manifest, run: LiveRun) -> list[int]:
    """The saved shards that hold any of this rank's rows, after the one that it succeeds."""
    wanted = [run.shard % manifest.shards]
    for name, layout in run.layouts().items():
        wanted += [shard for shard, _ in _sources(name, layout, manifest, wanted[0])]
    return list(dict.fromkeys(wanted))


def read_replica(parts: Mapping[int, PartReader], manifest: Manifest, run: LiveRun) -> Contents:
    """This rank's share of one saved replica, whose parts are given by shard."""
    predecessor = run.shard % manifest.shards
    contents = Contents({}, {}, parts[predecessor].objects())
    for name, layout in run.layouts().items():
        sources = _sources(name, layout, manifest, predecessor)
        if [saved for _, saved in sources] == [layout]:
            value, state = parts[sources[0][0]].tensor(name)
        else:
            pieces = ((saved, *parts[shard].tensor(name)) for shard, saved in sources)
            value, state = _reshard(pieces, name, layout, run)
        contents.values[name], contents.states[name] = value, state
    return contents


class RunningMean:
    """Exact where the replicas are equal, so that a newcomer agrees with the others bit for bit.

    Integers and pickled objects are the first replica's.
    """

    def __init__(self) -> None:
        self._first: Contents | None = None
        self._differences: dict[tuple[str, ...], Tensor] = {}
        self._count = 0

    def add(self, contents: Contents) -> None:
        self._first, self._count = self._first or contents, self._count + 1
        own = _flat(contents)
        for key, first in _flat(self._first).items():
            if first.is_floating_point() and not torch.equal(own[key], first):
                difference = (own[key].double() - first).where(own[key] != first, 0)
                self._differences[key] = difference + self._differences.get(key, 0)

    def result(self) -> Contents:
        assert self._first is not None
        tensors = _flat(self._first)
        while self._differences:
            key, total = self._differences.popitem()
            tensors[key].copy_(tensors[key] + total / self._count)
        return self._first


def _flat(contents: Contents) -> dict[tuple[str, ...], Tensor]:
    flat: dict[tuple[str, ...], Tensor] = {(n,): value for n, value in contents.values.items()}
    for name, state in contents.states.items():
        flat |= {(name, entry): value for entry, value in state.items()}
    return flat


def _sources(
    name: str, layout: Layout, manifest: Manifest, predecessor: int
) -> list[tuple[int, Layout]]:
    """The saved shards that a tensor is read from, each with its layout."""
    if name not in manifest.sharded:
        return [(predecessor, Layout(layout.whole))]
    if layout.shards == manifest.shards:
        return [(layout.shard, layout)]
    saved = [Layout(layout.whole, shard, manifest.shards) for shard in range(manifest.shards)]
    return [(old.shard, old) for old in saved if _common_rows(old, layout)]


def _reshard(
    pieces: Iterator[tuple[Layout, Tensor, dict[str, Tensor]]],
    name: str,
    layout: Layout,
    run: LiveRun,
) -> tuple[Tensor, dict[str, Tensor]]:
    """State that is shaped like its shard moves with the rows. Other state, such as PowerSGD's
    factor, comes from an overlapping shard that has it in the same shape, or starts afresh."""
    value = torch.zeros(layout.shape, dtype=run.tensors[name].dtype, device="cpu")
    if name not in run.trained:
        for old, old_value, _ in pieces:
            _copy_rows(value, layout, old_value, old)
        return value, {}

    index, scheme = run.trained[name]
    shard = new_shard(index, layout, run.replicas, value, scheme)
    exported = {entry: held.clone() for entry, held in scheme.export_state(shard).items()}
    for old, old_value, old_state in pieces:
        _copy_rows(value, layout, old_value, old)
        old_weight = old_value.to(shard.weight.dtype)
        old_shard = replace(shard, layout=old, weight=old_weight, state=old_state)
        for entry, saved in scheme.export_state(old_shard).items():
            if (target := exported.get(entry)) is None:
                continue
            if (saved.shape, target.shape) == (old.shape, layout.shape):
                _copy_rows(target, layout, saved, old)
            elif saved.shape == target.shape:
                target.copy_(saved)
    scheme.import_state(shard, exported)
    return value, shard.state


def _common_rows(one: Layout, other: Layout) -> range:
    return range(max(one.rows.start, other.rows.start), min(one.rows.stop, other.rows.stop))


def _copy_rows(target: Tensor, layout: Layout, source: Tensor, old: Layout) -> None:
    if rows := _common_rows(old, layout):
        moved = source.narrow(0, rows.start - old.rows.start, len(rows))
        target.narrow(0, rows.start - layout.rows.start, len(rows)).copy_(moved)
