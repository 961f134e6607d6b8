"""What the simulator and the commands store, and what a release reads from it."""

import json
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.multiprocessing
from torch import nn

import detonation as dt
import simulator as sim
from tests.release.e9e681b import methods

COMMAND = [sys.executable, "-P", "-m", "simulator"]
BUILT_IN_WORKLOADS = ["lm", "vit", "seq2seq"]
ELASTIC_SCHEME = "diloco:period=3,delay=1,inner=sgd(momentum=0.5)"
ELASTIC_STEPS, ELASTIC_LR, LEAVES_AT = 36, 0.05, 26
STARTS_AT = (0, 2, 11)  # For each node of the elastic run, the step at which it is started.
LARGEST_VECTOR_BYTES = 8000


def drawn(seed, *shape):
    return torch.tensor(np.random.RandomState(seed).uniform(-1, 1, shape)).float()


def network():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    for seed, weight in enumerate(model.parameters()):
        weight.detach().copy_(drawn(seed, *weight.shape))
    return model


def workload():
    data = torch.utils.data.TensorDataset(drawn(10, 32, 4), drawn(11, 32, 2))
    return sim.Workload(
        model=network,
        train=data,
        validation=data,
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        batch_size=4,
    )


def weights(model):
    return torch.cat([own.flatten() for _, own in sorted(model.state_dict().items())]).tolist()


def sites():
    device = sim.Device(
        name="my-card",
        tflops=120,
        memory="24 GiB",
        memory_bandwidth="900 GB/s",
        fp32_tflops=30,
        link_bandwidth="20 GB/s",
        link_latency="3 us",
        efficiency=0.5,
    )
    return sim.Cluster(
        nodes=4,
        gpus_per_node=2,
        bandwidth="25 Gbps",
        latency="0.2 ms",
        device=device,
        intra_bandwidth="10 GB/s",
        intra_latency="5 us",
        backend="gloo",
        transport="rdma",
        sites=2,
        wan_bandwidth=["1 Gbps", "400 Mbps"],
        wan_latency=[["0 ms", "40 ms"], ["40 ms", "0 ms"]],
        gpu_hour_price=1.5,
        egress_gb_price=0.02,
        node_mtbf="2000 h",
        restart_time="7 min",
    )


def simulate():
    """Train a user's schemes in a run that has every part which a saved run may have."""

    def mark(seen):
        return {"mark": seen.step + seen.metrics["loss"] + weights(seen.model)[0]}

    return sim.train(
        workload(),
        methods.Thinned(stride=3),
        sim.Cluster(nodes=3, gpus_per_node=2, bandwidth="10 Mbps"),
        steps=8,
        seed=2,
        param_groups=[{"params": ["2.*"], "scheme": methods.Flattened(), "lr": 0.02}],
        members={3: [0, 2], 6: [0, 1, 2]},
        eval_every=4,
        compute_seconds=0.5,
        callbacks=[mark],
        compression_error=True,
    )


def describe_run(run):
    errors = run.compression_error
    return {
        "facts": [run.workload, str(run.scheme), run.lr, run.seed, run.diverged, run.cycle],
        "cluster": [run.cluster.nodes, run.cluster.gpus_per_node, float(run.cluster.bandwidth)],
        "members": [[own.step, list(own.nodes), list(own.joined)] for own in run.members],
        "history": run.history.to_dict("list"),
        "compression_error": None if errors is None else errors.to_dict("list"),
        "tensors": sorted(run.model.state_dict()),
    }


def study(folder, executor):
    schemes = {"baseline": "full", "demo": "demo:topk=3", "own": dt.Full(update=methods.Damped())}
    options = {"steps": 4, "trials": 2, "seeds": 2, "folder": folder, "executor": executor}
    with warnings.catch_warnings(action="ignore"):  # So short a search ends at its edges.
        return sim.study(workload(), schemes, sim.Cluster(bandwidth="1 Mbps"), **options)


