"""Wall time to tuned AdamW's validation loss, in the short study's setting, on real limited links.

Run by itself, this repeats the search for each scheme's number of steps, in simulation.
"""

import json
import sys
import time

import pandas as pd
import torch.distributed as dist
from torch import nn

import detonation as dt
import simulator as sim
from simulator.training.schedules import lr_factor
from simulator.workloads.sampler import Sampler
from tests.benchmarks.claims.losses import ROOT, SETTING, SPARSE_MULOCO
from tests.benchmarks.links import Links

TRAINING = SETTING.training()
SEARCH_SEED, RACE_SEED = 0, 1
LENGTHS = range(240, 961, 48)  # Whole periods.
STUDY = pd.read_csv(ROOT / "docs" / "studies" / "claims.csv", index_col="scheme")
# The study's schemes, each with the least of those lengths at which it reached the first's loss.
RUNNERS = {
    "full:wire=bf16": 240,
    SPARSE_MULOCO: 336,
    "full:wire=int4": 288,
    "demo:topk=128,wire=bf16": 384,
    "diloco:period=16,wire=bf16": 576,
}


def train(label, steps):
    workload, (scheme, lr) = SETTING.load(), STUDY.loc[label, ["tuned", "lr"]]
    sampler = Sampler(workload, seed=RACE_SEED, batch_size=TRAINING["batch_size"])
    model, opt = dt.prepare(workload.build_model(RACE_SEED), scheme, lr)
    dist.barrier()
    started = time.perf_counter()
    for step in range(steps):
        (batch,) = sampler.batches(step, dist.get_rank(), dist.get_world_size())
        workload.loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), TRAINING["clip_norm"])
        opt.param_groups[0]["lr"] = lr * lr_factor("wsd", step, steps)
        opt.step()
        opt.zero_grad()
    seconds = time.perf_counter() - started
    with opt.consensus():
        loss = workload.validation_loss(model)
    return {"scheme": label, "steps": steps, "validation loss": loss, "s": seconds}


def rows():
    with Links(SETTING.cluster().nodes, SETTING.bandwidth) as links:
        results = json.loads(links.run([sys.executable, "-m", __spec__.name, "rank"])[0])
    baseline = results[0]
    for result in results:
        reached = result["validation loss"] <= baseline["validation loss"]
        speed_up = f"{baseline['s'] / result['s']:.2f}" if reached else "loss not reached"
        yield result | {"validation loss": f"{result['validation loss']:.4f}", "speed-up": speed_up}


def search():
    target = None
    for label in RUNNERS:
        scheme, lr = STUDY.loc[label, ["tuned", "lr"]]
        for steps in LENGTHS:
            options = TRAINING | {"steps": steps, "lr": lr, "seed": SEARCH_SEED}
            loss = sim.train(SETTING.load(), scheme, SETTING.cluster(), **options).val_loss
            print(f"{label}, {steps} steps: {loss:.4f}", flush=True)
            if loss <= (target := target or loss):
                break


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        for label in RUNNERS:
            train(label, 16)  # The CPU kernels compile at their first call.
        print(json.dumps([train(*runner) for runner in RUNNERS.items()]))
        dist.destroy_process_group()
    else:
        search()
