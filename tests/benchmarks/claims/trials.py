"""Tuned training runs in one small setting for each workload, each kept on disk once made."""

import hashlib
import json
import math
import sys
import time
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import mean, stdev

import detonation as dt
import simulator as sim

ROOT = Path(__file__).parents[3]
VERSION = 1
SEEDS = 3
NODES = 2
BUDGET = 1 / 16
SETTINGS = {
    "lm": ({"layers": 1, "seq_len": 32}, {"steps": 192, "batch_size": 8}),
    "vit": ({"layers": 1}, {"steps": 128, "batch_size": 16}),
    "seq2seq": ({"layers": 1}, {"steps": 128, "batch_size": 8}),
}


class OutOfTime(Exception):
    """A result is not on disk, and the time allowed for training is spent."""


@dataclass(frozen=True)
class Result:
    """A scheme at its best rate. `losses` and `curves` have an entry for each seed."""

    scheme: str
    lr: float
    search: list  # [rate, validation loss] for each rate tried
    losses: list
    curves: list
    bytes_per_step: float

    @property
    def loss(self):
        return mean(self.losses)

    @property
    def spread(self):
        return stdev(self.losses) if math.isfinite(self.loss) else math.nan

    def __str__(self):
        return f"{self.loss:.3f} ± {self.spread:.3f}"


@cache
def workload(name):
    return sim.load_workload(name, **SETTINGS[name][0])


@cache
def at_budget(scheme, name="lm", share=BUDGET):
    return str(sim.at_budget(scheme, share, workload(name), replicas=NODES))


class Trials:
    """Call it for a scheme's result. It starts no training once `seconds` have passed."""

    def __init__(self, folder=ROOT / "results" / "claims", seconds=math.inf):
        self.folder, self.deadline = folder, time.monotonic() + seconds

    def __call__(self, scheme, name="lm", **options):
        scheme = dt.parse_scheme(scheme)
        size, training = SETTINGS[name]
        options = training | options
        # The repr has the defaults too, so a result is not reused when one of them changes.
        search = (sim.default_lr(scheme), SEEDS)
        setting = repr((VERSION, name, size, scheme, NODES, search, sorted(options.items())))
        path = self.folder / f"{name}-{hashlib.sha256(setting.encode()).hexdigest()[:16]}.json"
        if not path.exists():
            if time.monotonic() >= self.deadline:
                raise OutOfTime(f"{scheme} on {name}")
            result = _tune(name, scheme, options)
            self.folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".tmp")
            draft.write_text(json.dumps({"setting": setting, "result": asdict(result)}))
            draft.replace(path)
        return Result(**json.loads(path.read_text())["result"])


def _tune(name, scheme, options):
    start = time.process_time()
    cluster = sim.Cluster(nodes=NODES)
    tuning = sim.tune(workload(name), scheme, cluster, progress=False, **{"seeds": SEEDS} | options)
    print(f"{name}, {tuning} ({time.process_time() - start:.0f} s)", file=sys.stderr)
    return Result(
        scheme=str(scheme),
        lr=tuning.lr,
        search=tuning.search.to_numpy().tolist(),
        losses=[run.val_loss for run in tuning.runs],
        curves=[run.history["loss"].round(4).tolist() for run in tuning.runs],
        bytes_per_step=tuning.runs[0].bytes_per_step,
    )
