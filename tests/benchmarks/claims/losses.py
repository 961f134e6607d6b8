"""The short study, and what it says of the three papers' claims about loss."""

from functools import cache
from pathlib import Path

import simulator as sim
from simulator.cli.experiment import Experiment
from tests.benchmarks.claims.verdicts import Finding, likeness, ranking

ROOT = Path(__file__).parents[3]
FOLDER, TRIALS, SEEDS = ROOT / "results" / "study", 30, 5
SETTING = Experiment(workload="lm")

FAMILIES = [
    "full:wire=bf16",
    "demo:topk=128,wire=bf16",
    "random:wire=bf16",
    "striding:wire=bf16",
    "powersgd:rank=1",
    "diloco:period=16,wire=bf16",
    "desloc:period=24,wire=bf16",
    "nosync",
]
ADAMW, DEMO, RANDOM, STRIDING, POWERSGD, DILOCO, DESLOC, NOSYNC = FAMILIES
IDENTITY = "demo:topk=128,basis=identity,wire=bf16"
# DeToNATION's DiLoCo has no outer optimizer: it averages the weights every so many steps.
AVERAGING = "diloco:period=16,outer=sgd,outer_lr=1.0,wire=bf16"
LOCAL_ADAM = "localadam:period=24,inner=adopt,wire=bf16"
VARIANTS = [IDENTITY, AVERAGING, LOCAL_ADAM]
# SparseLoCo's messages, after steps of Muon.
SPARSE_MULOCO = (
    "muloco:period=4,outer=sgd,wire=codebook2,compress=demo(topk=160,basis=identity,average=all)"
)
# The newer families. Those that can are set to send a hundredth of AdamW's bytes, or less.
FIELD = [
    "muloco:period=15,wire=int2",
    SPARSE_MULOCO,
    "demo:topk=32,wire=int4",
    "sparseloco:period=4,topk=160",
    "full:update=muon,wire=bf16",
    "full:wire=int4",
    "diloco:period=16,wire=bf16,eager=true",
    "gossip:period=16,wire=bf16",
    "desloc:period=22,inner=lion,wire=bf16",
]


def run_study(schemes, folder=FOLDER, **changes):
    options = SETTING.training() | {"trials": TRIALS, "seeds": SEEDS, "folder": folder} | changes
    return sim.study(SETTING.load(), {s: s for s in schemes}, SETTING.cluster(), **options)


@cache
def whole():
    return run_study([*FAMILIES, *VARIANTS, *FIELD])


def study():
    files = {
        "images/claims-frontier.png": whole().plot,
        "studies/claims.csv": whole().to_csv,
        "studies/claims-trials.csv": lambda path: whole().trials.to_csv(path, index=False),
    }
    return Finding([], [whole().to_markdown().strip()], files)


def _ranking(published, **pairs):
    return ranking(published, {name.replace("_", " "): _gap(*p) for name, p in pairs.items()})


def _gap(first, second):
    """As a share of the second's loss."""
    scale = whole().table.set_index("scheme")["val_loss"][second]
    gap = whole().difference(first, second)
    return type(gap)(*(end / scale for end in gap))


def demo_losses():
    return Finding(
        [
            _ranking("At equal compression DeMo beats DiLoCo", against_DiLoCo=(DEMO, DILOCO)),
            _ranking("It beats PowerSGD", against_PowerSGD=(DEMO, POWERSGD)),
            _ranking("The DCT beats no transform", against_none=(DEMO, IDENTITY)),
        ]
    )


def detonation_losses():
    others = {"Random": RANDOM, "Striding": STRIDING, "DiLoCo": AVERAGING}
    ahead = {"DeMo": DEMO, "Random": RANDOM, "DiLoCo": AVERAGING}
    return Finding(
        [
            _ranking(
                "DeMo is best on the decoder",
                **{f"against_{n}": (DEMO, s) for n, s in others.items()},
            ),
            _ranking(
                "DiLoCo is slower to converge", DeMo=(DEMO, AVERAGING), Random=(RANDOM, AVERAGING)
            ),
            _ranking("Striding is slowest", **{n: (s, STRIDING) for n, s in ahead.items()}),
            likeness("DeMo's loss is similar to AdamW's", _gap(DEMO, ADAMW)),
        ]
    )


def desloc_losses():
    return Finding(
        [
            likeness("It matches Local Adam on half the bytes", _gap(DESLOC, LOCAL_ADAM)),
            _ranking(
                "A Nesterov outer step gains a little", DiLoCo_against_averaging=(DILOCO, AVERAGING)
            ),
        ]
    )
