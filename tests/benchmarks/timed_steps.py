"""Times whole optimizer steps on GPT-2-shaped parameters. Runs as each rank, under torchrun.

The paper's own code has our import name, so this file imports `detonation` late and is started by
its path: with the peer's folder on PYTHONPATH it measures the peer, and otherwise us.
"""

import contextlib
import ctypes
import json
import math
import os
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

WIDTH = 768


def gpt2_shapes(layers=12, vocabulary=50257, shards=1):
    block = [(WIDTH,), (WIDTH,)] * 2
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(inputs * WIDTH, outputs * WIDTH), (outputs * WIDTH,)]
    shapes = [(vocabulary, WIDTH), (1024, WIDTH), *block * layers, (WIDTH,), (WIDTH,)]
    return [(-(-rows // shards), *rest) for rows, *rest in shapes]


def our_optimizer(parameters, case):
    import detonation

    os.environ["DETONATION_KERNEL"] = case.get("kernel", "compiled")
    return detonation.Optimizer(parameters, case["scheme"], lr=1e-3)


def peer_optimizer(parameters, case):
    import detonation

    alone, _ = dist.new_subgroups(1)
    return detonation.DeToSGD(
        parameters,
        lr=1e-3,
        sharding_parallel_group=alone,
        replication_parallel_group=dist.group.WORLD,
        replicator=getattr(detonation, case["replicator"])(**case["options"]),
    )


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def temporary_bytes(step, device):
    """How far memory rises during a step: the allocated on a GPU, else the resident."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    step()
    return resident_bytes("VmHWM") - before


def measure(case, noise):
    shapes = gpt2_shapes(**case.get("size", {}))
    shapes = [(math.prod(shape),) for shape in shapes] if case.get("flat") else shapes
    device, finish = noise.device.type, torch.get_device_module(noise.device).synchronize
    parameters = [torch.full(shape, 0.5, requires_grad=True, device=device) for shape in shapes]
    optimizer = (peer_optimizer if "replicator" in case else our_optimizer)(parameters, case)

    adamw = torch.optim.AdamW(parameters, fused=True)  # In turn with it, since a host drifts.

    def timed_step(optimizer=optimizer):
        dist.barrier()
        finish()
        started = time.perf_counter()
        optimizer.step()
        finish()
        return time.perf_counter() - started

    seconds = []
    for _ in range(1 + case["steps"]):
        for parameter in parameters:  # Fresh gradients, far more cheaply than by drawing them.
            start, size = int(torch.randint(2**20, ())), parameter.numel()
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.view(-1).copy_(noise[start : start + size])
        seconds.append((timed_step(), timed_step(adamw)))
    own, fused = map(statistics.median, zip(*seconds[1:], strict=True))
    result = {"seconds": own, "adamw_seconds": fused, "elements": sum(map(math.prod, shapes))}
    if hasattr(optimizer, "traffic"):
        result["collectives"] = optimizer.traffic.collectives / len(seconds)
        result["temporary_bytes"] = temporary_bytes(timed_step, device)
    return result


def main():
    torch.set_num_threads(1)
    cases, device = json.loads(sys.argv[1]), sys.argv[2]
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    noise = torch.randn(50257 * WIDTH + 2**20, device=device)
    with contextlib.redirect_stdout(sys.stderr):
        results = {name: measure(case, noise) for name, case in cases.items()}
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
