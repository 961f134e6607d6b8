"""Update rules. One set serves as DeMo's phi, as inner optimizer and as outer optimizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from detonation.options import Options, is_within
from detonation.text import resolve


class Rate(NamedTuple):
    lr: float
    weight_decay: float = 0.0

    def decay(self, x: Tensor) -> Tensor:
        return x.mul_(1 - self.lr * self.weight_decay) if self.weight_decay else x


@dataclass(frozen=True, kw_only=True)
class Rule(Options, ABC):
    """Turns a gradient-like input into a direction to descend along."""

    needs_whole_matrix: ClassVar[bool] = False

    @property
    def decays(self) -> dict[str, float]:
        """The rule's states, in order, each with the factor by which it fades in a step."""
        return {}

    @abstractmethod
    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor | None:
        """Advance `states` in place and return the direction, or None to stay put.

        This works element by element and leaves `g` unchanged. A state's age is the number of
        calls since it was zeroed.
        """

    def descend(
        self, x: Tensor, g: Tensor, states: Sequence[Tensor], ages: Sequence[int], rate: Rate
    ) -> None:
        """x = x - lr * (direction + weight_decay * x), in place."""
        if (direction := self.direction(g, states, ages)) is not None:
            rate.decay(x).sub_(direction, alpha=rate.lr)

    def on_whole_matrix(self, direction: Tensor) -> Tensor:
        """Finish the direction once it has been gathered, if the rule needs the whole matrix."""
        return direction


@dataclass(frozen=True, kw_only=True)
class Sign(Rule):
    """sign(g), with sign(0) = 0. On a momentum this is Signum (arXiv 1802.04434)."""

    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor:
        return g.sign()


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """m = momentum * m + g, as in `torch.optim.SGD`. Without momentum it holds no state."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        self._check_number("momentum", "[0, 1)")
        self._check_flag("nesterov")
        if self.nesterov and not self.momentum:
            self._refuse("momentum", "above 0 for nesterov")

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.momentum} if self.momentum else {}

    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor:
        return _heavy_ball(g, states[0], self.momentum, self.nesterov) if states else g


@dataclass(frozen=True, kw_only=True)
class TwoMoments(Rule):
    """A rule with running means of its input, m, and of its square, v."""

    betas: tuple[float, float]
    eps: float

    def __post_init__(self) -> None:
        pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        if not pair or not all(is_within(beta, "[0, 1)") for beta in self.betas):
            self._refuse("betas", "two numbers in [0, 1)")
        self._set("betas", tuple(map(float, self.betas)))
        self._check_number("eps", "[1e-30, inf)")  # Float32 must not round it to zero.

    @property
    def decays(self) -> dict[str, float]:
        return dict(zip("mv", self.betas, strict=True))

    def _track_square(self, g: Tensor, v: Tensor) -> None:
        v.mul_(self.betas[1]).addcmul_(g, g, value=1 - self.betas[1])


@dataclass(frozen=True, kw_only=True)
class AdamW(TwoMoments):
    """m / (sqrt(v) + eps), with the defaults of `torch.optim.AdamW` (arXiv 1711.05101)."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    bias_correction: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("bias_correction")

    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor:
        m, v = states
        m.lerp_(g, 1 - self.betas[0])
        self._track_square(g, v)
        gain, eps = self._corrected(ages)
        return m.div(v.sqrt().add_(eps)).mul_(gain)

    def descend(
        self, x: Tensor, g: Tensor, states: Sequence[Tensor], ages: Sequence[int], rate: Rate
    ) -> None:
        if not (x.is_contiguous() and g.is_contiguous()):
            super().descend(x, g, states, ages, rate)
            return
        # One pass over memory. Its own correction knows one age only, so it is given no work.
        (m, v), (gain, eps) = states, self._corrected(ages)
        torch._fused_adamw_(
            [x],
            [g],
            [m],
            [v],
            [],
            [_forever(x.device)],
            lr=rate.lr * gain,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=rate.weight_decay / gain,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )

    def _corrected(self, ages: Sequence[int]) -> tuple[float, float]:
        """The gain and eps that turn m / (sqrt(v) + eps) into its bias-corrected form."""
        if not self.bias_correction:
            return 1.0, self.eps
        root = math.sqrt(1 - self.betas[1] ** (ages[1] + 1))
        return root / (1 - self.betas[0] ** (ages[0] + 1)), root * self.eps


@cache
def _forever(device: torch.device) -> Tensor:
    """A step count by which every bias has faded."""
    return torch.tensor(1e30, dtype=torch.float32, device=device)


@dataclass(frozen=True, kw_only=True)
class Adopt(TwoMoments):
    """ADOPT (arXiv 2411.02853): normalise by the previous v, clip, and only then average.

    Its first step sets v and moves nothing.
    """

    betas: tuple[float, float] = (0.9, 0.9999)
    eps: float = 1e-6

    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor | None:
        m, v = states
        if ages[1] == 0:
            v.copy_(g.square())
            return None
        limit = ages[1] ** 0.25
        m.lerp_((g / v.sqrt().clamp_(min=self.eps)).clamp_(-limit, limit), 1 - self.betas[0])
        self._track_square(g, v)
        return m


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """Nesterov momentum, orthogonalised by `steps` Newton-Schulz iterations on the whole matrix.

    Unlike Keller Jordan's original it works in float32, and it treats a vector as a matrix of one
    row. To give vectors AdamW instead, put them in a parameter group with their own scheme.
    """

    needs_whole_matrix: ClassVar[bool] = True

    momentum: float = 0.95
    steps: int = 5

    def __post_init__(self) -> None:
        self._check_number("momentum", "[0, 1)")
        self._check_integer("steps", 1, 100)

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.momentum}

    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor:
        return _heavy_ball(g, states[0], self.momentum, nesterov=True)

    def on_whole_matrix(self, direction: Tensor) -> Tensor:
        x = direction.flatten(1) if direction.dim() > 1 else direction[None]
        rows, columns = x.shape
        x = x / (x.double().norm() + 1e-7).to(x.dtype)  # A float32 sum of squares can overflow.
        x = x.T if rows > columns else x
        for _ in range(self.steps):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
        x = x.T * math.sqrt(rows / columns) if rows > columns else x
        return x.reshape(direction.shape)


def _heavy_ball(g: Tensor, m: Tensor, momentum: float, nesterov: bool) -> Tensor:
    m.mul_(momentum).add_(g)
    return g.add(m, alpha=momentum) if nesterov else m


def as_rule(rule: Rule | str) -> Rule:
    """A rule, from itself or from its text form.

    >>> as_rule("sgd(momentum=0.9)")
    SGD(momentum=0.9, nesterov=False)
    """
    return resolve(rule, Rule)
