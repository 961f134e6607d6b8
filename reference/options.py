"""What can be asked of the oracle: update rules, schemes, tensors and the mesh.

These are plain records with the names and defaults of the specification. They hold no arithmetic.
An author's own method is a subclass of `Rule`, `Wire` or `Scheme` that does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

import numpy as np

LowBit = Literal["int8", "int4", "int2", "codebook2", "codebook3", "codebook4"]
WireName = Literal["fp32", "bf16", "fp16", "sign", LowBit]
Dtype = Literal["fp32", "bf16", "fp16"]
Basis = Literal["dct", "identity", "random"]
Average = Literal["senders", "all"]
Order = Literal["before", "after"]
Matrices = tuple[int, int, int]  # How many, and the rows and columns of each.
Period = int | Literal["never", "reset", "half-life"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The base of all update rules. Arrays have the replicas as their first axis."""

    @property
    def decays(self) -> dict[str, float]:
        """The rule's states, in order, each with its decay."""
        return {}

    def direction(self, g: Any, states: list[Any], ages: list[int]) -> tuple[Any, list[Any]]:
        """For an author's rule: φ(g), or None to stay put, and the new states."""
        raise TypeError(f"{type(self).__name__} must define direction")

    def states(self, role: str, x: Any) -> dict[str, Any]:
        """Its states before step 0, for weights `x`."""
        return {f"{role}.{name}": np.zeros_like(x) for name in self.decays}


@dataclass(frozen=True, kw_only=True)
class Wire:
    """The base of an author's wire. The built-in ones go by their names."""

    keeps_error: ClassVar[bool] = True

    def round(self, values: Any) -> Any:
        """What arrives when one rank sends this vector."""
        raise TypeError(f"{type(self).__name__} must define round")


@dataclass(frozen=True, kw_only=True)
class Sign(Rule):
    """Signum's rule: the sign of the input."""


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """The input itself, or its heavy-ball or Nesterov momentum."""

    momentum: float = 0.0
    nesterov: bool = False

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.momentum} if self.momentum > 0 else {}


@dataclass(frozen=True, kw_only=True)
class AdamW(Rule):
    """Adam with decoupled weight decay (arXiv 1711.05101)."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    bias_correction: bool = True

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.betas[0], "v": self.betas[1]}


@dataclass(frozen=True, kw_only=True)
class Adopt(Rule):
    """Adam normalised by the previous second moment (arXiv 2411.02853)."""

    betas: tuple[float, float] = (0.9, 0.9999)
    eps: float = 1e-6

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.betas[0], "v": self.betas[1]}


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """Nesterov momentum, orthogonalised by Newton-Schulz."""

    momentum: float = 0.95
    steps: int = 5

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.momentum}


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    """The sign of a blend of the momentum and the input (arXiv 2302.06675)."""

    betas: tuple[float, float] = (0.9, 0.99)

    @property
    def decays(self) -> dict[str, float]:
        return {"m": self.betas[1]}


RULES = {rule.__name__.lower(): rule() for rule in (Sign, SGD, AdamW, Adopt, Muon, Lion)}


def _require(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} is {value!r}; choose from {', '.join(map(str, choices))}")


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The base of all schemes. A rule's lower-case name stands for the rule with its defaults."""

    # States that do not follow the tensor's rows. Each is (replicas, shards, ...).
    per_shard: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        choices = {"wire": WireName, "basis": Basis, "average": Average, "order": Order}
        for option, value in list(vars(self).items()) if not is_authored(self) else ():
            if option in choices and (isinstance(value, str) or option != "wire"):
                _require(option, value, get_args(choices[option]))
            elif option in ("update", "inner", "outer", "rest") and isinstance(value, str):
                _require(option, value, tuple(RULES))
                object.__setattr__(self, option, RULES[value])

    def initial_state(self, x: Any) -> dict[str, Any]:
        """For an author's scheme: its states before step 0, given the replicas' weights."""
        return {}

    def step(self, step: Any) -> None:
        """For an author's scheme: replace entries of `step.state`. See `oracle.TensorStep`."""
        raise TypeError(f"{type(self).__name__} must define step")


def is_authored(scheme: object) -> bool:
    """Whether it brings its own step, and is not a setting of the specification's."""
    return isinstance(scheme, Scheme) and type(scheme).step is not Scheme.step


@dataclass(frozen=True, kw_only=True)
class Full(Scheme):
    """Average the whole gradient at every step."""

    update: Rule = AdamW()
    wire: Wire | WireName = "fp32"


@dataclass(frozen=True, kw_only=True)
class NoSync(Scheme):
    """Replicas never talk."""

    update: Rule = AdamW()


@dataclass(frozen=True, kw_only=True)
class PowerSGD(Scheme):
    """Average a low-rank approximation, with error feedback (arXiv 1905.13727)."""

    per_shard: ClassVar[tuple[str, ...]] = ("factor",)

    rank: int = 4
    update: Rule = AdamW()
    wire: Wire | WireName = "fp32"


@dataclass(frozen=True, kw_only=True)
class Decoupled(Scheme):
    """The options of Algorithm 1 (arXiv 2502.06728) that do not depend on what is selected."""

    beta: float = 0.999
    alpha: float = 1.0
    wire: Wire | WireName = "fp32"
    update: Rule = Sign()


@dataclass(frozen=True, kw_only=True)
class DeMo(Decoupled):
    """Send each block's largest coefficients (arXiv 2411.19870)."""

    topk: int = 32
    chunk: int = 64
    flat: bool = False
    basis: Basis = "dct"
    average: Average = "senders"


