"""Starts ranks as torchrun would: each is a fresh interpreter, and exits as a script does.

NCCL refuses two ranks on one GPU of one host. Where GPUs are too few, it is told that each rank has
a host of its own, and ranks that share a card then talk through loopback.
"""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import torch

ROOT = Path(__file__).parents[2]
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["simulator.launch.warm_up"])
CALL_FUNCTION = """import os, pathlib, pickle, sys
folder = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads((folder / "call").read_bytes())
(folder / f"result{os.environ['RANK']}").write_bytes(pickle.dumps(function(*arguments)))"""


def rank_environments(count, gpus):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for rank in range(count):
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(count),
            "RANK": str(rank),
            "LOCAL_RANK": str(rank % gpus if gpus else rank),
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if count > gpus:
            environment |= {"NCCL_HOSTID": f"host{rank}", "NCCL_IB_DISABLE": "1"}
        yield environment


@contextmanager
def running(count, arguments, *, gpus=None, pythonpath=ROOT, stdout=None):
    """Run Python with these arguments on `count` ranks, which are killed when the block ends.

    The ranks take the first `gpus` cards in turn, or by default all.
    """
    gpus = torch.cuda.device_count() if gpus is None else gpus
    paths = filter(None, [str(pythonpath), os.environ.get("PYTHONPATH")])
    shared = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    ranks = []
    try:
        for environment in rank_environments(count, gpus):
            command = [sys.executable, *arguments]
            ranks.append(subprocess.Popen(command, env=shared | environment, stdout=stdout))
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def started(folder, count, function, *arguments):
    """Call a function on `count` ranks, as `running` does. They leave their results in `folder`."""
    (folder / "call").write_bytes(cloudpickle.dumps((function, arguments)))
    return running(count, ["-c", CALL_FUNCTION, folder])


def wait_for_success(ranks, seconds=240):
    """Return once all have succeeded. The first failure raises, since the others may never end."""
    deadline = time.monotonic() + seconds
    while (statuses := [rank.poll() for rank in ranks]) != [0] * len(ranks):
        if any(statuses):
            raise ChildProcessError(f"the ranks' exit statuses are {statuses}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {seconds} s the ranks' exit statuses are {statuses}")
        time.sleep(0.05)


def launch(count, function, *arguments):
    """Call a function on `count` ranks, and return each one's result."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with started(folder, count, function, *arguments) as ranks:
            wait_for_success(ranks)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(count)]


def run_forked(folder, function, *arguments):
    """Call a function in a new process in `folder`, on the CPU. Return its exit status and errors.

    The process is forked from a server that has imported torch, which saves seconds. Use it where
    the start and the exit of an interpreter are not under test.
    """
    with tempfile.NamedTemporaryFile("r") as errors:
        call = cloudpickle.dumps((function, arguments))
        process = FORKSERVER.Process(target=_call_in, args=(folder, errors.name, call))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return process.exitcode, errors.read()


def _call_in(folder, errors, call):
    function, arguments = pickle.loads(call)
    os.chdir(folder)
    os.environ.update(MPLBACKEND="agg", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    function(*arguments)
