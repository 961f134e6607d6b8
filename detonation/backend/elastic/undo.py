"""Takes back a step that not all members finished."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from detonation.core.engine import Engine


class Undo:
    """It holds one copy of the weights and the state, and uses that memory again at each step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._copies: list[Tensor] = []

    def mark(self, weights: Sequence[Tensor]) -> Callable[[], None]:
        """A function that returns the engine and these weights to the present."""
        go_back = self._engine.snapshot()

        def live() -> list[Tensor]:  # A first step replaces the states by views of its bundles'.
            return [*weights, *states_of(self._engine)]

        if self._copies:
            torch._foreach_copy_(self._copies, live())
        else:
            self._copies = [tensor.clone() for tensor in live()]

        def undo() -> None:
            if self._copies:
                torch._foreach_copy_(live(), self._copies)
            go_back()

        return undo


def states_of(engine: Engine) -> list[Tensor]:
    return [held for shard in engine.shards for held in shard.held.values()]
