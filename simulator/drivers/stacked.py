"""Local stages, run once for all virtual replicas on tensors with a leading axis of replicas.

Between exchanges, most steps of DiLoCo and its kin consist of such stages alone. The stage's code
is the one that real ranks run. It sees a shard that is larger, and otherwise no different.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from detonation import NoSync, Shard, Stage
from detonation.driver import Engine, Layout, StageRun, States, coalesce, in_full_precision


@dataclass(frozen=True)
class _StackLayout(Layout):
    """Each row is a tensor of its own, so a rule such as Muon never mixes replicas."""

    @cached_property
    def is_stack(self) -> bool:
        return True


class _LentStates(dict[str, Tensor]):
    """The states of one tensor on all ranks, each stacked when a stage first asks for it."""

    def __init__(self, stack: Tensor, shape: tuple[int, ...], ranks: list[list[Shard]]) -> None:
        self._stack, self._shape, self._ranks = stack, shape, ranks

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._stack.new_empty(self._shape)
        torch._foreach_copy_(*self._rows_and_originals(name))
        return self[name]

    def give_back(self) -> None:
        for name in self:
            rows, originals = self._rows_and_originals(name)
            torch._foreach_copy_(originals, rows)
        self.clear()

    def _rows_and_originals(self, name: str) -> tuple[list[Tensor], list[Tensor]]:
        wholes = zip(self[name].view_as(self._stack), self._ranks, strict=True)
        rows = [shard.layout.cut(whole) for whole, shards in wholes for shard in shards]
        return rows, [shard.held[name] for shards in self._ranks for shard in shards]


class StackedShards:
    """They stand in for the shards of all ranks, for as long as only local stages are due.

    `stacks` has each tensor with a row for each replica, and `engines[r]` lists replica r's
    engines. Until `give_back`, the engines' own copies of the states in use are out of date.
    """

    def __init__(self, stacks: Sequence[Tensor], engines: Sequence[Sequence[Engine]]) -> None:
        self._shards: list[Shard] = []
        self._states: list[_LentStates] = []
        stateless = NoSync(update="sign")
        for index, stack in enumerate(stacks):
            ranks = [[engine.shards[index] for engine in replica] for replica in engines]
            first = ranks[0][0]
            whole = first.layout.whole
            shape = (len(stack), *whole)
            if first.layout.is_stack:
                shape = (len(stack) * whole[0], *whole[1:])
            shard = Shard(index, _StackLayout(shape), stack.view(shape), stateless)
            shard.owner, shard.replicas = first.owner, len(stack)
            shard.held = lent = _LentStates(stack, shape, ranks)
            shard.state = States(first.owner, lent, first.state)
            self._shards.append(shard)
            self._states.append(lent)

    def step(
        self,
        step: int,
        stages: Sequence[tuple[Stage, Sequence[int]]],
        gradients: Sequence[Tensor | None],
        rates: Sequence[tuple[float, float]],
    ) -> None:
        """Run each stage on its tensors. The gradients are finite, and stacked as the weights."""
        for shard, gradient, rate in zip(self._shards, gradients, rates, strict=True):
            given = shard.zeros() if gradient is None else gradient.reshape(shard.shape)
            shard.given_gradient = given
            shard.lr, shard.weight_decay = rate
        with in_full_precision(self._shards[0].device):
            for stage, tensors in stages:
                for index in tensors:
                    run = StageRun(stage, self._shards[index], step)
                    # It asks only for whole matrices, and those are all here.
                    while run.asked is not None:
                        for _ in coalesce([run]):
                            run.refuse("sends a message, which a local stage must not")
        for shard in self._shards:
            shard.given_gradient = None

    def give_back(self) -> None:
        for states in self._states:
            states.give_back()
