"""The forward and backward passes of a step: for one replica after another, or many at once.

On a small model most of a pass is overhead, which `torch.func.vmap` pays once for many replicas.
"""

import io
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import default_collate

from simulator.training.replicas import Gradients, Replicas

Loss = Callable[[Any, Any], Tensor]
Batches = list[list[Any]]  # The micro-batches of each of a replica's ranks.


class Group(NamedTuple):
    """The mean losses of some replicas, and their gradients with a row for each of them."""

    losses: list[float]
    gradients: Gradients


class Passes:
    """It takes the replicas' gradients, up to `at_once` of them in one pass.

    If `required`, a model that `vmap` cannot take is refused. Otherwise the replicas take turns
    unless `vmap` would change nothing but rounding, which the first pass shows.
    """

    def __init__(self, replicas: Replicas, loss: Loss, at_once: int, required: bool) -> None:
        self._replicas, self._loss = replicas, loss
        self.at_once, self._required = at_once, required
        self._is_untried = at_once > 1 and not required
        # Once it has freed a large block, glibc's allocator keeps smaller ones for reuse. Otherwise
        # the system would clear fresh pages for every step's activations.
        torch.empty(31 * 2**20, dtype=torch.uint8)

    def groups(self, batches_of: Callable[[int], Batches]) -> Iterator[Group]:
        """The results of all replicas, in order."""
        first, count = 0, len(self._replicas.weights)
        while first < count:
            size = 1 if self._is_untried else self.at_once
            batches = [batches_of(replica) for replica in range(first, min(first + size, count))]
            if self._is_untried:
                yield self._on_trial(first, batches[0])
            elif together := self._together_if_possible(first, batches):
                yield together
            else:
                yield from map(self._alone, range(first, count), batches)
            first += len(batches)

    @torch.enable_grad()
    def _alone(self, replica: int, batches: Batches) -> Group:
        loss, gradients = self._replicas.gradient(replica, batches, self._loss)
        return Group([loss], [None if each is None else each[None] for each in gradients])

    def _on_trial(self, replica: int, batches: Batches) -> Group:
        """A plain pass. If it leaves any trace, one pass could not stand for several."""
        self._replicas.play(replica)
        before = _traces(self._replicas.model, self._loss)
        group = self._alone(replica, batches)
        self._replicas.play(replica)
        if before is None or before != _traces(self._replicas.model, self._loss):
            self.at_once = 1
        self._is_untried = False
        return group

    def _together_if_possible(self, first: int, batches: list[Batches]) -> Group | None:
        if len(batches) == 1 and not self._required:
            return None
        try:
            return self._together(first, batches)
        except Exception as error:
            if self._required:
                raise ValueError(
                    "vmap=True needs batches of tensors with equal shapes, and a model and loss "
                    f"that torch.func.vmap accepts; train without it. The cause: {error}"
                ) from error
        self.at_once = 1  # If the model itself is at fault, a plain pass raises the error again.
        return None

    @torch.enable_grad()
    def _together(self, first: int, batches: list[Batches]) -> Group:
        stacks, count = self._replicas.stacks, len(batches)
        weights = [stack[first : first + count].requires_grad_() for stack in stacks]
        micro_batches = list(zip(*(chain(*ranks) for ranks in batches), strict=True))
        one_pass = vmap(self._loss_at, randomness="different" if self._required else "error")
        total = stacks[0].new_zeros(count, dtype=torch.float64)
        # The CPU's fused attention has no rule for vmap, which would run it in a loop.
        attention = sdpa_kernel(SDPBackend.MATH) if total.is_cpu else nullcontext()
        with attention, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # Of such a loop.
            for batch in micro_batches:
                losses = one_pass(default_collate(list(batch)), *weights)
                if losses.requires_grad:
                    losses.backward(torch.full_like(losses, 1 / len(micro_batches)))
                total += losses.detach()
        gradients = [None if w.grad is None else w.grad.to_dense() for w in weights]
        return Group((total / len(micro_batches)).tolist(), gradients)

    def _loss_at(self, batch: Any, *weights: Tensor) -> Tensor:
        with self._replicas.holding(weights) as model:
            return self._loss(model, batch).reshape(())


class _Outline(cloudpickle.Pickler):
    """It pickles an array as its identity, and a tensor with the count of writes to it too."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), value._version
        return id(value) if isinstance(value, np.ndarray) else None


def _traces(*objects: object) -> bytes | None:
    """All that a pass might change: these objects, what their functions close over, and the
    random generators. It is None if they cannot be looked into."""
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    generators = [torch.get_rng_state(), *gpus]
    states = pickle.dumps([[state.numpy() for state in generators], np.random.get_state()])
    written = io.BytesIO()
    try:
        _Outline(written).dump((objects, states, random.getstate()))
    except Exception:  # Anything may refuse to be pickled, in its own way.
        return None
    return written.getvalue()
