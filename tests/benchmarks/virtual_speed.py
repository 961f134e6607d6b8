"""The simulator's time for a rank-step, beside the bare forward and backward passes.

It includes fetching the batch and measuring drift, and is the mean over whole cycles. Many copies
of a model do not stay in cache, so a plain loop over as many models is timed too.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import simulator as sim

CYCLE, PLAIN_MODELS = 10, 32
SCHEMES = (f"diloco:period={CYCLE}", "demo")


def small_mlp():
    """101,770 parameters."""
    data = TensorDataset(torch.randn(4096, 784), torch.randint(10, (4096,)))
    return sim.Workload(
        model=lambda: nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)),
        train=data,
        validation=TensorDataset(*data[:16]),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        batch_size=16,
    )


def million_lm():
    """1.05M parameters, and 1,024 tokens in a rank's batch."""
    return sim.load_workload("lm", width=128, layers=5)


def step_seconds(workload, scheme, ranks, cycles, vmap):
    """Means for one rank's step: in `sim.train`, of the bare passes, and in a plain loop over as
    many models with fused AdamW. The last two run whenever `sim.train` asks for the rate."""
    models = [workload.build_model(seed=0) for _ in range(min(ranks, PLAIN_MODELS))]
    optimizers = [torch.optim.AdamW(model.parameters(), fused=True) for model in models]
    batch, marks = workload.fetch(workload.train, torch.arange(workload.batch_size).numpy()), {}

    def passes(model):
        model.zero_grad()
        workload.loss(model, batch).backward()

    @torch.enable_grad()
    def schedule(step):
        started = time.perf_counter()
        for _ in models:
            passes(models[0])
        between = time.perf_counter()
        for model, optimizer in zip(models, optimizers, strict=True):
            passes(model)
            optimizer.step()
        marks[step] = started, between, time.perf_counter()
        return 1.0

    steps = cycles * CYCLE + 3
    sim.train(workload, scheme, sim.Cluster(nodes=ranks), steps=steps, schedule=schedule, vmap=vmap)
    spans = np.diff(np.concatenate([marks[step] for step in range(2, steps)]))[:-2]
    bare, plain, simulated = spans.reshape(-1, 3).mean(axis=0)
    return simulated / ranks, bare / len(models), plain / len(models)


def measure(name, scheme, ranks, cycles, vmap):
    workload = {"MLP, 100k": small_mlp, "lm, 1M": million_lm}[name]()
    seconds, bare, plain = step_seconds(workload, scheme, ranks, cycles, vmap)
    return {
        "model": name,
        "scheme": scheme,
        "ranks": ranks,
        "vmap": vmap,
        "rank-step, ms": 1e3 * seconds,
        "rank-step / bare passes": seconds / bare,
        "plain loop / bare passes": plain / bare,
        "peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def rows():
    small = product([(32, 5), (256, 1)], SCHEMES, (False, True))
    cases = [("MLP, 100k", scheme, *size, vmap) for size, scheme, vmap in small]
    cases += [("lm, 1M", scheme, 4, 1, False) for scheme in SCHEMES]
    # A new process for each, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as process:
        for case in cases:
            yield process.submit(measure, *case).result()