def describe_study(found):
    runs = {label: list(map(describe_run, own)) for label, own in found.runs.items()}
    return {"table": found.table.to_dict("list"), "trials": found.trials.to_dict("list")} | runs


def pattern(weight):
    """These values take up next to no room in an archive."""
    return (torch.arange(weight.numel()) % 7 / 8).view(weight.shape)


def replay(members):
    """As in the real run, each node always trains on the example that has its number."""
    return sim.train(
        workload(),
        ELASTIC_SCHEME,
        sim.Cluster(nodes=len(STARTS_AT)),
        steps=ELASTIC_STEPS,
        lr=ELASTIC_LR,
        schedule="constant",
        batch_size=1,
        partition=[[node] for node in range(len(STARTS_AT))],
        members=members,
    )


def _elastic_node(number, address, step, ready, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    work, prepare = workload(), dt.prepare  # Its import is slow, and must not delay a join.
    ready.wait()
    while step.value < STARTS_AT[number]:
        time.sleep(0.05)
    log = None if number else folder / "members.json"
    elastic = dt.Elastic(address, max_replicas=len(STARTS_AT), log=log)
    model, opt = prepare(network(), ELASTIC_SCHEME, ELASTIC_LR, elastic=elastic, timeout=120)
    while opt.steps_taken < (LEAVES_AT if number == 1 else ELASTIC_STEPS):
        work.loss(model, work.train[opt.node : opt.node + 1]).backward()
        opt.step()
        opt.zero_grad()
        step.value = opt.steps_taken
        time.sleep(0.5)
    if number != 1:
        with opt.consensus():
            members = [[own.step, own.nodes, own.joined] for own in opt.members]
            ending = {"weights": weights(model), "members": members}
    if number == 0:
        (folder / "elastic.json").write_text(json.dumps(ending))
    opt.leave()


def _record_elastic_run(folder):
    """Two nodes join a real run on the loopback interface, and one of them leaves again."""
    context = torch.multiprocessing.get_context("spawn")
    step, ready = context.Value("i", 0), context.Barrier(len(STARTS_AT))
    serve = [*COMMAND, "rendezvous", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as rendezvous:
        try:
            given = rendezvous.stdout.readline().split()[-1], step, ready, folder
            torch.multiprocessing.spawn(_elastic_node, given, nprocs=len(STARTS_AT))
        finally:
            rendezvous.terminate()


def _record_vectors(folder):
    """One small vector is kept for each scheme, if possible of a late step that sends bytes."""
    subprocess.run([*COMMAND, "vectors", folder], check=True)
    index, kept = json.loads((folder / "vectors.json").read_text()), {}
    for vector in sorted(index["vectors"], key=_interest):
        if (folder / vector["file"]).stat().st_size <= LARGEST_VECTOR_BYTES:
            kept[vector["file"].rpartition("-")[0]] = vector
    for vector in index["vectors"]:
        if vector not in kept.values():
            (folder / vector["file"]).unlink()
    index["vectors"] = [vector for vector in index["vectors"] if vector in kept.values()]
    (folder / "vectors.json").write_text(json.dumps(index, indent=1))


def _interest(vector):
    sends = any(vector["payload_bytes"])
    return vector["step"] > 0, vector["replicas"] > 1, sends, vector["shards"] > 1, vector["step"]


def record(folder):
    folder.mkdir()
    sites().save(folder / "sites.toml")
    run = simulate()
    run.save(folder / "run.safetensors")
    (folder / "run.json").write_text(
        json.dumps(describe_run(run) | {"weights": weights(run.model)})
    )
    for name in BUILT_IN_WORKLOADS:
        run = sim.train(sim.load_workload(name, layers=1), "full", steps=1, batch_size=1)
        for weight in run.model.parameters():
            weight.detach().copy_(pattern(weight))
        run.save(folder / f"{name}.safetensors")
    with ThreadPoolExecutor(1) as executor:
        found = study(folder / "study", executor)
    (folder / "study.json").write_text(json.dumps(describe_study(found)))
    _record_elastic_run(folder)
    _record_vectors(folder / "vectors")
