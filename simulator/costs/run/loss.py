"""Estimates the loss that a scheme gives up beside synchronised training.

The evidence is a user's `Study`, or else published runs of DiLoCo and MuLoCo.

DiLoCo's gap follows `law`, up to twice or half the limits in `PUBLISHED`. No gap is given for other
rules, fewer than 4 bits, a `mix` over 0.5 or a delay over 2 steps. MuLoCo's is given only for its
authors' inner rule, periods of 15 to 45, and up to 16 replicas.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, NamedTuple

import numpy as np

import detonation as dt
from simulator.costs.knobs import with_option
from simulator.costs.models.architecture import Architecture
from simulator.costs.step.demand import Assignment
from simulator.costs.units import Count
from simulator.drivers.dry_run import dry_run

# Fitted to published losses by tests/benchmarks/loss_gap.py.
CONSTANTS = (0.00439, 0.255, 1.28, 0.486, 3.42, 0.00325)
SOURCE = "fitted to tuned runs (arXiv 2503.09799, 2501.18512, 2502.12996 and 2505.23725)"
# The span of those runs' parameters, replicas and periods, without eager updates and with.
PUBLISHED = {False: [(35e6, 10e9), (1, 8), (30, 100)], True: [(35e6, 1e9), (2, 2), (30, 30)]}
USUAL_OUTER_LR = (0.2, 1.0)
REACH = 2  # How many times beyond the published settings the fit is still used.
AT_16_REPLICAS = 0.0153  # What runs with 16 lose beyond the law, which has seen up to 8.
OTHER_GROUPS = 0.01  # Runs on other data differ from these tables by a point or two.
STOPS_SHRINKING = 1e9  # Parameters, in some of those runs.
ALIKE_WITHIN = (
    1.5  # The most by which a study's compression and period may differ from the scheme's.
)
# By parameters, the losses of synchronised AdamW, and of MuLoCo with 1 replica and with 16, at a
# period of 30 (Thérien et al., arXiv 2505.23725). The largest was not tuned.
MULOCO_LOSSES = {
    150e6: (3.158, 3.120, 3.222),
    416e6: (2.682, 2.638, 2.713),
    914e6: (2.440, 2.400, 2.448),
    1.76e9: (2.266, 2.238, 2.291),
    3.07e9: (2.145, 2.122, 2.165),
    15e9: (1.887, 1.884, 1.917),
}
MULOCO_SOURCE = (
    "interpolated between tuned runs of 1 and 16 replicas (arXiv 2505.23725), where Muon by itself"
    " gains about 1%"
)
EXACT_WIRES = ("fp32", "bf16", "fp16")

Evidence = Any  # A `Study`, which is built on this package and so cannot be imported by it.


class Setting(NamedTuple):
    """A Setting holds what the fitted law needs to know about a DiLoCo run."""

    parameters: float
    replicas: int
    period: int
    eager: bool = False


class LossGap(NamedTuple):
    """A LossGap is the relative excess over synchronised training's loss, with its range."""

    expected: float
    low: float
    high: float
    source: str
    is_measured: bool = False


def loss_gap(
    schemes: Assignment, model: Architecture, replicas: int, evidence: Evidence | None
) -> LossGap | None:
    """Return a scheme's loss gap, from the study if it has one and else from published runs.

    It is None without evidence, or if tensors have different schemes.
    """
    scheme, *others = set(schemes) if isinstance(schemes, tuple) else [schemes]
    if others:
        return None
    measured = None if evidence is None else _measured(scheme, model, replicas, evidence)
    if is_synchronised(scheme):
        return LossGap(0.0, 0.0, 0.0, "it is synchronised training")
    return measured or _published(scheme, model, replicas)


def is_synchronised(scheme: dt.Scheme) -> bool:
    """Return whether a scheme is the baseline: AdamW on the whole mean gradient, without delay."""
    if type(scheme) is not dt.Full or scheme.delay:
        return False
    return type(scheme.update) is dt.AdamW and scheme.wire in EXACT_WIRES


def compression(scheme: dt.Scheme, model: Architecture) -> float:
    """Return a scheme's payload, as a share of the whole gradient's in float32."""
    return dry_run(model.shapes, scheme, replicas=2).payload_bytes / (4 * model.trainable)


