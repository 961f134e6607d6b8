"""NCCL, on as many GPUs as the machine has, up to four."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import detonation as dt
from simulator.launch.team import run_on_local_ranks
from tests.backend.ranks import run_on
from tests.backend.toys import assert_same, prepared, snapshot, train, weights

GPUS = torch.cuda.device_count()
MESHES = [(1, 1), (2, 1), (1, 2), (2, 2)]
SMOOTH = "full:update=sgd(momentum=0.9)"
SCHEMES = ["demo:wire=sign", "random", "powersgd:rank=1", "diloco:period=4,delay=3,compress=demo"]

pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def launch(function, replicas, shards, *arguments):
    if replicas * shards > GPUS:
        pytest.skip(f"needs {replicas * shards} GPUs")
    return run_on_local_ranks(partial(function, shards, *arguments), replicas * shards, timeout=120)


def smooth_run(shards):
    model, opt = prepared(SMOOTH, shards)
    train(model, opt, 5)
    return opt.device.type, weights(model)


@pytest.mark.parametrize(("replicas", "shards"), MESHES)
def test_gpus_give_the_weights_that_cpus_give(replicas, shards):
    device, actual = launch(smooth_run, replicas, shards)
    assert device == "cuda"
    assert_same(actual, run_on(replicas * shards, smooth_run, shards)[0][1], tolerance=1e-4)


def resume_every_scheme(shards, folder):
    for number, scheme in enumerate(SCHEMES):
        disk = folder / f"{number}-node{dist.get_rank() // shards}"
        model, opt = prepared(scheme, shards, dropout=0.2, precision="bf16")
        train(model, opt, 6)
        dt.save(disk, model, opt)
        with opt.consensus():
            weights(model)
        train(model, opt, 13)
        other, fresh = prepared(scheme, shards, seed=1, dropout=0.2, precision="bf16")
        dt.load(disk, other, fresh)
        train(other, fresh, 13)
        assert_same(snapshot(other, fresh), snapshot(model, opt))
        assert fresh.replicas_agree()
    return fresh.steps_taken


@pytest.mark.parametrize(("replicas", "shards"), MESHES)
def test_replicas_agree_and_resume_bit_for_bit(replicas, shards, tmp_path):
    assert launch(resume_every_scheme, replicas, shards, tmp_path) == 13
