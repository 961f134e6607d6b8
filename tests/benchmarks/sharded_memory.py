"""How a rank's memory falls with the number of shards.

python -m tests.benchmarks.sharded_memory

After a step on real ranks, with the gradients still there, it adds up the storage behind the
weights, the gradients, the optimizer's state, and every other tensor that Python can reach.
"""

import gc
import warnings
from functools import partial

import torch
from tabulate import tabulate

import detonation as dt
import simulator as sim
from detonation.backend.placement import local_part
from simulator.launch.team import run_on_local_ranks
from simulator.workloads.sampler import Sampler

SCHEMES = ("demo", "full", "diloco")
SHARDS = (1, 2, 4)


def megabytes(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6


def reachable():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    return megabytes(tensors)


def measure(workload, scheme, shards):
    before = reachable()
    model, opt = dt.prepare(workload.build_model(seed=0), scheme, shards=shards)
    workload.loss(model, Sampler(workload, batch_size=1).batches(0, 0, 1)[0]).backward()
    opt.step()
    weights = [local_part(p) for p in model.parameters()]
    gradients = [local_part(p.grad) for p in model.parameters()]
    state = [tensor for own in opt.state.values() for tensor in own.values()]
    return [*map(megabytes, (weights, gradients, state)), reachable() - before]


def on_a_rank(shards):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    workload = sim.load_workload("lm", width=256, layers=12)
    return {scheme: measure(workload, scheme, shards) for scheme in SCHEMES}


def main():
    sizes = {s: run_on_local_ranks(partial(on_a_rank, s), s, timeout=600) for s in SHARDS}
    rows = [
        [scheme, s, *sizes[s][scheme], sum(sizes[1][scheme][1:3]) / sum(sizes[s][scheme][1:3])]
        for scheme in SCHEMES
        for s in SHARDS
    ]
    headers = ["Scheme", "Shards", "Weights, MB", "Gradients, MB", "State, MB", "All tensors, MB"]
    print(tabulate(rows, [*headers, "Fall in gradients + state"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