def law(constants: Sequence[float], setting: Setting) -> float:
    """Return DiLoCo's loss gap by a law that is fitted to published runs.

    Each doubling of the replicas costs a step of loss, which grows with the period and shrinks with
    the model. With one replica, the outer momentum gains a little.

    For P parameters, n replicas and a period of H, the gap is
    step * (1e9 / P)^by_size * log2(n)^by_replicas * (H / 30)^by_period - gain,
    where eager updates multiply the first term by `eager`.
    """
    step, by_size, by_replicas, by_period, eager, gain = constants
    apart = math.log2(setting.replicas) ** by_replicas * (setting.period / 30) ** by_period
    return step * (1e9 / setting.parameters) ** by_size * apart * eager**setting.eager - gain


def _published(scheme: dt.Scheme, model: Architecture, replicas: int) -> LossGap | None:
    """Return the gap that published runs imply, or None if this run is too unlike them."""
    is_not_language = not model.outputs and (model.blocks or model.names)
    if is_not_language or model.frozen:  # The published runs train all of a language model.
        return None
    if type(scheme) is dt.MuLoCo:
        return _published_muloco(scheme, model, replicas)
    if type(scheme) is not dt.DiLoCo or type(scheme.inner) is not dt.AdamW:
        return None
    if not _has_published_outer_step(scheme):
        return None
    setting = Setting(model.trainable, replicas, scheme.period, scheme.eager)
    spans = zip(setting, PUBLISHED[scheme.eager], strict=False)
    if not all(least / REACH <= value <= most * REACH for value, (least, most) in spans):
        return None
    beyond = AT_16_REPLICAS * max(math.log2(replicas / 8), 0)
    expected = law(CONSTANTS, setting) + beyond
    at_most = law(CONSTANTS, setting._replace(parameters=min(model.trainable, STOPS_SHRINKING)))
    return LossGap(expected, expected - OTHER_GROUPS, at_most + beyond + OTHER_GROUPS, SOURCE)


def muloco_gap(losses: Mapping[float, Sequence[float]], parameters: float, replicas: int) -> float:
    """Interpolate MuLoCo's loss gap from a table like `MULOCO_LOSSES`.

    Between the sizes of `losses` it is linear in the logarithm. Between 1 and 16 replicas it is
    assumed to rise as DiLoCo's does.
    """
    adamw, *runs = np.array(list(losses.values())).T
    sizes = np.log(list(losses))
    alone, sixteen = (np.interp(math.log(parameters), sizes, run / adamw - 1) for run in runs)
    return float(alone + (sixteen - alone) * (math.log2(replicas) / 4) ** CONSTANTS[2])


def _published_muloco(scheme: dt.MuLoCo, model: Architecture, replicas: int) -> LossGap | None:
    inner = scheme.inner
    is_as_published = type(inner) is dt.Muon and inner.scale_wide and not inner.nesterov
    is_as_published = (
        is_as_published and type(scheme.rest) is dt.AdamW and _has_published_outer_step(scheme)
    )
    is_near = min(MULOCO_LOSSES) / REACH <= model.trainable <= max(MULOCO_LOSSES) * REACH
    is_near = is_near and replicas <= 16 and 30 / REACH <= scheme.period <= 30 * ALIKE_WITHIN
    if not (is_as_published and is_near) or scheme.eager or scheme.delay or scheme.mix:
        return None
    expected = muloco_gap(MULOCO_LOSSES, model.trainable, replicas)
    return LossGap(expected, expected - OTHER_GROUPS, expected + OTHER_GROUPS, MULOCO_SOURCE)


def _has_published_outer_step(scheme: dt.DiLoCo) -> bool:
    """Return whether a scheme's outer step and wire are like those of the published runs."""
    has_momentum = isinstance(scheme.outer, dt.SGD) and scheme.outer.nesterov
    has_momentum = has_momentum and USUAL_OUTER_LR[0] <= scheme.outer_lr <= USUAL_OUTER_LR[1]
    is_dense = scheme.compress is None and scheme.wire in (*EXACT_WIRES, "int8", "int4")
    takes_the_mean = scheme.mix <= 0.5 and scheme.delay <= REACH
    return has_momentum and is_dense and takes_the_mean


def why_no_gap(
    schemes: Assignment, model: Architecture, replicas: int, study: Evidence | None
) -> list[str]:
    """Return a reason for each of the study's rows that is of this method but does not count."""
    if study is None or isinstance(schemes, tuple):
        return []
    rows = _rows_like(schemes, model, study)
    return [
        f"the study gives no loss gap: {_mismatch(schemes, replicas, run)}" for run in rows.values()
    ]


def measured_schemes(model: Architecture, replicas: int, study: Evidence) -> list[dt.Scheme]:
    """Return the tuned schemes of those of a study's rows whose gaps hold for this run."""
    _require_study(study)
    schemes = [runs[0].scheme for runs in study.runs.values()]
    others = [s for s in schemes if not is_synchronised(s) and s.weights_are != "own"]
    return [scheme for scheme in others if _measured(scheme, model, replicas, study)]


