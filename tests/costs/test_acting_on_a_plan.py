"""A plan's figures must hold for the run that its lines start."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import detonation as dt
import simulator as sim
from tests.training.toys import regression

SPOT = sim.Cluster(nodes=3, gpus_per_node=8, node_mtbf="8 h")


def advice(*arguments, **options):
    return sim.plan(*arguments, **options).attrs["recommendation"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.parametrize(
    ("changes", "on_failure"),
    [
        ({}, "restart"),
        ({"node_mtbf": "1 h"}, "continue"),
        ({"sites": 2, "wan_bandwidth": "10 Mbps", "wan_latency": "20 ms"}, "restart"),
        ({"speed": [3, 1], "node_mtbf": "1 h"}, "restart"),
        ({"speed": [3, 1]}, "bucket"),
    ],
    ids=["plain", "elastic", "sites", "mixed", "mixed, through a bucket"],
)
def test_the_printed_lines_start_the_run_that_was_priced(changes, on_failure, tmp_path):
    cluster, scheme = sim.Cluster(nodes=2, device="cpu", **changes), "demo:topk=8"
    options = {"batch_size": 2, "accumulate": 2, "on_failure": on_failure}
    if on_failure == "bucket":
        options |= {"on_failure": None, "route": "bucket"}
    options |= dict.fromkeys(["recompute", "offload"], "speed" in changes)
    options["total_tokens"] = 3 * 2 * 2 * 2 * sim.load_workload("vit").seq_len
    *server, line = advice("vit", cluster, [scheme], **options)["launch"]
    port, path = free_port(), f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def start(command, node=0):
        """Only the ports are changed, so that tests can run side by side."""
        command = command.partition("  #")[0].replace("29400", str(port))
        given = {"NODE": str(node), "FIRST_NODE": "127.0.0.1", "PET_MASTER_PORT": str(port)}
        given |= {"REPLICA": str(node), "RUN": (tmp_path / "run").as_uri()}
        given |= {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        given["DETONATION_KERNEL"] = "torch"  # It spares each rank the import of Numba.
        process = subprocess.Popen(
            ["bash", "-c", f"exec {command}"],
            stdout=subprocess.PIPE,
            env=os.environ | given,
            cwd=tmp_path,
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    with ExitStack() as stack:
        for command in server * (on_failure == "continue"):
            start(command).stdout.readline()
        more = " --json" + " --min-replicas 2" * bool(server)
        nodes = [start(line.partition("  #")[0] + more, node) for node in range(2)]
        ran = json.loads(next(node.communicate(timeout=300)[0] for node in nodes))
    found = sim.predict("vit", scheme, cluster, **options)
    assert (ran["steps"], ran["replicas"], bool(ran["members"])) == (3, 2, bool(server))
    assert ran["payload_bytes"] == 3 * found.payload_bytes
    is_saved = "node_mtbf" in changes and on_failure == "restart"
    assert (tmp_path / "checkpoints").exists() == is_saved
    if "speed" in changes:
        assert "--accumulate 3,1 --recompute --offload" in line
        run = sim.train("vit", scheme, cluster, steps=3, batch_size=2, accumulate=[3, 1])
        assert ran["val_loss"] == pytest.approx(run.val_loss, rel=1e-3)


def test_a_bucket_is_priced_by_its_uploads_downloads_and_requests():
    cluster = sim.Cluster(nodes=4, bandwidth="8 Mbps", egress_gb_price=0.1)
    options = {"compute_seconds": 1, "optimizer_seconds": 0, "total_tokens": "1M"}
    options |= {"route": "bucket", "request_seconds": 0.1}
    found = sim.predict([(500, 500)], "diloco:period=10", cluster, **options)
    # One megabyte goes up and three come down, with headers, and five requests follow each other.
    assert 10 * found.comm_seconds == pytest.approx(4 * 1.068 + 0.5, rel=0.005)
    assert found.step_seconds == pytest.approx(1 + found.comm_seconds)
    steps = found.days * 86400 / found.step_seconds
    assert found.bill["egress"] == pytest.approx(0.1 * steps * 4 * 4 * 1.068e-4, rel=0.005)
    assert "elastic copies" in found.memory
    with pytest.raises(ValueError, match="on_failure must be continue"):
        sim.predict("gpt2", "diloco", cluster, route="bucket", on_failure="restart")


def test_plan_says_when_a_bucket_is_good_enough():
    cluster = sim.Cluster(nodes=8, bandwidth="1 Gbps", latency="20 ms")
    for scheme, verdict in [("sparseloco", "good enough"), ("diloco:period=100", "too little")]:
        shown = " ".join(str(sim.plan("olmo-1b", cluster, [scheme], accumulate=16)).split())
        assert re.search(rf"Through a bucket, .* would reach \d+%, which is {verdict}", shown)
    call, *_ = advice("olmo-1b", cluster, ["sparseloco"], route="bucket")["launch"]
    assert "elastic=dt.Elastic(os.environ['RUN'], max_replicas=8)" in call


def test_a_script_is_told_to_be_elastic_and_its_copies_are_priced():
    call, server, start = advice("olmo-1b", SPOT, ["diloco"], on_failure="continue")["launch"]
    assert "elastic=dt.Elastic(" in call and server.startswith("detonation rendezvous")
    assert shlex.split(start)[:4] == ["torchrun", "--standalone", "--nproc-per-node", "8"]
    many = SPOT.replace(nodes=65)
    assert "at most 64" in advice("olmo-1b", many, ["diloco"], on_failure="continue")["launch"][0]

    def memory(scheme):
        return sim.predict("olmo-1b", scheme, SPOT, batch_size=1, on_failure="continue").memory

    prompt, late = memory("diloco"), memory("diloco:delay=1")
    assert prompt["elastic copies"] == prompt["weights"] + prompt["scheme state"]
    once = late["weights"] + late["scheme state"]
    assert late["elastic copies"] == pytest.approx(2 * once + late["gradients"], rel=1e-3)


def test_a_short_run_is_given_no_period_that_it_cannot_hold():
    cluster = sim.Cluster(nodes=32, gpus_per_node=8, bandwidth="100 Mbps", latency="30 ms")
    short = {"total_tokens": "1B", "accumulate": 4, "batch_size": 4}
    table = sim.plan("olmo-1b", cluster, **short)
    offered = map(dt.parse_scheme, table[table.shortlisted].scheme)
    assert max(getattr(scheme, "period", 1) for scheme in offered) <= 120 / 20
    reason = advice("olmo-1b", cluster, ["diloco:period=100"], **short)["reason"]
    assert "replicas meet only 1 times in the run's 120 steps" in reason


def test_a_studys_gap_is_quoted_only_for_its_tuned_options_and_about_its_replicas():
    cluster, asked = sim.Cluster(nodes=2), "diloco:period=2"
    options = {"steps": 40, "trials": 1, "seeds": 2, "executor": ThreadPoolExecutor(1)}
    options["start"] = {asked: ("diloco:outer_lr=0.5", 0.01)}
    study = sim.study(regression(), ["full", asked], cluster, **options)
    tuned = study.runs[asked][0].scheme
    assert tuned != dt.parse_scheme(asked)
    planned = advice("gpt2", cluster, [asked], evidence=study)
    assert dt.parse_scheme(planned["scheme"]) == tuned and "outer_lr" in planned["launch"][0]
    assert "small-scale measurement" in planned["reason"]
    for scheme, nodes, reason in [
        (asked, 2, "it measured the tuned diloco"),
        (f"{asked},outer_lr=5", 2, "it measured the tuned diloco"),
        (tuned, 64, "it has 2 replicas, and this run 64"),
    ]:
        found = sim.predict("gpt2", scheme, cluster.replace(nodes=nodes), evidence=study)
        assert found.loss_gap is None and reason in " ".join(found.assumptions)
    own = advice("gpt2", cluster, [f"{asked},outer_lr=5"], evidence=study)
    assert dt.parse_scheme(own["scheme"]).outer_lr == 5


def test_replicas_that_never_take_the_mean_get_no_published_gap():
    gaps = [sim.predict("olmo-1b", f"diloco:period=30,mix={m}", SPOT).loss_gap for m in (0.5, 1)]
    assert gaps[0] is not None and gaps[1] is None


def test_a_fast_node_that_waits_is_not_busy():
    cluster = sim.Cluster(nodes=3, speed=[8, 2, 1])
    found = sim.predict("gpt2", "nosync", cluster, compute_seconds=1, optimizer_seconds=0)
    assert found.utilisation == pytest.approx((1 / 8 + 1 / 2 + 1) / 3)
    assert sum(found.time.values()) == pytest.approx(found.step_seconds)


def test_when_nothing_fits_it_says_how_much_is_lacking_and_what_is_left_to_try():
    cluster = sim.Cluster(nodes=1, gpus_per_node=4, device="rtx4090")
    shown = " ".join(
        str(sim.plan("llama-8b", cluster, ["full"], batch_size=1, recompute=True)).split()
    )
    assert (
        "the smallest lacks" in shown and "Try a shorter seq_len, or more or larger GPUs." in shown
    )


def test_a_frozen_weight_is_priced_in_its_own_type():
    base = torch.nn.Linear(100, 100, bias=False).bfloat16().requires_grad_(False)
    model = torch.nn.Sequential(base, torch.nn.Linear(100, 1, bias=False))
    assert sim.predict(model, "diloco", sim.Cluster()).memory["weights"] == 2 * 100**2 + 4 * 100