@dataclass(frozen=True, kw_only=True)
class Random(Decoupled):
    """Send a random subset that all replicas share."""

    fraction: float = 1 / 16
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Striding(Decoupled):
    """Send every p-th element, from an offset that advances."""

    fraction: float = 1 / 16


@dataclass(frozen=True, kw_only=True)
class Local(Scheme):
    """Local steps with periodic synchronisation. The named methods differ only in defaults."""

    period: int = 32
    state_periods: tuple[Period, ...] | None = None
    inner: Rule = Adopt()
    clip: float | None = 1.0
    outer: Rule = SGD()
    outer_lr: float = 1.0
    order: Order = "before"
    wire: Wire | WireName = "fp32"
    compress: Decoupled | None = None
    fragments: int = 1
    delay: int = 0
    mix: float = 0.0
    eager: bool = False

    @property
    def compressor(self) -> Decoupled | None:
        """`compress`, on the wire that it really uses."""
        if self.compress is not None and self.compress.wire == "fp32":
            return replace(self.compress, wire=self.wire)
        return self.compress

    def default_state_periods(self) -> tuple[Period, Period]:
        """The periods of the inner rule's first state and of any other, unless given."""
        return 3 * self.period, 6 * self.period


@dataclass(frozen=True, kw_only=True)
class DesLoc(Local):
    """A period for the parameters and one for each state (arXiv 2505.22549)."""


@dataclass(frozen=True, kw_only=True)
class LocalAdam(Local):
    """DES-LOC with every period equal."""

    inner: Rule = AdamW()

    def default_state_periods(self) -> tuple[Period, Period]:
        return self.period, self.period


@dataclass(frozen=True, kw_only=True)
class LocalSGD(Local):
    """Plain local steps, then an average."""

    inner: Rule = SGD()
    clip: float | None = None
    order: Order = "after"


@dataclass(frozen=True, kw_only=True)
class DiLoCo(Local):
    """Inner states stay local, and an outer optimizer moves the anchor (arXiv 2311.08105)."""

    period: int = 100
    inner: Rule = AdamW()
    clip: float | None = None
    outer: Rule = SGD(momentum=0.9, nesterov=True)
    outer_lr: float = 0.7
    order: Order = "after"

    def default_state_periods(self) -> tuple[Period, Period]:
        return "never", "never"


@dataclass(frozen=True, kw_only=True)
class SparseLoCo(DiLoCo):
    """DiLoCo that sends each tile's largest values, in two bits each (arXiv 2508.15706)."""

    period: int = 30
    outer: Rule = SGD()
    outer_lr: float = 1.0
    wire: Wire | WireName = "codebook2"
    topk: int = 64
    chunk: int = 64
    beta: float = 0.95

    @property
    def compressor(self) -> Decoupled:
        tiles = DeMo(topk=self.topk, chunk=self.chunk, basis="identity", average="all")
        return replace(tiles, beta=self.beta, wire=self.wire)


@dataclass(frozen=True, kw_only=True)
class MuLoCo(DiLoCo):
    """DiLoCo with Muon on the hidden matrices, and AdamW on the rest (arXiv 2505.23725)."""

    period: int = 30
    inner: Rule = Muon(momentum=0.9)
    outer: Rule = SGD(momentum=0.8, nesterov=True)
    outer_lr: float = 0.9
    rest: Rule = AdamW()
    rest_lr_factor: float = 1.0
    hidden: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Gossip(DiLoCo):
    """Replicas meet in random pairs (NoLoCo, arXiv 2506.10911)."""

    period: int = 50
    outer: Rule = SGD(momentum=0.5)
    seed: int = 0


def is_stack(shape: tuple[int, ...]) -> bool:
    """Whether a whole tensor of this shape is a stack of matrices."""
    return len(shape) == 3 and min(shape[1:]) >= 16 and shape[0] <= shape[2]


@dataclass(frozen=True)
class Tensor:
    """One trainable tensor and how it is trained."""

    shape: tuple[int, ...]
    scheme: Scheme
    lr: float = 1e-3
    weight_decay: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self, shards: int) -> list[slice]:
        """The rows that each shard holds. Every shard holds the one row of a scalar."""
        if not self.shape:
            return [slice(0, 1)] * shards
        N = self.shape[0]
        c = math.ceil(N / shards)
        return [slice(min(s * c, N), min((s + 1) * c, N)) for s in range(shards)]

    def shard_shapes(self, shards: int) -> list[tuple[int, ...]]:
        return [(rows.stop - rows.start, *self.shape[1:]) for rows in self.rows(shards)]

    def matrices(self, rows: slice) -> Matrices:
        """How the shard that holds these rows is viewed."""
        N, rest = rows.stop - rows.start, math.prod(self.shape[1:])
        if is_stack(self.shape):
            return N, self.shape[1], self.shape[2]
        return (1, N, rest) if len(self.shape) > 1 else (1, 1, N)

    @property
    def per_shard(self) -> tuple[str, ...]:
        """The states that do not follow its rows. A stack has one factor for each row."""
        follows_rows = isinstance(self.scheme, PowerSGD) and is_stack(self.shape)
        return () if follows_rows else self.scheme.per_shard


@dataclass(frozen=True)
class Setup:
    """A model's tensors on a mesh of `replicas` x `shards` ranks, which store them in `dtype`."""

    tensors: tuple[Tensor, ...]
    replicas: int = 1
    shards: int = 1
    dtype: Dtype = "fp32"

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards
