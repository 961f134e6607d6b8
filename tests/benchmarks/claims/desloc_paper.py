"""What DES-LOC (arXiv 2505.22549) says about bytes and days, against the cost model.

We assume 4 nodes of eight H100s on 100 Gbps, 2.1M tokens a step, and no overlap.
"""

import detonation as dt
import simulator as sim
from tests.benchmarks.claims.verdicts import (
    Claim,
    Finding,
    Verdict,
    judge_figures,
    listed,
    table,
)

PAPERS_SCHEMES = (dt.Full(), dt.LocalAdam(period=256), dt.DesLoc(period=256))
PUBLISHED_DAYS = {
    "olmo-1b": (1.41, 0.64, 0.63),
    "llama-7b": (38.74, 24.18, 24.06),
    "llama-13b": (175.50, 83.34, 82.68),
}
HALF_LIVES = {0.95: 13.5, 0.999: 692.8, 0.9999: 6931}
CLUSTER = sim.Cluster(nodes=4, gpus_per_node=8, bandwidth="100 Gbps", latency="0.1 ms")
TOKENS_A_WEIGHT = 20
BATCH = {"batch_size": 1, "seq_len": 4096, "accumulate": 16}


def _payload(scheme):
    return sim.predict("olmo-1b", scheme, CLUSTER).payload_bytes


def formulas():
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


def days():
    claims, rows = [], []
    for model, published in PUBLISHED_DAYS.items():
        tokens = TOKENS_A_WEIGHT * sim.predict(model, "full", CLUSTER).parameters
        ours = [
            sim.predict(model, scheme, CLUSTER, total_tokens=tokens, **BATCH).days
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
    claims.append(Claim("The days themselves", reason, Verdict.NOT_TESTABLE))
    headings = ["Days for DDP / Local Adam / DES-LOC", "Published", "Simulated"]
    return Finding(claims, [table(headings, rows)])
