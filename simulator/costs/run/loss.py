"""The loss that a scheme gives up beside synchronised training, where there is evidence."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import detonation as dt
from simulator.costs.models.architecture import Architecture
from simulator.costs.step.demand import Assignment
from simulator.costs.units import Count
from simulator.drivers.dry_run import dry_run

# Fitted to published losses by tests/benchmarks/loss_gap.py.
CONSTANTS = (0.00439, 0.255, 1.28, 0.486, 3.42, 0.00325)
SOURCE = "fitted to tuned runs on C4 (arXiv 2503.09799, 2501.18512 and 2502.12996)"
# The span of those runs' parameters, replicas and periods, without eager updates and with.
PUBLISHED = {False: [(35e6, 10e9), (1, 8), (30, 100)], True: [(35e6, 1e9), (2, 2), (30, 30)]}
USUAL_OUTER_LR = (0.2, 1.0)
REACH = 2  # How many times beyond the published settings the fit is still used.
OTHER_GROUPS = 0.01  # Runs on other data differ from these tables by a point or two.
STOPS_SHRINKING = 1e9  # Parameters, in some of those runs.
ALIKE = 1.5  # The most by which a study's compression and period may differ from the scheme's.
EXACT_WIRES = ("fp32", "bf16", "fp16")

Evidence = Any  # A `Study`, which is built on this package and so cannot be imported by it.


class Setting(NamedTuple):
    parameters: float
    replicas: int
    period: int
    eager: bool = False


class LossGap(NamedTuple):
    expected: float
    low: float
    high: float
    source: str
    is_measured: bool = False


def loss_gap(
    schemes: Assignment, model: Architecture, replicas: int, evidence: Evidence | None
) -> LossGap | None:
    scheme, *others = set(schemes) if isinstance(schemes, tuple) else [schemes]
    if others:
        return None
    measured = None if evidence is None else _measured(scheme, model, evidence)
    if is_synchronised(scheme):
        return LossGap(0.0, 0.0, 0.0, "it is synchronised training")
    return measured or _published(scheme, model, replicas)


def is_synchronised(scheme: dt.Scheme) -> bool:
    if type(scheme) is not dt.Full or scheme.delay:
        return False
    return type(scheme.update) is dt.AdamW and scheme.wire in EXACT_WIRES


def compression(scheme: dt.Scheme, model: Architecture) -> float:
    """Its payload, as a share of the whole gradient's in float32."""
    return dry_run(model.shapes, scheme, replicas=2).payload_bytes / (4 * model.trainable)


def law(constants: Sequence[float], setting: Setting) -> float:
    """Each doubling of the replicas costs a step of loss, which grows with the period and shrinks
    with the model. With one replica, the outer momentum gains a little.

    For P parameters, n replicas and a period of H, the gap is
    step * (1e9 / P)^by_size * log2(n)^by_replicas * (H / 30)^by_period - gain,
    where eager updates multiply the first term by `eager`.
    """
    step, by_size, by_replicas, by_period, eager, gain = constants
    apart = math.log2(setting.replicas) ** by_replicas * (setting.period / 30) ** by_period
    return step * (1e9 / setting.parameters) ** by_size * apart * eager**setting.eager - gain


def _published(scheme: dt.Scheme, model: Architecture, replicas: int) -> LossGap | None:
    if type(scheme) is not dt.DiLoCo or not _is_as_published(scheme):
        return None
    if not model.outputs and (model.blocks or model.names):  # It is known not to be of language.
        return None
    setting = Setting(model.trainable, replicas, scheme.period, scheme.eager)
    spans = zip(setting, PUBLISHED[scheme.eager], strict=False)
    if not all(least / REACH <= own <= most * REACH for own, (least, most) in spans):
        return None
    expected = law(CONSTANTS, setting)
    at_most = law(CONSTANTS, setting._replace(parameters=min(model.trainable, STOPS_SHRINKING)))
    return LossGap(expected, expected - OTHER_GROUPS, at_most + OTHER_GROUPS, SOURCE)


def _is_as_published(scheme: dt.DiLoCo) -> bool:
    has_momentum = isinstance(scheme.outer, dt.SGD) and scheme.outer.nesterov
    has_momentum = has_momentum and USUAL_OUTER_LR[0] <= scheme.outer_lr <= USUAL_OUTER_LR[1]
    is_dense = scheme.compress is None and scheme.wire in (*EXACT_WIRES, "int8", "int4")
    return type(scheme.inner) is dt.AdamW and has_momentum and is_dense and scheme.delay <= REACH


def _measured(scheme: dt.Scheme, model: Architecture, study: Evidence) -> LossGap | None:
    if not hasattr(study, "difference"):
        raise ValueError(f"evidence must be a Study, as from Study.load(folder), not {study!r}")
    runs = {label: own[0] for label, own in study.runs.items()}
    baseline = next((label for label, run in runs.items() if is_synchronised(run.scheme)), None)
    if baseline is None:
        raise ValueError("the study is no evidence without a synchronised row, as full:wire=bf16")
    scale = study.table.set_index("scheme")["val_loss"][baseline]
    for label, run in runs.items():
        small = run._timing.model
        if _kind(run.scheme) != _kind(scheme) or len(run.history) < run.cycle:
            continue
        ratios = [compression(run.scheme, small) / max(compression(scheme, model), 1e-300)]
        ratios += [getattr(run.scheme, "period", 1) / getattr(scheme, "period", 1)]
        if all(1 / ALIKE <= ratio <= ALIKE for ratio in ratios):
            mean, low, high = (float(end / scale) for end in study.difference(label, baseline))
            source = (
                f"a small-scale measurement: {label} on {Count(small.parameters)} parameters and"
                f" {run.cluster.nodes} nodes, for {len(run.history):,} steps"
            )
            if math.isnan(mean):  # It diverged, which is evidence too.
                mean = low = high = math.inf
            return LossGap(mean, low, high, source, is_measured=True)
    return None


def _kind(part: dt.Scheme | dt.Rule) -> object:
    """The method, without the numbers that a study tunes or that set its compression."""

    def plain(value: object) -> object:
        if isinstance(value, dt.Scheme | dt.Rule):
            return _kind(value)
        return value if isinstance(value, str | bool | dt.Wire) else None

    is_late = bool(getattr(part, "delay", 0))
    return type(part), is_late, [plain(getattr(part, field.name)) for field in fields(part)]
