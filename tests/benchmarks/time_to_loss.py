"""Wall time to the baseline's validation loss, on two nodes with a limited link.

Run by itself, this repeats the learning-rate search for every scheme, in simulation.
"""

import json
import sys
import time

import torch.distributed as dist

import detonation as dt
import simulator as sim
from simulator.training.schedules import lr_factor
from simulator.workloads.sampler import Sampler
from tests.benchmarks.links import Links
from tests.benchmarks.virtual_speed import million_lm

RATE = "100 Mbps"
SEARCH_SEED, RACE_SEED = 0, 1
MUON = "muon(momentum=0.7)"
STREAMING = (
    f"diloco:period=10,inner={MUON},outer=sgd(momentum=0.5,nesterov=true),outer_lr=0.8,wire=bf16,"
    "fragments=2,delay=1,mix=0.5"
)
# Scheme, steps and the best rate found. The first is the baseline and the second our best. The
# others show what sending less gains without Muon, and Muon without sending less.
RUNNERS = [
    ("full:wire=bf16", 400, 0.002),
    (STREAMING, 200, 0.024),
    ("demo:topk=128,wire=bf16", 400, 0.002),
    (f"full:wire=bf16,update={MUON}", 160, 0.034),
]


def train(scheme, steps, lr):
    workload = million_lm()
    sampler = Sampler(workload, seed=RACE_SEED)
    model, opt = dt.prepare(workload.build_model(RACE_SEED), scheme, lr)
    dist.barrier()
    started = time.perf_counter()
    for step in range(steps):
        (batch,) = sampler.batches(step, dist.get_rank(), dist.get_world_size())
        workload.loss(model, batch).backward()
        opt.param_groups[0]["lr"] = lr * lr_factor("wsd", step, steps)
        opt.step()
        opt.zero_grad()
    seconds = time.perf_counter() - started
    with opt.consensus():
        loss = workload.validation_loss(model)
    return {"scheme": scheme, "lr": lr, "steps": steps, "validation loss": loss, "s": seconds}


def rows():
    with Links(2, RATE) as links:
        results = json.loads(links.run([sys.executable, "-m", __spec__.name, "rank"])[0])
    baseline = results[0]
    for result in results:
        reached = result["validation loss"] <= baseline["validation loss"]
        speed_up = f"{baseline['s'] / result['s']:.2f}" if reached else "loss not reached"
        yield result | {"validation loss": f"{result['validation loss']:.4f}", "speed-up": speed_up}


def search():
    for scheme, steps, lr in RUNNERS:
        tuned = sim.tune(
            million_lm(), scheme, steps=steps, lr=lr, factor=2**0.5, seeds=[SEARCH_SEED]
        )
        print(tuned, tuned.search, sep="\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        print(json.dumps([train(*runner) for runner in RUNNERS]))
        dist.destroy_process_group()
    else:
        search()
