"""These parts train small models on the device: on real ranks, and in the simulator."""

import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import detonation as dt
import simulator as sim
from tests.backend.processes import launch, started
from tests.backend.ranks import of_every_rank
from tests.backend.toys import Toy, prepared, snapshot, tokens, train
from tests.benchmarks.gpu.machine import device_type
from tests.benchmarks.gpu.records import add_row

DELAYED = "diloco:period=4,delay=3,compress=demo"
SPARSELOCO, MULOCO = "sparseloco:period=4", "muloco:period=4"
RESUMED = ["demo:wire=sign", SPARSELOCO, MULOCO, DELAYED, "random", "powersgd:rank=1"]
# Few steps, since ranks that share a card wait out each other's time slices at every collective.
SAVED_AT, LAST_STEP = 6, 18
SIMULATED = [("demo", False), (SPARSELOCO, False), (MULOCO, False), ("diloco:period=4", True)]
# Signs and top-k turn rounding into other steps, so a GPU's loss is only near the CPU's.
LOSS_TOLERANCE = 0.02


def resume(options):
    """Two ranks resume as two replicas, and as two shards. On one card too, they use NCCL."""
    schemes = [MULOCO] if options.small else RESUMED
    with tempfile.TemporaryDirectory() as folder:
        launch(2, report_resumed, schemes, [1, 2], Path(folder), None)


def gloo_between_replicas(options):
    """Two replicas of two shards resume with gloo between them, and on a GPU NCCL inside each."""
    schemes, shards = ([SPARSELOCO], 1) if options.small else (["demo", SPARSELOCO, DELAYED], 2)
    with tempfile.TemporaryDirectory() as folder:
        launch(2 * shards, report_resumed, schemes, [shards], Path(folder), "gloo")


def report_resumed(schemes, shard_counts, folder, replica_backend):
    expected = {"cuda": f"cuda, {replica_backend or 'nccl'}", "cpu": "cpu, gloo"}[device_type()]
    for number, scheme in enumerate(schemes):
        for shards in shard_counts:
            checkpoint = folder / f"{number}-{shards}"
            row = resumed(scheme, shards, checkpoint, replica_backend=replica_backend)
            row["same bits"] = all(of_every_rank(row["same bits"]))
            has_learnt = row["last loss"] < row["first loss"] / 2
            if dist.get_rank() == 0:
                add_row(row | {"passed": row["same bits"] and has_learnt and row["on"] == expected})


def resumed(scheme, shards, folder, **options):
    """Compare a run that goes on from a save with one that never stopped, with dropout in bf16."""

    def prepare(seed):
        torch.manual_seed(seed)
        return dt.prepare(Toy(0.2), scheme, 0.05, shards=shards, precision="bf16", **options)

    @torch.no_grad()
    def loss():
        with torch.random.fork_rng([opt.device] if opt.device.type == "cuda" else []):
            return model(tokens(0, count=256).to(opt.device)).item()

    model, opt = prepare(seed=0)
    first = loss()
    train(model, opt, SAVED_AT)
    dt.save(folder, model, opt)
    train(model, opt, LAST_STEP)
    unbroken = snapshot(model, opt)
    model, opt = prepare(seed=1)
    dt.load(folder, model, opt)
    train(model, opt, LAST_STEP)
    same = [np.array_equal(values, unbroken[name]) for name, values in snapshot(model, opt).items()]
    return {
        "scheme": scheme,
        "mesh": "x".join(map(str, opt.mesh.shape)),
        "on": f"{opt.device.type}, {dist.get_backend(opt.mesh.get_group('replica'))}",
        "first loss": first,
        "last loss": loss(),
        "same bits": opt.replicas_agree() and all(same),
    }


def simulate(options):
    """`sim.train` reaches the same loss on the device as on the CPU."""
    device, cluster = device_type(), sim.Cluster(nodes=2, gpus_per_node=2)
    for scheme, vmap in SIMULATED[:1] if options.small else SIMULATED:
        settings = {"steps": 2 if options.small else 8, "batch_size": 8, "vmap": vmap}
        on_cpu = sim.train("vit", scheme, cluster, device="cpu", **settings)
        on_device = sim.train("vit", scheme, cluster, device=device, **settings)
        trained_on = next(on_device.model.parameters()).device.type
        is_near = math.isclose(on_device.val_loss, on_cpu.val_loss, rel_tol=LOSS_TOLERANCE)
        add_row(
            {
                "scheme": scheme,
                "vmap": vmap,
                "on": trained_on,
                "loss": on_device.val_loss,
                "loss on the CPU": on_cpu.val_loss,
                "passed": is_near and trained_on == device and not on_device.diverged,
            }
        )


def exit_on_one_rank(options):
    """A rank that calls `sys.exit(1)` ends while its peer trains on, so torchrun would see it."""
    with tempfile.TemporaryDirectory() as folder:
        marker = Path(folder, "exiting")
        with started(Path(folder), 2, train_until_rank_1_exits, marker) as ranks:
            status = ranks[1].wait()
        if not marker.exists():
            raise ChildProcessError("rank 1 ended before it called sys.exit")
        seconds = time.time() - marker.stat().st_mtime
    add_row(
        {"status": status, "seconds from sys.exit(1) to its end": seconds, "passed": status == 1}
    )


def train_until_rank_1_exits(marker):
    model, opt = prepared(DELAYED, shards=1)
    train(model, opt, 5)  # An exchange is under way.
    if dist.get_rank() == 1:
        marker.touch()
        sys.exit(1)
    train(model, opt, 20)
