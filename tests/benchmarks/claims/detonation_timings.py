"""What DeToNATION (arXiv 2502.06728) says about traffic and time, against the cost model.

We assume nodes of four A100s, 0.1 ms of latency, a float32 wire and 8 bytes a coefficient.
"""

import detonation as dt
import simulator as sim
from tests.benchmarks.claims.verdicts import (
    FIGURE_TOLERANCE,
    Claim,
    Finding,
    Verdict,
    judge_figures,
    listed,
    table,
    trend,
)

CHUNK = 32
OUR_COEFFICIENT_BYTES = 4 + 5 / 8  # a float32 and a 5-bit index
PAPERS_COEFFICIENT_BYTES = 8
INFLATION = PAPERS_COEFFICIENT_BYTES / OUR_COEFFICIENT_BYTES
# Where the link is not known, a claim is priced on each of these and judged by direction alone.
LINKS_MBPS = (1_000, 10_000, 100_000)
LINKS = "1 / 10 / 100 Gbps"


def _steps(model, compression, mbps, nodes=2):
    """For each scheme, the seconds of a step and the megabits that a node sends in it."""

    def step(scheme, inflation=1.0):
        # Larger coefficients take as long as ours would on a link that is slower in proportion.
        link = f"{mbps / inflation} Mbps"
        cluster = sim.Cluster(
            nodes=nodes, gpus_per_node=4, device="a100", bandwidth=link, latency="0.1 ms"
        )
        prediction = sim.predict(model, scheme, cluster)
        return prediction.step_seconds, 8e-6 * inflation * prediction.inter_node_bytes

    demo = dt.DeMo(flat=True, chunk=CHUNK, topk=CHUNK // compression)
    return {
        "Full": step(dt.Full()),
        "DeMo": step(demo, INFLATION),
        "Random": step(dt.Random(fraction=1 / compression)),
        "DeMo, packed": step(demo),
    }


def traffic():
    links = [_steps("t5-small", 16, mbps) for mbps in LINKS_MBPS]
    rates = [{name: bits / seconds for name, (seconds, bits) in row.items()} for row in links]
    over_random = {name: [row[name] / row["Random"] for row in rates] for name in rates[0]}
    claims = [
        Claim(
            "T5-small at 1/16, mean Mbps: full 1070, DeMo 291, Random 152",
            "A mean rate depends on the step's time, and so on a link and a batch that we lack",
            Verdict.NOT_TESTABLE,
        ),
        *(
            Claim(
                f"Of these, {name} over Random: {published / 152:.2f}",
                f"{listed(over_random[name], '.2f')} at {LINKS}",
                trend(min(over_random[name]) > 1),
            )
            for name, published in (("DeMo", 291), ("Full", 1070))
        ),
    ]
    rows = [
        [name, f"{links[0][name][1]:,.0f}", listed((row[name] for row in rates), ",.0f")]
        for name in rates[0]
    ]
    return Finding(claims, [table(["Simulated", "Megabits a step", f"Mbps at {LINKS}"], rows)])


def speed():
    vit = {f"ViT-B, {mbps:,} Mbps": _steps("vit-b", 32, mbps) for mbps in (10, 1_000, 10_000)}
    two, many = (
        {
            f"OLMo2-1B, {nodes} nodes, {mbps // 1000} Gbps": _steps("olmo2-1b", 16, mbps, nodes)
            for mbps in LINKS_MBPS
        }
        for nodes in (2, 64)
    )

    def ratios(settings, slow, fast):
        return [row[slow][0] / row[fast][0] for row in settings.values()]

    demo, full = ratios(vit, "DeMo", "Random"), ratios(vit, "Full", "Random")
    olmo, wide = ratios(two, "Full", "DeMo"), ratios(many, "Full", "Random")
    growth = {
        name: [b[name][0] / a[name][0] for a, b in zip(two.values(), many.values(), strict=True)]
        for name in ("DeMo", "Random")
    }
    claims = [
        *(
            Claim(
                f"ViT-B, 1/32, 10 Mbps: Random is {published} times as fast as {name}",
                f"{ours:.2f} times",
                judge_figures([ours], [published], same_trend=ours > 1),
            )
            for name, published, ours in (("DeMo", 3.33, demo[0]), ("Full", 18, full[0]))
        ),
        Claim(
            "The differences shrink at 1,000 Mbps",
            f"{demo[1]:.2f} and {full[1]:.2f} times",
            Verdict.REPRODUCED if demo[1] < demo[0] and full[1] < full[0] else trend(False),
        ),
        Claim(
            "They vanish at 10,000 Mbps",
            f"{demo[2]:.2f} and {full[2]:.2f} times",
            judge_figures([demo[2], full[2]], [1, 1]),
        ),
        Claim(
            "OLMo2-1B, 2 nodes x 4 GPUs: DeMo is about 2.6 times as fast as hybrid FSDP with AdamW",
            f"{listed(olmo, '.2f')} times at {LINKS}",
            trend(min(olmo) > 1),
        ),
        Claim(
            "64 nodes: DeMo's all-gather scales badly",
            f"Its step takes {listed(growth['DeMo'], '.1f')} times as long as on 2 nodes, and "
            f"Random's {listed(growth['Random'], '.1f')}",
            trend(min(growth["DeMo"]) > (1 + FIGURE_TOLERANCE) * max(growth["Random"])),
        ),
        Claim(
            "64 nodes: Random is 1.64 times as fast as Full",
            f"{listed(wide, '.2f')} times at {LINKS}",
            trend(min(wide) > 1),
        ),
    ]
    settings = vit | two | many
    rows = [[name, *(f"{step:.3g}" for step, _ in row.values())] for name, row in settings.items()]
    return Finding(claims, [table(["Simulated seconds a step", *next(iter(vit.values()))], rows)])
