"""`detonation rendezvous` and `detonation train --rendezvous`, as a user runs them."""

import json
import signal
from contextlib import ExitStack

import pytest

import simulator as sim
from tests.cli.test_train import TRAIN, running
from tests.support.elastic.cluster import GENERATOR, until


def test_a_run_goes_on_when_a_node_is_replaced_and_the_simulator_replays_its_log(tmp_path):
    log, saved, scheme = tmp_path / "log.json", tmp_path / "saved", "diloco:period=4,delay=1"
    with ExitStack() as stack:
        meeting = stack.enter_context(running("-m", "simulator", "rendezvous", "--port", 0))
        address = meeting.stdout.readline().split()[-1]
        assert address.startswith("127.0.0.1:")
        options = ["vit", "-s", scheme, "--steps", 80, "--batch-size", 4, "--json"]
        options += ["--rendezvous", address, "--nodes", 2, "--min-replicas", 2, "--log", log]
        options += ["--checkpoint", saved, "--save-every", 4]
        nodes = [stack.enter_context(running(*TRAIN, *options)) for _ in range(2)]
        until(lambda: any(saved.glob("*/manifest.json")), "a checkpoint")
        nodes.pop().send_signal(signal.SIGKILL)
        nodes.append(stack.enter_context(running(*TRAIN, *options)))
        (stayed, said), (came, _) = (node.communicate(timeout=300) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], said
    stayed, came = json.loads(stayed), json.loads(came)

    (_, change) = stayed["members"]
    assert f"At step {change['step']} node {change['joined'][0]} left and" in said
    assert (stayed["steps_here"], came["first_step"]) == (80, change["step"])
    assert came["payload_bytes"] > 0 and stayed["replicas_agree"]
    cluster = sim.Cluster(nodes=2, gpus_per_node=1)
    with GENERATOR:
        run = sim.train("vit", scheme, cluster, steps=80, batch_size=4, members=log)
    assert stayed["val_loss"] == came["val_loss"] == pytest.approx(run.val_loss, rel=1e-3)
