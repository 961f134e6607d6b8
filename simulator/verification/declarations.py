"""Turns what a user's scheme declares into the promises that the kit's laws hold it to."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import torch

import detonation as dt
from detonation.driver import Layout
from reference.conformance.promises import Ledger, Promises

# A subclass may write these, and still keep the books as its built-in parent does.
_NO_ARITHMETIC = {"count", "select", "select_all", "knob", "tunable", "default_lr"}


def declared_promises(
    usual: Promises, scheme: dt.Scheme, i: int, layout: Layout, sizes: Sequence[int]
) -> Promises:
    """The promises for tensor i, but for its ledger. `sizes` are those of the scheme's tensors."""
    states = dt.Shard(i, layout, torch.zeros(layout.shape), scheme).declared
    copies = [name for name, state in states.items() if state.agreed and state.start == "weights"]
    agreed = {name for name, state in states.items() if state.agreed}
    agreed |= {"x"} if scheme.weights_are == "equal" else set()
    timings = [stage.timing for stage in scheme.stages(sizes)]
    return replace(
        usual,
        agreed=(lambda name, steps: name in agreed) if agreed else None,
        moving=("x", *copies),
        period=max((max(t.period, t.first + 1) for t in timings), default=1),
        cycle=math.lcm(*(timing.period for timing in timings)),
        warm_up=max((t.first + 1 - t.period + t.delay for t in timings), default=0),
        shard_invariant=scheme.shard_invariant,
    )


def declared_ledger(scheme: dt.Scheme) -> Ledger | None:
    """Its feedback, with plain SGD for every rule and with wires that lose nothing."""
    if _feedback(scheme) is None:  # Such a scheme need not accept other options.
        return None
    changes: dict[str, Any] = {}
    for field in fields(scheme):
        option = getattr(scheme, field.name)
        if isinstance(option, dt.Rule):
            changes[field.name] = dt.SGD()
        elif (isinstance(option, dt.Wire) or field.name == "wire") and _loses(option):
            changes[field.name] = "fp32"
    plain = replace(scheme, **changes)
    if (feedback := _feedback(plain)) is None:
        return None
    is_late = isinstance(plain, dt.Averager) and plain.delay
    sent = feedback.sent or ("pending" if is_late else None)
    return Ledger(plain, feedback.state, feedback.beta, feedback.alpha, pooled=True, sent=sent)


def _loses(wire: Any) -> bool:
    return not wire.keeps_error if isinstance(wire, dt.Wire) else wire in ("bf16", "fp16", "sign")


def _feedback(scheme: dt.Scheme) -> dt.Feedback | None:
    declared = scheme.conserves
    if not isinstance(declared, dt.Feedback | None):
        raise ValueError(
            f"{type(scheme).__name__}.conserves must be a detonation.Feedback, or a property that"
            f" gives one, not {declared!r}"
        )
    if declared is None and isinstance(scheme, dt.DeMo | dt.Selector) and _is_unchanged(scheme):
        return dt.Feedback("momentum", scheme.beta, scheme.alpha)
    return declared


def _is_unchanged(scheme: dt.Scheme) -> bool:
    """Whether a subclass leaves the arithmetic of its built-in parent alone."""
    lineage = type(scheme).__mro__
    built_in = next(kind for kind in lineage if kind is getattr(dt, kind.__name__, None))
    return not any(
        inspect.isroutine(member) or isinstance(member, property | cached_property)
        for kind in lineage[: lineage.index(built_in)]
        for name, member in vars(kind).items()
        if hasattr(built_in, name) and name not in _NO_ARITHMETIC and not name.startswith("__")
    )
