"""Small tensors that a stage works on as one, so that operations grow with bytes, not tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detonation.core.layout import Layout
from detonation.core.shard import Shard
from detonation.core.state import States, describe


class Bundle(Shard):
    """Several shards, one after another, as a flat one. Its parts' states are views of its own.

    Weights and gradients belong to the model, so `weight` and `gradient` are copies. `lr` and
    `weight_decay` are vectors where they differ between the parts.
    """

    __slots__ = ("_parts",)

    def __init__(self, parts: Sequence[Shard]) -> None:
        first = parts[0]
        for alike in ("index", "dtype", "device", "owner", "slab", "memo", "residual"):
            setattr(self, alike, getattr(first, alike))
        self._parts, self.sizes = parts, [part.sizes[0] for part in parts]
        self.shape = (sum(self.sizes),)
        self.layout, self.weight_dtype = Layout(self.shape), first.weight_dtype
        self.own_weight = self.own_gradient = self.notes = None
        self.is_lent = True
        self.declared = {name: own for name, own in first.declared.items() if own.shape is None}
        self.held = {name: self.zeros() for name in self.declared}
        self.state = States(self.owner, self.held, self.held.keys() - {self.residual})
        self.refresh()

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """For `deepcopy`, less the slots that are properties here."""
        state: Any = super().__getstate__()
        return None, {n: own for n, own in state[1].items() if n not in ("lr", "weight_decay")}

    @property
    def parts(self) -> Sequence[Shard]:
        return self._parts

    @property
    def weight(self) -> Tensor:
        if self.own_weight is None:
            self.own_weight = self.flatten(self.weights)
        return self._lent(self.own_weight)

    @weight.setter
    def weight(self, values: Tensor) -> None:
        if getattr(values, "shape", None) != self.shape:
            raise ValueError(
                f"the weight under {self.owner} has shape {self.shape}, and is given"
                f" {describe(values)}"
            )
        if values is not self.own_weight:
            torch._foreach_copy_(self.weights, self.split(values))

    @property
    def gradient(self) -> Tensor:
        return self._widened(self.flatten([self._lent(p.own_gradient) for p in self._parts]))

    @property
    def weights(self) -> list[Tensor]:
        if self.own_weight is not None:
            return self.split(self.weight)
        return [self._lent(part.own_weight) for part in self._parts]

    @property
    def gradients(self) -> list[Tensor]:
        own = [self._lent(part.own_gradient) for part in self._parts]
        if all(g.dtype == self.dtype and g.is_contiguous() for g in own):
            return own
        return self.split(self.gradient)

    @property
    def lr(self) -> float | Tensor:  # type: ignore[override]
        return self._for_each_element([part.lr for part in self._parts])

    @property
    def weight_decay(self) -> float | Tensor:  # type: ignore[override]
        return self._for_each_element([part.weight_decay for part in self._parts])

    def split(self, values: Tensor) -> list[Tensor]:
        runs = zip(values.split_with_sizes(self.sizes), self._parts, strict=True)
        return [run.view(part.shape) if len(part.shape) > 1 else run for run, part in runs]

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.flatten() for part in parts])

    def put_back(self) -> None:
        if self.own_weight is not None:
            changed, self.own_weight = self.weights, None
            torch._foreach_copy_(self.weights, changed)

    def refresh(self) -> None:
        """Take in the states that are not views of its own: at first, and after a program has
        replaced some in the optimizer's `state`, as it does to offload them."""
        self.own_weight = None  # A step that raised may have left its copy.
        for name, flat in self.held.items():
            storage = flat.untyped_storage()
            if any(part.held[name].untyped_storage() is not storage for part in self._parts):
                for part, view in zip(self._parts, self.split(flat), strict=True):
                    part.held[name] = view.copy_(part.held[name])

    def _for_each_element(self, numbers: list[float]) -> float | Tensor:
        if len(set(numbers)) == 1:
            return numbers[0]
        each = torch.tensor(numbers, dtype=self.dtype).to(self.device, non_blocking=True)
        return self.flatten([one.expand(n) for one, n in zip(each, self.sizes, strict=True)])


def bundle(shards: Sequence[Shard], stages: Sequence[Sequence[Sequence[int]]]) -> list[Shard]:
    """Cover the shards with bundles, and with those that stay alone.

    `stages` has the buckets of each stage that takes bundles. Only tensors that follow one another
    in all of them are joined, so a bucket's bytes are the same however it is bundled.
    """
    before: list[dict[int, int | None]] = [{} for _ in shards]
    for stage, buckets in enumerate(stages):
        for bucket in buckets:
            for previous, index in zip([None, *bucket], bucket, strict=False):
                before[index][stage] = previous
    groups: dict[int, tuple[list[Shard], int]] = {}  # By its last tensor, each with its size.
    for shard, own in zip(shards, before, strict=True):
        previous, size = next(iter(own.values()), None), shard.sizes[0]
        group: list[Shard] = []
        if (
            previous in groups
            and own == dict.fromkeys(before[previous], previous)
            and _kind(shard) == _kind(shards[previous])
            and groups[previous][1] + size <= shard.slab
        ):
            group, filled = groups.pop(previous)
            size += filled
        group.append(shard)
        groups[shard.index] = group, size
    return [Bundle(group) if len(group) > 1 else group[0] for group, _ in groups.values()]


def _kind(shard: Shard) -> tuple[object, ...]:
    flat = [name for name, state in shard.declared.items() if state.shape is None]
    return shard.weight_dtype, shard.device, flat
