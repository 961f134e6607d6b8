"""DeMo (arXiv 2411.19870)."""

import detonation as dt
import simulator as sim
from tests.benchmarks.claims.trials import at_budget
from tests.benchmarks.claims.verdicts import Claim, Finding, judge_figures, loss_table, ranking

DEMO_MEGABYTES = {"olmo-300m": {8: 7.49, 1: 0.93}, "olmo-1b": {16: 55.16, 2: 6.89}}
ADAMW_MEGABYTES = {"olmo-300m": 636.9, "olmo-1b": 2416.6}
PAPERS_COEFFICIENT_BYTES = 12  # an int64 index and a float32
OUR_COEFFICIENT_BYTES = 5.5  # a 12-bit index and a float32


def megabytes(_trials):
    def payload(model, scheme):
        return sim.predict(model, scheme, sim.Cluster()).payload_bytes / 1e6

    claims = []
    for model, published in ADAMW_MEGABYTES.items():
        dense = payload(model, dt.Full(wire="bf16"))
        verdict = judge_figures([dense], [published])
        claims.append(Claim(f"`{model}`, AdamW: {published}", f"{dense:.1f} in bf16", verdict))
        for topk, figure in DEMO_MEGABYTES[model].items():
            packed = payload(model, dt.DeMo(topk=topk))
            unpacked = packed * PAPERS_COEFFICIENT_BYTES / OUR_COEFFICIENT_BYTES
            claims.append(
                Claim(
                    f"`{model}`, DeMo with k = {topk}: {figure}",
                    f"{unpacked:.3f} at 12 bytes a coefficient; {packed:.2f} as we pack it",
                    judge_figures([unpacked], [figure]),
                )
            )
    return Finding(claims)


def ablations(trials):
    default = trials("demo")
    alpha = {value: trials(f"demo:alpha={value}") for value in (0, 0.2, 0.5)} | {1: default}
    identity, random = trials("demo:basis=identity"), trials("demo:basis=random")
    beta = {value: trials(f"demo:beta={value}") for value in (0.95, 0.995)} | {0.999: default}
    claims = [
        ranking(
            "`alpha` = 0 is clearly worse",
            {f"{value} against 0:": (alpha[value], alpha[0]) for value in (0.2, 0.5, 1)},
        ),
        ranking(
            "`alpha` = 0.2 is best",
            {f"against {value}:": (alpha[0.2], alpha[value]) for value in (0, 0.5, 1)},
        ),
        ranking(
            "No transform is worst",
            {"DCT against none:": (default, identity), "random against none:": (random, identity)},
        ),
        ranking("A random basis slightly beats the DCT", {"Against the DCT:": (random, default)}),
        ranking(
            "`beta` of 0.995 to 0.999 beats 0.95",
            {f"{value} against 0.95:": (beta[value], beta[0.95]) for value in (0.995, 0.999)},
        ),
    ]
    results = [default, alpha[0.5], alpha[0.2], alpha[0], identity, random, beta[0.995], beta[0.95]]
    return Finding(claims, [loss_table(results)])


def rivals(trials):
    shares = (16, 48)

    def setting(name, share):
        # PowerSGD cannot send as little as 1/48 of this model.
        is_out_of_reach = (name, share) == ("PowerSGD", 48)
        return "powersgd:rank=1" if is_out_of_reach else at_budget(name.lower(), share=1 / share)

    results = {
        (name, share): trials(setting(name, share))
        for share in shares
        for name in ("DeMo", "DiLoCo", "PowerSGD")
    }
    claims = [
        ranking(
            f"At equal compression DeMo beats {rival}",
            {f"at 1/{n}:": (results["DeMo", n], results[rival, n]) for n in shares},
        )
        for rival in ("DiLoCo", "PowerSGD")
    ]
    return Finding(claims, [loss_table(results.values())])
