"""Loss against bytes on the decoder, over every family and their combinations."""

from functools import partial

from simulator.costs.units import Size
from tests.benchmarks.claims import plots
from tests.benchmarks.claims.trials import SEEDS, at_budget
from tests.benchmarks.claims.verdicts import Finding, difference, loss_table

MARGIN = 0.01
FRESH_SEEDS = tuple(range(SEEDS, 2 * SEEDS))
AVERAGING = "outer=sgd,outer_lr=1"
SPARSELOCO = "topk=64,basis=identity,average=all,beta=0.95"
AT_BUDGET = ("demo", "random", "striding", "powersgd", "diloco", f"diloco:{AVERAGING}")
OTHERS = (
    "full",
    "nosync",
    "demo",
    "demo:basis=identity",
    "desloc:period=16",
    "desloc:period=16,inner=muon",
    "localadam:period=16,inner=adopt",
    f"diloco:period=4,{AVERAGING},compress=demo({SPARSELOCO})",
    "desloc:period=4,state_periods=never,compress=demo(topk=256,wire=bf16)",
    "nosync:update=muon",
    "demo:basis=identity,wire=sign",
    "demo:topk=16,basis=identity,wire=sign",
    "demo:topk=64,wire=sign",
    "diloco:period=48",
    "powersgd:rank=1",
    "localsgd:period=16",
    f"diloco:period=16,{AVERAGING},wire=bf16,fragments=2,delay=1,mix=0.5",
    f"diloco:period=16,{AVERAGING},inner=muon,compress=demo(topk=256,wire=bf16)",
    "full:update=muon",
)


def efficient(results):
    """Those that nothing cheaper matches in mean loss, cheapest first."""
    kept = []
    for result in sorted(results, key=lambda result: (result.bytes_per_step, result.loss)):
        if not kept or result.loss < kept[-1].loss:
            kept.append(result)
    return kept


def frontier(trials):
    results = [trials(scheme) for scheme in (*map(at_budget, AT_BUDGET), *OTHERS)]
    results.sort(key=lambda result: result.bytes_per_step)
    adamw = trials("full")
    target = (1 + MARGIN) * adamw.loss
    # Muon is another optimizer, not another way to communicate, so it gets a frontier of its own.
    without_muon = efficient(result for result in results if "muon" not in result.scheme)
    fronts = {"Without Muon": without_muon, "With Muon allowed": efficient(results)}
    lines = []
    for label, front in fronts.items():
        cheapest = next(result for result in front if result.loss <= target)
        sent = cheapest.bytes_per_step
        saving = (
            f"{Size(sent)} a step, {adamw.bytes_per_step / sent:.0f} times less" if sent else ""
        )
        # The cheapest of many is partly lucky, so it meets AdamW again on seeds that chose nothing.
        again = [trials(result.scheme, seeds=FRESH_SEEDS) for result in (cheapest, adamw)]
        lines.append(
            f"- **{label}, the cheapest within {MARGIN:.0%} of AdamW is `{cheapest.scheme}`.** "
            f"It sends {saving or 'nothing'}. Its loss is {difference(cheapest, adamw)} from "
            f"AdamW's, and {difference(*again)} when both are tuned again on new seeds."
        )
    draw = partial(plots.frontier, results, fronts, target)
    return Finding([], ["\n".join(lines), loss_table(results)], {"claims-frontier": draw})
