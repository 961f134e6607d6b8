"""One rank's part of one tensor: all that a scheme sees."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from detonation.core.layout import Layout, slab_size, working_dtype
from detonation.core.state import State, States, assign
from detonation.core.text import title

Result = TypeVar("Result")

MAX_ELEMENTS = 2**31 - 1
_TAKEN_NAMES = ("step", "x")  # By `state_dict`, and by the weights in the conformance kit.


class Owner(Protocol):
    def states(self, shard: "Shard") -> Mapping[str, State]: ...


class Shard:
    """Some rows of one tensor, on one rank. A stage of a scheme is called once for each.

    Attributes:
        weight: The rows' values, contiguous and in float32 or wider. Change it in place, or assign.
        gradient: Its mean gradient over this replica's ranks, which is finite. Only read it.
        state: The declared states, by name. Change them in place, or assign.
        shape: Of `weight`. It may have no rows.
        index: The tensor's number in the model.
        lr, weight_decay: The tensor's, at this step.
        replica, replicas: This replica's number, and how many take part in this step.
        age: How many times the running stage was due before this step.
        notes: None, unless a simulated run measures compression. A stage may then append a pair of
            tensors: what this replica would have sent in full, and the mean that arrived.

    >>> def descend(shard, step):
    ...     shard.weight -= shard.lr * shard.gradient
    >>> from detonation import Stage
    >>> Stage(descend).name
    'descend'
    """

    # A scheme that kept something on the shard would lose it in a checkpoint.
    __slots__ = (
        *("index", "layout", "shape", "dtype", "device", "owner", "declared", "held", "state"),
        *("lr", "weight_decay", "replica", "replicas", "age", "moment", "memo", "residual"),
        *("own_weight", "own_gradient", "notes", "slab", "weight_dtype", "is_lent", "sizes"),
    )
    lr: float
    weight_decay: float
    replica: int
    replicas: int
    age: int
    is_lent: bool  # Whether the scheme may use the weight and the gradient now.
    moment: Hashable  # Names the part of the step that is running, alike on every replica.

    def __init__(self, index: int, layout: Layout, weight: Tensor, scheme: Owner) -> None:
        if layout.largest_size > MAX_ELEMENTS and not weight.is_meta:
            raise ValueError(
                f"a shard of the {layout.whole} tensor has over {MAX_ELEMENTS:,} elements;"
                " use more shards"
            )
        self.index, self.layout, self.shape = index, layout, layout.shape
        self.dtype, self.device = working_dtype(weight.dtype), weight.device
        self.slab, self.weight_dtype = slab_size(self.device), weight.dtype
        self.owner, self.sizes, self.is_lent = title(scheme), [weight.numel()], True
        self.own_weight: Tensor | None = weight.to(self.dtype).contiguous()
        self.own_gradient: Tensor | None = None
        self.memo: dict[Hashable, Any] | None = None
        self.notes: list[tuple[Tensor, Tensor]] | None = None
        self.declared = self._checked(scheme.states(self))
        self.held: dict[str, Tensor] = {}
        self.state = States(self.owner, self.held, self.declared)
        # What 16-bit weights round away. Without it they would ignore small updates for good.
        self.residual = None
        if self.dtype != weight.dtype:
            self.residual = "weight.residual" if "residual" in self.declared else "residual"
            self.declared[self.residual] = State()
        self.held |= {name: self._started(state) for name, state in self.declared.items()}

    @property
    def weight(self) -> Tensor:
        return self._lent(self.own_weight)

    @weight.setter
    def weight(self, values: Tensor) -> None:
        assign(self.weight, values, f"the weight under {self.owner}")

    @property
    def gradient(self) -> Tensor:
        return self._widened(self._lent(self.own_gradient))

    @property
    def parts(self) -> Sequence["Shard"]:
        """The tensors' own shards. Only a bundle has several, and `sizes` has their elements."""
        return (self,)

    @property
    def weights(self) -> list[Tensor]:
        """Each part's, without the copy that a bundle's `weight` is."""
        return [self.weight]

    @property
    def gradients(self) -> list[Tensor]:
        return [self.gradient]

    def split(self, values: Tensor) -> list[Tensor]:
        """A view for each part, in its shape, of a tensor in this shard's shape."""
        return [values]

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """Undo `split`. The result is only to be read."""
        return parts[0]

    def put_back(self) -> None:
        """Called when a stage has no more use for the weight."""

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def compute(
        self,
        work: Callable[[], Result],
        like: tuple[int, ...] | None = None,
        dtype: torch.dtype | None = None,
        once: str | None = None,
    ) -> Result:
        """`work()`, marked as work that the simulator may spare itself.

        A dry run skips it, and gets a tensor of the shape `like` and the type `dtype`, or None.
        `once` names work that is the same on every replica, such as decoding. Virtual ranks then
        share one result, which must not be modified.
        """
        if once is None or self.memo is None:
            return work()
        key = (self.index, self.moment, once)
        if key not in self.memo:
            self.memo[key] = work()
        return self.memo[key]

    def awaited(self, exchange: Result, flops: float = 0.0) -> Result:
        """A generator for the scheme to `yield from`. A dry run checks that it does."""
        return exchange

    def join(self, weight: Tensor) -> None:
        """Make a newcomer of a shard that has been given the replicas' mean weight and states."""
        self.own_weight = weight.to(self.dtype)
        for name, state in self.declared.items():
            if state.newcomer == "start":
                self.held[name].copy_(self._started(state))

    def _started(self, state: State) -> Tensor:
        shape = self.shape if state.shape is None else state.shape
        start = state.start
        filling = start if isinstance(start, float) else 0.0
        held = torch.full(shape, filling, dtype=self.dtype, device=self.device)
        if start == "weights":
            self.compute(lambda: state.restore(held, self.weight))
        elif callable(start) and not held.is_meta:
            state.restore(held, start())
        return held

    def _checked(self, declared: Mapping[str, State]) -> dict[str, State]:
        if not isinstance(declared, Mapping):
            raise ValueError(f"{self.owner}.states must return a dict, not {declared!r}")
        for name, state in declared.items():
            if not re.fullmatch(r"[\w.]+", name) or name in (*_TAKEN_NAMES, "weight.residual"):
                raise ValueError(
                    f"{self.owner} cannot call a state {name!r}; use letters, digits and dots,"
                    f" and neither {' nor '.join(_TAKEN_NAMES)}"
                )
            if not isinstance(state, State):
                raise ValueError(f"{self.owner} must declare {name!r} as a detonation.State")
            rows = self.shape[:1]
            if state.reshard == "rows" and state.shape is not None and state.shape[:1] != rows:
                raise ValueError(f"{self.owner}'s {name!r} moves by rows, so it needs {rows[0]}")
        return dict(declared)

    def _widened(self, gradient: Tensor) -> Tensor:
        """On demand, or a step would hold a float32 copy of all 16-bit gradients."""
        return (gradient if gradient.dtype == self.dtype else gradient.to(self.dtype)).contiguous()

    def _lent(self, tensor: Tensor | None) -> Tensor:
        if tensor is None or not self.is_lent:
            raise ValueError(
                f"{self.owner} uses the weight or gradient outside a step. A delayed stage may be"
                " resumed at any time until it is due, so after its first yield it may only store"
                " its result in a state; apply that in another stage"
            )
        return tensor
