"""Three real ranks at speeds of 4, 2 and 1: python -m tests.benchmarks.unequal_nodes

Two cores cannot carry three busy ranks, so each takes small micro-batches, and sleeps until one has
lasted 50, 100 or 200 ms. They first take passes alone, side by side, which gives their summed
speeds. `predict` is given only the first rank's time for those passes, its optimizer's time when it
trains by itself, and the cost model's round figures for loopback.

With `--busy`, micro-batches are eight times as large, and only the slower ranks sleep, for one or
three times as long as they have computed. The three then need 1.75 cores, and compete for them.
"""

import statistics
import sys
import time
from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist
from tabulate import tabulate

import detonation as dt
import simulator as sim
from simulator.launch.monitor import assumed_cluster
from simulator.launch.team import Team
from simulator.workloads.models import Decoder

SPEEDS, WIDTH, LAYERS, BATCH, BUSY_BATCH = (4, 2, 1), 128, 2, (2, 64), (16, 64)
FASTEST_SECONDS = 0.05  # Of a micro-batch.
SCHEMES = ("full", "demo", "diloco:period=4")
BATCHES = {"balanced": (8, 4, 2), "equal": (2, 2, 2)}
STEPS, TURNS = 8, 3


class Rank:
    def __init__(self, is_busy):
        torch.set_num_threads(1)
        self.is_busy, self.tokens = is_busy, torch.randint(256, BUSY_BATCH if is_busy else BATCH)

    def micro_batch(self, model):
        started = time.perf_counter()
        logits = model(self.tokens).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, self.tokens.roll(-1).flatten()).backward()
        at_full_speed = time.perf_counter() - started if self.is_busy else FASTEST_SECONDS
        seconds = at_full_speed * SPEEDS[0] / SPEEDS[dist.get_rank()]
        time.sleep(max(0, started + seconds - time.perf_counter()))

    def alone(self):
        """The seconds of a micro-batch. All ranks work for about as long."""
        model, count = Decoder(WIDTH, LAYERS), (12 if self.is_busy else 3) * SPEEDS[dist.get_rank()]
        self.micro_batch(model)
        dist.barrier()
        started = time.perf_counter()
        for _ in range(count):
            self.micro_batch(model)
        return (time.perf_counter() - started) / count

    def together(self, scheme, counts):
        count = counts[dist.get_rank()]
        model, opt = dt.prepare(Decoder(WIDTH, LAYERS), scheme, shards=1, share=count)
        marks = []
        for steps in (4, STEPS):
            for _ in range(steps):
                for _ in range(count):
                    self.micro_batch(model)
                opt.step()
                opt.zero_grad()
            marks.append(opt.metrics())
        return marks


def optimizer_seconds(scheme):
    model = Decoder(WIDTH, LAYERS)
    opt, marks = dt.Optimizer(model.parameters(), scheme), []
    model(torch.randint(256, BATCH)).sum().backward()
    for _ in range(2):
        for _ in range(STEPS):
            opt.step()
        marks.append(opt.metrics()["optimizer_seconds"])
    return (marks[1] - marks[0]) / STEPS


def measure(team, scheme, counts):
    """The share of the summed speeds, and the error of the predicted step."""
    own_step, seconds = optimizer_seconds(scheme), team.call("alone")
    since, metrics = team.call("together", scheme, counts)[0]
    found = sim.predict(
        Decoder(WIDTH, LAYERS),
        scheme,
        assumed_cluster(torch.device("cpu"), 3, 1).replace(speed=[s / SPEEDS[0] for s in SPEEDS]),
        accumulate=counts,
        compute_seconds=counts[0] * seconds[0],
        optimizer_seconds=own_step,
    )
    step = found.compare(metrics, since).loc["step_seconds"]
    reached = sum(counts) / step.measured / sum(1 / own for own in seconds)
    return reached, step.predicted / step.measured - 1


def main():
    torch.set_num_threads(1)
    rank = partial(Rank, is_busy="--busy" in sys.argv)
    team, rows = Team(len(SPEEDS), rank, timeout_seconds=600), []
    for scheme in SCHEMES:
        for name, counts in BATCHES.items():
            reached, errors = zip(
                *(measure(team, scheme, counts) for _ in range(TURNS)), strict=True
            )
            shares = f"{statistics.median(reached):.1%}", f"{min(reached):.1%}"
            misses = f"{statistics.median(errors):+.1%}", f"{max(errors, key=abs):+.1%}"
            rows.append([scheme, name, *shares, *misses])
    team.close()
    print(tabulate(rows, ["scheme", "batches", "of summed speeds", "worst", "error", "worst"]))


if __name__ == "__main__":
    import_module(__spec__.name).main()  # The ranks cannot import from __main__.
