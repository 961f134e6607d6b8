"""What DeToNATION (arXiv 2502.06728) says about loss."""

from functools import partial

from tests.benchmarks.claims import plots
from tests.benchmarks.claims.trials import SETTINGS, at_budget
from tests.benchmarks.claims.verdicts import (
    Claim,
    Finding,
    difference,
    order,
    ranking,
    table,
    trend,
)

COMPRESSORS = ("DeMo", "Random", "Striding")
# The paper's DiLoCo has no outer optimizer: it synchronises every so many steps.
SCHEMES = {name: name.lower() for name in COMPRESSORS} | {"DiLoCo": "diloco:outer=sgd,outer_lr=1"}
SIMILAR_LOSS = 0.01


def schemes(trials):
    results = {
        workload: {"Full": trials("full", workload)}
        | {name: trials(at_budget(text, workload), workload) for name, text in SCHEMES.items()}
        for workload in SETTINGS
    }

    def best(name, workload, model):
        row = results[workload]
        pairs = {f"against {other}": (row[name], row[other]) for other in SCHEMES if other != name}
        return ranking(f"{name} is best on the {model}", pairs)

    def slower(published, name, others):
        pairs = {
            f"`{workload}`: {other}": (row[other], row[name])
            for workload, row in results.items()
            for other in [max(others, key=lambda other: row[other].loss)]
        }
        return ranking(published, pairs)

    demo, full = results["lm"]["DeMo"], results["lm"]["Full"]
    claims = [
        best("Random", "seq2seq", "encoder-decoder"),
        best("DeMo", "vit", "ViT"),
        best("DeMo", "lm", "decoder"),
        slower("DiLoCo converges more slowly than DeMo and Random", "DiLoCo", ["DeMo", "Random"]),
        slower("Striding is slowest", "Striding", ["DeMo", "Random", "DiLoCo"]),
        Claim(
            "On OLMo2-1B, DeMo's loss is similar to AdamW's",
            f"On `lm`: {difference(demo, full)}",
            trend(order(demo, full) <= 0 or demo.loss <= (1 + SIMILAR_LOSS) * full.loss),
        ),
    ]
    rows = [
        [name, *(_cell(row[name], row["Full"]) for row in results.values())]
        for name in results["lm"]
    ]
    return Finding(
        claims,
        [table(["Loss (share of the dense bytes)", *(f"`{name}`" for name in results)], rows)],
        {"claims-schemes": partial(plots.curves, results)},
    )


def _cell(result, full):
    return f"{result} (1/{full.bytes_per_step / result.bytes_per_step:.1f})"


def _variants(trials, names, *options):
    """Each scheme at the budget's `topk` or `fraction`, with each set of further options."""

    def with_options(name, more):
        text = at_budget(name.lower())
        return trials(text + ("," if ":" in text else ":") + more)

    results = {more: {name: with_options(name, more) for name in names} for more in options}
    rows = [[f"`{more}`", *map(str, row.values())] for more, row in results.items()]
    return *results.values(), table(["Loss with", *names], rows)


def _pairs(better, worse):
    return {name: (better[name], worse[name]) for name in better}


def sign(trials):
    plain, before, after, evidence = _variants(
        trials,
        COMPRESSORS,
        "wire=fp32,update=sgd",
        "wire=sign,update=sgd",
        "wire=fp32,update=sign",
    )
    claims = [
        ranking("Sign helps every scheme, read as `wire=sign`", _pairs(before, plain)),
        ranking("Sign helps every scheme, read as `update=sign`", _pairs(after, plain)),
    ]
    return Finding(claims, [evidence])


def precision(trials):
    single, half, evidence = _variants(trials, COMPRESSORS[:2], "wire=fp32", "wire=fp16")
    return Finding([ranking("fp32 beats fp16", _pairs(single, half))], [evidence])


def adamw(trials):
    plain, signed, decoupled, evidence = _variants(
        trials, COMPRESSORS, "update=sgd", "update=sign", "update=adamw"
    )
    claims = [
        ranking(f"{name} mostly beats Decoupled AdamW", _pairs(sgd, decoupled), mostly=True)
        for name, sgd in (("SGD with the sign", signed), ("SGD without it", plain))
    ]
    return Finding(claims, [evidence])
