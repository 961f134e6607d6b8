"""Setting a scheme's compression to a share of the dense bytes."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import detonation as dt
from detonation.schemes.local_steps import LocalSteps
from simulator.checks import positive_number, whole_number
from simulator.costs.models.describe import Model, describe
from simulator.drivers.dry_run import dry_run

TOLERANCE = 0.1
LARGEST_SETTING = 2**20
ROUND_MATRIX = ((1024, 1024),)


def at_budget(
    scheme: dt.Scheme | str,
    share: float,
    model: Model = ROUND_MATRIX,
    *,
    replicas: int = 2,
    shards: int = 1,
) -> dt.Scheme:
    """The scheme with its `topk`, `fraction`, `rank` or `period` set for a payload nearest to
    `share` times that of `Full()`.

    `model` is anything that `predict` takes, such as a workload or its name. The default is one
    1024 x 1024 matrix. State periods that are numbers keep their ratio to `period`.

    >>> print(at_budget(dt.Random(wire="bf16"), 1 / 32), at_budget(dt.DeMo(), 1 / 32))
    random:wire=bf16 demo:topk=93
    >>> print(at_budget(dt.DesLoc(), 1 / 32))
    desloc:period=48
    """
    scheme, share = dt.parse_scheme(scheme), positive_number("share", share, high=1)
    whole_number("replicas", replicas, low=2)
    whole_number("shards", shards)
    shapes = describe(model).shapes

    def payload(candidate: dt.Scheme) -> float:
        return dry_run(shapes, candidate, replicas=replicas, shards=shards).payload_bytes

    dense = payload(dt.Full())

    def sent(candidate: dt.Scheme) -> float:
        return payload(candidate) / dense

    nearest, is_at_limit = _nearest(scheme, share, sent)
    if abs(sent(nearest) / share - 1) > TOLERANCE:
        miss = f"{nearest} is nearest to a share of {share:.3g}, and sends {sent(nearest):.3g}"
        if is_at_limit:
            raise ValueError(f"the budget is out of this scheme's reach: {miss}")
        warnings.warn(miss, stacklevel=2)
    return nearest


def _nearest(
    scheme: dt.Scheme, share: float, sent: Callable[[dt.Scheme], float]
) -> tuple[dt.Scheme, bool]:
    """The best setting, and whether the share lies beyond the knob's range."""
    if hasattr(scheme, "fraction") and not isinstance(scheme, dt.Striding):
        fraction = share / sent(_with(scheme, fraction=1.0))
        nearest = _with(scheme, fraction=min(1.0, max(fraction, 1e-9)))
        return nearest, fraction > 1 or sent(_with(scheme, fraction=1e-9)) > share
    setting, values = _knob(scheme)
    above = bisect_left(values, share, key=lambda value: sent(setting(value)))
    neighbours = [setting(value) for value in values[max(0, above - 1) : above + 1]]
    nearest = min(neighbours, key=lambda candidate: abs(math.log(sent(candidate) / share)))
    return nearest, len(neighbours) == 1


def _knob(scheme: dt.Scheme) -> tuple[Callable[[int], dt.Scheme], range]:
    """A function from a whole number to a scheme, and its arguments in order of rising bytes."""
    if isinstance(scheme, LocalSteps):
        shortest = max(scheme.fragments, scheme.delay + 1)
        return lambda period: _with_period(scheme, period), range(LARGEST_SETTING, shortest - 1, -1)
    if isinstance(scheme, dt.Striding):
        return lambda stride: _with(scheme, fraction=1 / stride), range(LARGEST_SETTING, 0, -1)
    if isinstance(scheme, dt.DeMo):
        block = scheme.chunk if scheme.flat else scheme.chunk**2
        return lambda topk: _with(scheme, topk=topk), range(1, block + 1)
    name = "topk" if hasattr(scheme, "topk") else "rank"
    if not hasattr(scheme, name):
        raise ValueError(f"{scheme} has no topk, fraction, rank or period to set")
    return lambda value: _with(scheme, **{name: value}), range(1, LARGEST_SETTING)


def _with(scheme: dt.Scheme, **changes: Any) -> dt.Scheme:
    return replace(scheme, **changes)


def _with_period(scheme: LocalSteps, period: int) -> dt.Scheme:
    given = getattr(scheme, "state_periods", None)
    if given is None:
        return _with(scheme, period=period)
    scaled = [p if isinstance(p, str) else max(1, round(p * period / scheme.period)) for p in given]
    return _with(scheme, period=period, state_periods=tuple(scaled))
