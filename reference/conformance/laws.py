"""Laws that need no oracle, so they hold for a scheme that someone has just invented.

Each takes a generated case and bends it to what the law needs.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from reference.conformance.adapter import Adapter, offers
from reference.conformance.cases import Case, Step
from reference.conformance.comparison import is_specified
from reference.conformance.rounding import transform_error
from reference.conformance.run import ConformanceError, NotApplicable, Run, Tally
from reference.options import Local, NoSync, Random, Setup, Striding
from reference.payload import mean_payload_bytes
from reference.schedule import Schedule

# Random at 1/16 misses one of 400 elements for this long about once in 10¹¹ runs.
PATIENCE = 500
# Longer cycles are counted only where there is no closed form to hold a prediction against.
SHORT_CYCLE, LONGEST_CYCLE = 24, 2000


def _bent(
    adapter: Adapter, case: Case, bend: Callable[[Any], Any] = lambda scheme: scheme, **rates: Any
) -> Setup:
    """The case's setup with other schemes, and without weight decay, if the adapter can run it."""
    old = case.setup.tensors
    new = tuple(replace(t, scheme=bend(t.scheme), weight_decay=0.0, **rates) for t in old)
    setup = replace(case.setup, tensors=new)
    same_schemes = [t.scheme for t in new] == [t.scheme for t in old]
    if not (same_schemes or adapter.takes_any_options) or not adapter.supports(setup):
        raise NotApplicable
    return setup


def _unrounded_sgd(scheme: Any) -> Any:
    if not hasattr(scheme, "alpha"):
        raise NotApplicable
    return replace(scheme, wire="fp32", update="sgd")


def _with_error_feedback(scheme: Any) -> Any:
    """Top-k may rightly starve a coordinate for good if what it leaves behind fades."""
    if getattr(scheme, "compress", None) is not None:
        return replace(scheme, compress=_with_error_feedback(scheme.compress))
    looks_at_values = hasattr(scheme, "alpha") and not isinstance(scheme, Random | Striding)
    return replace(scheme, alpha=1.0, beta=max(scheme.beta, 0.999)) if looks_at_values else scheme


def conserves_momentum(adapter: Adapter, case: Case, tally: Tally) -> None:
    """What is kept, plus alpha times what was selected, is the momentum.

    When all ranks have the same gradient, plain SGD at rate 1 moves by what each selected.
    """
    setup = _bent(adapter, case, _unrounded_sgd, lr=1.0)
    schemes: list[Any] = [tensor.scheme for tensor in setup.tensors]
    pattern = tuple(Step(step.values, step.exponent, "same") for step in case.pattern)
    run = Run(adapter, replace(case, setup=setup, pattern=pattern, start="zeros"))

    before = run.state
    for _ in range(case.steps):
        gradients: Any = run.step()
        for rank, i in run.shards():
            old, new = before[rank][i], run.state[rank][i]
            g = np.atleast_1d(gradients[rank][i])
            g = g[setup.tensors[i].rows(setup.shards)[rank % setup.shards]]
            if g.size:
                m = schemes[i].beta * old.get("momentum", 0.0) + g
                q = (old["x"] - new["x"]).reshape(g.shape)
                size = sum(float(np.linalg.norm(v)) for v in (m, g, old["x"]))
                # A transform there and back, a mean, and a conversion of the state.
                error = 4 * transform_error(setup.replicas, g.size) * size
                kept = m - schemes[i].alpha * q
                run.expect("are not momentum - alpha x selected", rank, i, "momentum", kept, error)
        before = run.state


def expect_agreement(run: Run) -> None:
    """Fail unless all replicas hold the same bits wherever their scheme keeps them together."""
    for rank, i in run.shards():
        scheme = run.setup.tensors[i].scheme
        if isinstance(scheme, NoSync):
            continue
        shared: tuple[str, ...] = ("x", "update.", "factor")
        if isinstance(scheme, Local):
            landed = Schedule.of(scheme, run.setup, i).is_turn(run.steps - scheme.delay)
            shared = ("anchor", "outer.", "pending")
            shared += ("x",) * (landed and scheme.order == "after" and scheme.mix == 0)
        for name, value in run.state[rank % run.setup.shards][i].items():
            if name.startswith(shared):
                run.expect("differ from replica 0", rank, i, name, value)


