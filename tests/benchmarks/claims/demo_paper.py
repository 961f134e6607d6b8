"""DeMo (arXiv 2411.19870)."""

import detonation as dt
import simulator as sim
from tests.benchmarks.claims.verdicts import Claim, Finding, judge_figures

DEMO_MEGABYTES = {"olmo-300m": {8: 7.49, 1: 0.93}, "olmo-1b": {16: 55.16, 2: 6.89}}
ADAMW_MEGABYTES = {"olmo-300m": 636.9, "olmo-1b": 2416.6}
PAPERS_COEFFICIENT_BYTES = 12  # an int64 index and a float32
OUR_COEFFICIENT_BYTES = 5.5  # a 12-bit index and a float32


def megabytes():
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
