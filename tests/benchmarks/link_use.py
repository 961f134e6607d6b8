"""How well exchanges fill a limited link, and how much of them streaming hides."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

import detonation as dt
from simulator.costs.units import Bandwidth
from simulator.workloads.sampler import Sampler
from tests.benchmarks.links import Links
from tests.benchmarks.virtual_speed import million_lm

RATE = "100 Mbps"
# Each scheme with the rows of its 1024-column matrix, and whether it gathers or reduces.
EXCHANGES = [
    ("full:wire=bf16,update=sgd", 2048, "all_reduce"),
    ("random:fraction=1/4", 3072, "all_reduce"),
    ("demo:topk=1024,wire=fp32", 2048, "all_gather"),
    ("diloco:period=1,inner=sgd", 1024, "all_reduce"),
]
STREAMING = "diloco:period=12,fragments=2,mix=0.5,delay={}"


def time_exchanges():
    nodes = dist.get_world_size()
    for scheme, rows, kind in EXCHANGES:
        weight = torch.zeros(rows, 1024, requires_grad=True)
        weight.grad = torch.randn_like(weight)
        opt, steps, waits = dt.Optimizer([weight], scheme), [], []
        for _ in range(6):
            dist.barrier()
            started, waited = time.perf_counter(), opt.traffic.wait_seconds
            opt.step()
            steps.append(time.perf_counter() - started)
            waits.append(opt.traffic.wait_seconds - waited)
        copies = nodes - 1 if kind == "all_gather" else 2 * (nodes - 1) / nodes
        ideal = copies * opt.traffic.payload_bytes / len(steps) / Bandwidth.parse(RATE)
        yield {
            "scheme": scheme,
            "nodes": nodes,
            "bytes / bandwidth, s": ideal,
            "exchange / that": statistics.median(waits[1:]) / ideal,
            "whole step / that": statistics.median(steps[1:]) / ideal,
        }


def time_streaming():
    """Training with the exchange blocking, delayed, and absent, in turns so that drift cancels."""
    workload = million_lm()
    batches = Sampler(workload).batches(0, dist.get_rank(), dist.get_world_size())
    schemes = {"blocking": STREAMING.format(0), "delayed": STREAMING.format(5), "none": "nosync"}
    runs = {name: dt.prepare(workload.build_model(0), scheme) for name, scheme in schemes.items()}
    seconds = {name: [] for name in runs}
    for _ in range(5):
        for name, (model, opt) in runs.items():
            # After a few steps, a whole cycle: it waits for as many exchanges as it starts.
            for step in range(24):
                if step == 6:
                    started = time.perf_counter()
                workload.loss(model, batches[0]).backward()
                opt.step()
                opt.zero_grad()
                if step == 17:
                    seconds[name].append(time.perf_counter() - started)
            opt.state_dict()  # Leaves nothing on the link for the next run to queue behind.
    cycle = {name: statistics.median(times) for name, times in seconds.items()}
    yield {f"cycle, {name}, s": value for name, value in cycle.items()} | {
        "share hidden": (cycle["blocking"] - cycle["delayed"]) / (cycle["blocking"] - cycle["none"])
    }


def on_links(nodes, function):
    with Links(nodes, RATE) as links:
        return json.loads(links.run([sys.executable, "-m", __spec__.name, function.__name__])[0])


def exchange_rows():
    return on_links(2, time_exchanges) + on_links(4, time_exchanges)


def streaming_rows():
    return on_links(2, time_streaming)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(json.dumps(list(globals()[sys.argv[1]]())))
    dist.destroy_process_group()