def _require_study(study: Evidence) -> None:
    if not hasattr(study, "difference"):
        raise ValueError(f"evidence must be a Study, as from Study.load(folder), not {study!r}")


def as_tuned(scheme: dt.Scheme, model: Architecture, replicas: int, study: Evidence) -> dt.Scheme:
    """Return a scheme with the options that a study has tuned, unless it sets them itself."""
    for run in _rows_like(scheme, model, study).values():
        tuned = _at_compression_of(scheme, run.scheme)
        unset = [
            _is_default(scheme, field) for field in fields(scheme) if _differs(field, scheme, tuned)
        ]
        if all(unset) and not _mismatch(tuned, replicas, run):
            return tuned
    return scheme


def _measured(
    scheme: dt.Scheme, model: Architecture, replicas: int, study: Evidence
) -> LossGap | None:
    """Return the gap of the first of a study's rows that holds for this scheme, if any does."""
    rows = _rows_like(scheme, model, study)
    baseline = next(
        (name for name, runs in study.runs.items() if is_synchronised(runs[0].scheme)), None
    )
    if baseline is None:
        raise ValueError("the study is no evidence without a synchronised row, as full:wire=bf16")
    scale = study.table.set_index("scheme")["val_loss"][baseline]
    for label, run in rows.items():
        if _mismatch(scheme, replicas, run):
            continue
        mean, low, high = (float(end / scale) for end in study.difference(label, baseline))
        source = (
            f"a small-scale measurement: {label} on {Count(run._timing.model.parameters)}"
            f" parameters and {run.cluster.nodes} nodes, for {len(run.history):,} steps, at a"
            f" tuned rate of {run.lr:.2g}"
        )
        if math.isnan(mean):  # It diverged, which is evidence too.
            mean = low = high = math.inf
        return LossGap(mean, low, high, source, is_measured=True)
    return None


def _rows_like(scheme: dt.Scheme, model: Architecture, study: Evidence) -> dict[str, Any]:
    """Return, by label, a run of each row with this method at about this compression and period."""
    _require_study(study)
    rows = {}
    for label, (run, *_) in study.runs.items():
        if _kind(run.scheme) != _kind(scheme) or len(run.history) < run.cycle:
            continue
        studied, planned = compression(run.scheme, run._timing.model), compression(scheme, model)
        ratios = [studied / max(planned, 1e-300)]
        ratios += [getattr(run.scheme, "period", 1) / getattr(scheme, "period", 1)]
        if all(1 / ALIKE_WITHIN <= ratio <= ALIKE_WITHIN for ratio in ratios):
            rows[label] = run
    return rows


def _mismatch(scheme: dt.Scheme, replicas: int, run: Any) -> str | None:
    """Return why a run of the same method is no evidence for this scheme, or None if it is."""
    studied = run.cluster.ranks // run._timing.options["shards"]
    if not 1 / REACH <= replicas / studied <= REACH:
        return f"it has {studied:,} replicas, and this run {replicas:,}"
    if (tuned := _at_compression_of(scheme, run.scheme)) != scheme:
        return f"it measured the tuned {tuned}"
    return None


def _at_compression_of(scheme: dt.Scheme, tuned: dt.Scheme) -> dt.Scheme:
    """Return the `tuned` scheme, with the options of `scheme` that set how much it sends."""
    names = {"period", scheme.knob.option if scheme.knob else ""} & vars(scheme).keys()
    for name in sorted(names):
        if getattr(tuned, name) != getattr(scheme, name):
            tuned = with_option(tuned, name, getattr(scheme, name))
    return tuned


def _differs(field: Field[Any], one: object, other: object) -> bool:
    return getattr(one, field.name) != getattr(other, field.name)


def _is_default(scheme: dt.Scheme, field: Field[Any]) -> bool:
    """Return whether an option is at its default. Any rule with no options set counts as that."""
    value = getattr(scheme, field.name)
    usual = field.default if field.default_factory is MISSING else field.default_factory()
    return value == usual or (isinstance(value, dt.Rule) and value == type(value)())


def _kind(part: dt.Scheme | dt.Rule) -> object:
    """Return a key for a method, without the numbers that are tuned or that set its compression."""

    def plain(value: object) -> object:
        if isinstance(value, dt.Scheme | dt.Rule):
            return _kind(value)
        return value if isinstance(value, str | bool | dt.Wire) else None

    is_late = bool(getattr(part, "delay", 0))
    return type(part), is_late, [plain(getattr(part, field.name)) for field in fields(part)]
