"""A simulated step, over that of one model which takes all the replicas' batches at once.

The simulated step has default options, and includes fetching the batches and measuring drift. The
one model has fused AdamW. The two take turns on one thread, and each time is a mean over whole
cycles of the scheme, of which the median is shown.
"""

import time
from itertools import product

import numpy as np
import torch

import detonation as dt
import simulator as sim
from simulator.processes import one_thread

WARM_UP = 4
SCHEMES = ("full", "diloco", "demo", "muloco")
MODELS = {
    "the demo's, 82k": ({"layers": 1, "seq_len": 32}, 4),
    "1M": ({"width": 128, "layers": 5}, 4),
}


def step_seconds(workload, batch_size, scheme, replicas, cycles):
    """The simulated step's, and the one model's, which runs whenever `train` asks for the rate."""
    model, marks = workload.build_model(seed=0), {}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @torch.enable_grad()
    def schedule(step):
        started = time.thread_time()
        examples = (step * batch_size + np.arange(replicas * batch_size)) % len(workload.train)
        optimizer.zero_grad()
        workload.loss(model, workload.fetch(workload.train, examples)).backward()
        optimizer.step()
        marks[step] = started, time.thread_time()
        return 1.0

    cycle = getattr(dt.parse_scheme(scheme), "period", 16)
    steps = WARM_UP + cycles * cycle + 1
    options = {"steps": steps, "batch_size": batch_size, "schedule": schedule}
    with one_thread():
        sim.train(workload, scheme, sim.Cluster(nodes=replicas), progress=False, **options)
    spans = np.diff(np.concatenate([marks[step] for step in range(WARM_UP, steps)]))[:-1]
    alone, simulated = np.median(spans.reshape(cycles, cycle, 2).mean(axis=1), axis=0).tolist()
    return simulated, alone


def measure(name, scheme, replicas, cycles):
    size, batch_size = MODELS[name]
    workload = sim.load_workload("lm", **size)
    simulated, alone = step_seconds(workload, batch_size, scheme, replicas, cycles)
    return {
        "model": name,
        "scheme": scheme,
        "replicas": replicas,
        "one model, ms": 1e3 * alone,
        "simulated, ms": 1e3 * simulated,
        "ratio": simulated / alone,
    }


def rows():
    small, large = MODELS
    for replicas, scheme in product((8, 32), SCHEMES):
        yield measure(small, scheme, replicas, cycles=3)
    for scheme in SCHEMES:
        yield measure(large, scheme, 4, cycles=1)
