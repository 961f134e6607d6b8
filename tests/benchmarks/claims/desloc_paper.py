"""DES-LOC (arXiv 2505.22549)."""

from dataclasses import replace
from functools import partial
from statistics import mean

import detonation as dt
import simulator as sim
from tests.benchmarks.claims import plots
from tests.benchmarks.claims.trials import NODES
from tests.benchmarks.claims.verdicts import (
    Claim,
    Finding,
    Verdict,
    difference,
    judge_figures,
    listed,
    loss_table,
    order,
    ranking,
    table,
    trend,
)

PAPERS_SCHEMES = (dt.Full(), dt.LocalAdam(period=256), dt.DesLoc(period=256))
PUBLISHED_DAYS = {
    "olmo-1b": (1.41, 0.64, 0.63),
    "llama-7b": (38.74, 24.18, 24.06),
    "llama-13b": (175.50, 83.34, 82.68),
}
HALF_LIVES = {0.95: 13.5, 0.999: 692.8, 0.9999: 6931}
CLUSTER = sim.Cluster(nodes=4, gpus_per_node=8, bandwidth="100 Gbps", latency="0.1 ms")
TOKENS_A_WEIGHT, ACCUMULATE = 20, 8

PERIOD = 16
BASE = f"desloc:period={PERIOD}"
# Between two synchronisations, where the replicas disagree and a newcomer matches neither.
DOUBLING_STEP = 104


def _payload(scheme):
    return sim.predict("olmo-1b", scheme, CLUSTER).payload_bytes


def formulas(_trials):
    full, local_adam, desloc = map(_payload, PAPERS_SCHEMES)
    savings = [full / desloc, local_adam / desloc]
    half_lives = [dt.half_life(beta) for beta in HALF_LIVES]
    return Finding(
        [
            Claim(
                "Kx = 256 sends 170 times less than DDP and 2 times less than Local Adam",
                f"{savings[0]:.1f} and {savings[1]:.1f} times",
                judge_figures(savings, [170, 2]),
            ),
            Claim(
                f"Half-lives at {listed(HALF_LIVES, '')}: {listed(HALF_LIVES.values(), '')} steps",
                listed(half_lives, ".1f"),
                judge_figures(half_lives, HALF_LIVES.values()),
            ),
        ]
    )


def days(_trials):
    claims, rows = [], []
    for model, published in PUBLISHED_DAYS.items():
        tokens = TOKENS_A_WEIGHT * sim.predict(model, "full", CLUSTER).parameters
        ours = [
            sim.predict(model, scheme, CLUSTER, accumulate=ACCUMULATE, total_tokens=tokens).days
            for scheme in PAPERS_SCHEMES
        ]
        theirs, mine = ([value / row[-1] for value in row[:-1]] for row in (published, ours))
        claims.append(
            Claim(
                f"`{model}`: DDP / Local Adam take {listed(theirs, '.3f')} times DES-LOC's days",
                listed(mine, ".3f"),
                judge_figures(mine, theirs, same_trend=ours[0] > ours[1] > ours[2]),
            )
        )
        rows.append([f"`{model}`", listed(published, ".2f"), listed(ours, ".2f")])
    reason = "They depend on GPUs, batches and token counts that we lack"
    claims.append(Claim("The days themselves, below", reason, Verdict.NOT_TESTABLE))
    headings = ["Days for DDP / Local Adam / DES-LOC", "Published", "Simulated"]
    return Finding(claims, [table(headings, rows)])


def periods(trials):
    first, second = 3 * PERIOD, 6 * PERIOD
    short, long = PERIOD // 4, PERIOD * 4
    by_x = [trials(f"desloc:period={k},state_periods=({first},{second})") for k in (short, long)]
    by_v = [trials(f"{BASE},state_periods=({first},{k})") for k in (short, long)]
    gap_x, gap_v = (abs(pair[0].loss - pair[1].loss) for pair in (by_x, by_v))
    claims = [
        ranking("Loss is sensitive to Kx", {f"{short} against {long}:": by_x}),
        Claim(
            "Loss is hardly sensitive to Kv",
            f"{short} against {long}: {difference(*by_v)}",
            Verdict.REPRODUCED if order(*by_v) == 0 else trend(gap_v < gap_x),
        ),
    ]
    others = [trials(f"localadam:period={PERIOD},inner=adopt"), trials("full:update=adopt")]
    return Finding(claims, [loss_table([trials(BASE), *by_x, *by_v, *others])])


def doubling(trials):
    steady, doubled = trials(BASE), trials(BASE, resize={DOUBLING_STEP: 2 * NODES})

    def across_the_change(result):
        """Each seed's training loss in the period after the step, less that in the one before."""
        step = DOUBLING_STEP
        changes = [
            mean(curve[step : step + PERIOD]) - mean(curve[step - PERIOD : step])
            for curve in result.curves
        ]
        return replace(result, losses=changes)

    jump, usual = across_the_change(doubled), across_the_change(steady)
    is_smooth = order(jump, usual) <= 0 and order(doubled, steady) <= 0
    claim = Claim(
        "Doubling the workers in mid-run leaves the loss smooth",
        f"Across the doubling the training loss changes by {jump}, against {usual} without it. "
        f"Final loss {difference(doubled, steady)}",
        Verdict.REPRODUCED if is_smooth else Verdict.NOT_REPRODUCED,
    )
    draw = partial(plots.doubling, steady, doubled, DOUBLING_STEP)
    return Finding([claim], figures={"claims-doubling": draw})


def variants(trials):
    plain = trials(BASE)
    heavy = trials(f"{BASE},outer=sgd(momentum=0.9,nesterov=true),outer_lr=0.7")
    light = trials(f"{BASE},outer=sgd(momentum=0.5,nesterov=true),outer_lr=1")
    muon, local = trials(f"{BASE},inner=muon"), trials(f"localadam:period={PERIOD},inner=muon")
    saving = local.bytes_per_step / muon.bytes_per_step
    gain = 1 - heavy.loss / plain.loss
    claims = [
        Claim(
            "A Nesterov outer step gains about 0.5%",
            f"With DiLoCo's momentum of 0.9: {difference(heavy, plain)}; "
            f"with 0.5: {difference(light, plain)}",
            judge_figures([gain], [0.005], same_trend=True)
            if order(heavy, plain) < 0
            else Verdict.NOT_REPRODUCED,
        ),
        Claim(
            "With Muon inside, it matches Local Muon with more than 1.5 times fewer bytes",
            f"Loss {difference(muon, local)}, with {saving:.2f} times fewer bytes in this run and "
            f"{_payload(local.scheme) / _payload(muon.scheme):.2f} in a long one",
            judge_figures([saving], [1.5], same_trend=saving > 1)
            if order(muon, local) <= 0
            else Verdict.NOT_REPRODUCED,
        ),
    ]
    return Finding(claims, [loss_table([heavy, light, muon, local])])
