"""The simulator's time for a rank-step, beside the bare forward and backward passes."""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise, product
from multiprocessing import get_context

import torch
from torch import nn
from torch.utils.data import TensorDataset

import simulator as sim

CYCLE = 10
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


def rank_step_seconds(workload, scheme, ranks, cycles, vmap):
    """The median cycle of `sim.train`'s loop, by the times at which it asks for the rate."""
    asked = {}

    def schedule(step):
        asked[step] = time.perf_counter()
        return 1.0

    steps = cycles * CYCLE + 3
    sim.train(workload, scheme, sim.Cluster(nodes=ranks), steps=steps, schedule=schedule, vmap=vmap)
    starts = [asked[step] for step in range(2, steps, CYCLE)]
    return statistics.median(end - start for start, end in pairwise(starts)) / (CYCLE * ranks)


def bare_seconds(workload, repeats):
    model = workload.build_model(seed=0)
    batch = workload.fetch(workload.train, torch.arange(workload.batch_size).numpy())
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        model.zero_grad()
        workload.loss(model, batch).backward()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def measure(name, scheme, ranks, cycles, vmap):
    workload = {"MLP, 100k": small_mlp, "lm, 1M": million_lm}[name]()
    seconds = rank_step_seconds(workload, scheme, ranks, cycles, vmap)
    return {
        "model": name,
        "scheme": scheme,
        "ranks": ranks,
        "vmap": vmap,
        "rank-step, ms": 1e3 * seconds,
        "rank-step / bare passes": seconds / bare_seconds(workload, cycles * CYCLE),
        "peak, GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def rows():
    small = product([(32, 15), (128, 5), (256, 3)], SCHEMES, (False, True))
    cases = [("MLP, 100k", scheme, *size, vmap) for size, scheme, vmap in small]
    cases += [("lm, 1M", scheme, 4, 3, False) for scheme in SCHEMES]
    # A new process for each, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as process:
        for case in cases:
            yield process.submit(measure, *case).result()
