"""What each method promises. The laws read this, and know no method themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from reference.low_bit import is_elementwise, is_low_bit, keeps_error
from reference.options import (
    DiLoCo,
    Full,
    Local,
    LocalSGD,
    MuLoCo,
    PowerSGD,
    Random,
    Setup,
    SparseLoCo,
    Striding,
)
from reference.schedule import Schedule


class Ledger(NamedTuple):
    """Under `scheme`, which moves by what it sends, `state` becomes m - alpha * sent, where
    m = beta * state + g. If it is `pooled`, that holds for the mean over the replicas."""

    scheme: Any
    state: str
    beta: float = 1.0
    alpha: float = 1.0
    pooled: bool = False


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


def promises_of(setup: Setup, i: int) -> Promises:
    """A scheme that the specification does not have is taken to keep its replicas equal."""
    scheme: Any = setup.tensors[i].scheme
    shared = ("x", "update.", *PowerSGD.per_shard, *["pending"] * _is_late(scheme))
    usual = Promises(
        agreed=lambda name, steps: name.startswith(shared),
        patient=_with_error_feedback(scheme),
        ledger=_ledger(scheme),
        unsent=("momentum", "error"),
    )
    if _is_late(scheme):
        usual = replace(usual, period=2, warm_up=1, ledger=_ledger(replace(scheme, delay=0)))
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
        return _outer_ledger(scheme)
    if _is_algorithm_1(scheme):
        wire: Any = scheme.wire if keeps_error(scheme.wire) else "fp32"
        plain = replace(scheme, wire=wire, update="sgd")
        return Ledger(plain, "momentum", scheme.beta, scheme.alpha, is_low_bit(wire))
    if isinstance(scheme, Full | PowerSGD) and keeps_error(scheme.wire):
        return Ledger(replace(scheme, update="sgd"), "error", pooled=is_low_bit(scheme.wire))  # type: ignore[arg-type]
    return None


def _outer_ledger(scheme: Local) -> Ledger | None:
    """With plain steps inside and out, a round of one step sends the gradient."""
    sender: Any = scheme.compressor
    if not (own := _ledger(sender)) or not keeps_error(sender.wire):
        return None
    plain = LocalSGD(period=1)
    names = ("period", "inner", "outer", "outer_lr", "fragments", "delay", "mix", "eager")
    shared = {name: getattr(plain, name) for name in names}
    if not isinstance(scheme, DiLoCo):
        shared |= {"order": "after", "clip": None, "state_periods": None}
    shared |= {"rest": plain.inner, "rest_lr_factor": 1.0} if isinstance(scheme, MuLoCo) else {}
    return own._replace(scheme=replace(scheme, **shared))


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