def replicas_agree(adapter: Adapter, case: Case, tally: Tally) -> None:
    """Replicas that should agree are bit-identical."""
    setup = case.setup
    if setup.replicas == 1 or all(isinstance(tensor.scheme, NoSync) for tensor in setup.tensors):
        raise NotApplicable
    run = Run(adapter, case)
    for _ in run:
        expect_agreement(run)


def repeats(adapter: Adapter, case: Case, tally: Tally) -> None:
    """A second run gives the same bits, even though nobody looks at its state on the way."""
    first = Run(adapter, case)
    history = [first.state for _ in first]
    Run(adapter, case).finish().expect_state("differ from the first run", history[-1])


def survives_reload(adapter: Adapter, case: Case, tally: Tally) -> None:
    """Saving and loading before every step changes nothing, then or later."""
    if not offers(adapter, "reload"):
        raise NotApplicable
    unbroken = Run(adapter, case)
    history = [unbroken.state, *(unbroken.state for _ in unbroken)]
    run = Run(adapter, case)
    for t, state in enumerate(history):
        if t:
            run.step()
        run.reload()
        run.expect_state("differ, after loading, from a run that was never saved", state)


def bytes_as_predicted(adapter: Adapter, case: Case, tally: Tally) -> None:
    """Over a whole cycle, the busiest rank sends exactly the bytes predicted."""
    if not (offers(adapter, "payload_bytes") and offers(adapter, "predicted_bytes")):
        raise NotApplicable
    setup, specified = case.setup, is_specified(case.setup)
    local = [t.scheme for t in setup.tensors if isinstance(t.scheme, Local)]
    cycle = math.lcm(*(Schedule(scheme, 0).cycle for scheme in local))
    if cycle > LONGEST_CYCLE and not specified:
        raise NotApplicable
    run = Run(adapter, case)
    totals = {name: mean * cycle for name, mean in adapter.predicted_bytes().items()}
    if specified:
        totals["the closed form"] = float(max(mean_payload_bytes(setup)) * cycle)
    if cycle <= SHORT_CYCLE or not specified:
        run.step()  # Clock 0 is no part of the cycle.
        start = np.array(adapter.payload_bytes())
        for _ in range(cycle):
            run.step()
        totals["counted"] = float((adapter.payload_bytes() - start).max())
    # A mean times its cycle is a whole number but for float64's rounding.
    if not math.isclose(min(totals.values()), max(totals.values()), rel_tol=1e-13):
        figures = ", ".join(f"{name} {total:.15g}" for name, total in totals.items())
        raise ConformanceError(f"the busiest rank's bytes in a cycle of {cycle} steps: {figures}")


def reaches_every_coordinate(adapter: Adapter, case: Case, tally: Tally) -> None:
    """Under steady gradients every weight moves in the end, and every anchor."""
    setup = _bent(adapter, case, _with_error_feedback)
    rounds = max(getattr(tensor.scheme, "period", 1) for tensor in setup.tensors)
    run = Run(adapter, Case(setup, PATIENCE * rounds, (Step("positive"),), seed=case.seed))
    frozen: dict[tuple[int, int, str], Any] = {}
    for _ in run:
        for rank, i in run.shards():
            for name in run.state[rank][i].keys() & {"x", "anchor"}:
                still = run.state[rank][i][name] == 0
                frozen[rank, i, name] = frozen.get((rank, i, name), True) & still
        if not any(still.any() for still in frozen.values()):
            return
    (rank, i, name), still = next(item for item in frozen.items() if item[1].any())
    raise ConformanceError(
        f"{run.where(rank, i)}, {name}{np.argwhere(still)[0].tolist()}: expected it to have moved, "
        f"actual 0 at every step (frozen elements: {still.sum()} of {still.size})"
    )


def zero_in_zero_out(adapter: Adapter, case: Case, tally: Tally) -> None:
    """With no gradient and no weight decay, nothing moves and no state becomes NaN."""
    setup = _bent(adapter, case)
    run = Run(adapter, Case(setup, case.steps, (Step("zeros"),), "integers", case.seed))
    start = run.state
    for _ in run:
        for rank, i in run.shards():
            run.expect("moved without a gradient", rank, i, "x", start[rank][i]["x"])
            for name, value in run.state[rank][i].items():
                run.expect("are not finite", rank, i, name, np.nan_to_num(value))
