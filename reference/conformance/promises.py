"""What each method promises. The laws read this, and know no method themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from reference.low_bit import is_elementwise, is_low_bit, keeps_error
from reference.options import (
    SGD,
    DiLoCo,
    Full,
    Local,
    LocalSGD,
    MuLoCo,
    NoSync,
    Pair,
    PowerSGD,
    Random,
    Setup,
    SparseLoCo,
    Striding,
)
from reference.options.rules import RULES
from reference.schedule import Schedule


class Ledger(NamedTuple):
    """Under `scheme`, which moves by what it sends, `state` becomes m - alpha * sent, where
    m = beta * state + g. If it is `pooled`, that holds for the mean over the replicas. If
    `sent` names a state, that holds what was sent, and the weights may move in any way."""

    scheme: Any
    state: str
    beta: float = 1.0
    alpha: float = 1.0
    pooled: bool = False
    sent: str | None = None


@dataclass(frozen=True, kw_only=True)
class Promises:
    """For one tensor. Names are those of its states, and "x" for its weights."""

    # Whether replicas hold the same bits under this name, after so many steps.
    agreed: Callable[[str, int], bool] | None
    moving: tuple[str, ...] = ("x",)  # What steady gradients move everywhere in the end,
    patient: Any  # under this form of the scheme.
    period: int = 1  # The steps in a round.
    cycle: int = 1  # The steps after which its messages repeat,
    warm_up: int = 0  # once so many have been taken.
    ledger: Ledger | None = None
    unsent: tuple[str, ...] = ()  # States that hold only noise once everything has been sent.
    shard_invariant: bool = False  # Whether the weights are the same on any number of shards.


def promises_of(setup: Setup, i: int) -> Promises:
    """A scheme that the specification does not have is taken to keep its replicas equal."""
    scheme: Any = setup.tensors[i].scheme
    shared = ("x", "update.", *PowerSGD.per_shard, *["pending"] * _is_late(scheme))
    usual = Promises(
        agreed=lambda name, steps: name.startswith(shared),
        patient=_with_error_feedback(scheme),
        ledger=_ledger(scheme),
        unsent=("momentum", "error"),
        shard_invariant=_ignores_shards(scheme),
    )
    if _is_late(scheme):
        usual = replace(usual, period=2, warm_up=1)
    if not isinstance(scheme, Local):
        return usual if _gives_one_mean(scheme) else replace(usual, agreed=None)
    schedule, returns = Schedule.of(setup, i), scheme.order == "after" and scheme.mix == 0

    def agreed(name: str, steps: int) -> bool:
        if schedule.scheme.eager:
            return name in ("pending", "factor")
        if name == "x":
            return returns and schedule.is_turn(steps - schedule.scheme.delay)
        return name.startswith(("anchor", "outer.", "pending", "factor"))

    calendar: Any = {"period": scheme.period, "cycle": schedule.cycle, "warm_up": 1}
    together = agreed if _gives_one_mean(scheme.compressor) else None
    return replace(usual, agreed=together, moving=("x", "anchor"), **calendar)


def _is_late(scheme: Any) -> bool:
    return (
        not isinstance(scheme, Local)
        and hasattr(scheme, "update")
        and getattr(scheme, "delay", 0) == 1
    )


def _gives_one_mean(averager: Any) -> bool:
    return getattr(averager, "weights_are", "equal") == "equal"


def _is_algorithm_1(scheme: Any) -> bool:
    return all(hasattr(scheme, option) for option in ("alpha", "beta", "wire", "update"))


def _ledger(scheme: Any) -> Ledger | None:
    if isinstance(scheme, Local):
        return outer_ledger(scheme, _ledger(scheme.compressor))
    if not _is_algorithm_1(scheme) and not isinstance(scheme, Full | PowerSGD):
        return None
    wire: Any = scheme.wire if keeps_error(scheme.wire) else "fp32"
    plain, pooled = replace(scheme, wire=wire, update="sgd"), is_low_bit(wire)
    sent = "pending" if _is_late(scheme) else None
    if _is_algorithm_1(scheme):
        return Ledger(plain, "momentum", scheme.beta, scheme.alpha, pooled, sent)
    has_error = isinstance(scheme, PowerSGD) or keeps_error(wire)
    return Ledger(plain, "error", pooled=pooled, sent=sent) if has_error else None


def outer_ledger(scheme: Local, averager: Ledger | None) -> Ledger | None:
    """With plain steps inside and out, a round of one step gives its averager the gradient."""
    if averager is None:
        return None
    plain = LocalSGD(period=1)
    names = ("period", "inner", "outer", "outer_lr", "fragments", "delay", "mix", "eager")
    shared = {name: getattr(plain, name) for name in names}
    if not isinstance(scheme, DiLoCo):
        shared |= {"order": "after", "clip": None, "state_periods": None}
    shared |= {"rest": plain.inner, "rest_lr_factor": 1.0} if isinstance(scheme, MuLoCo) else {}
    if scheme.compress is None:
        shared |= {"wire": averager.scheme.wire}
    else:
        compress = replace(averager.scheme, update=scheme.compress.update)
        shared |= {"compress": compress, "wire": "fp32"}
    return averager._replace(scheme=replace(scheme, **shared))


def has_plain_parts(scheme: Any) -> bool:
    """Whether its rules are the specification's, which ignore shards, and its wire is fp32."""
    options = (getattr(scheme, name, SGD()) for name in ("update", "inner", "outer", "rest"))
    specified = set(map(type, RULES.values()))
    return getattr(scheme, "wire", "fp32") == "fp32" and set(map(type, options)) <= specified


def _ignores_shards(scheme: Any) -> bool:
    if isinstance(scheme, Local):
        return has_plain_parts(scheme) and _ignores_shards(scheme.compressor)
    return type(scheme) in (Full, NoSync, Pair) and has_plain_parts(scheme)


def _with_error_feedback(scheme: Any) -> Any:
    """What looks at values may rightly starve a coordinate for good if the rest of it fades."""
    if isinstance(scheme, Local) and scheme.compress is not None:
        return replace(scheme, compress=_with_error_feedback(scheme.compress))
    if isinstance(scheme, SparseLoCo):
        return replace(scheme, beta=max(scheme.beta, 0.999))
    is_blind = isinstance(scheme, Random | Striding) and is_elementwise(scheme.wire)
    if is_blind or not _is_algorithm_1(scheme):
        return scheme
    return replace(scheme, alpha=1.0, beta=max(scheme.beta, 0.999))
