"""Runs a function on ranks that are processes on this machine, and never outlive this one."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from simulator.costs.units import Size
from simulator.training.footprint import machine_memory

Result = TypeVar("Result")

MAX_RANKS = 64
BYTES_A_RANK = 400e6  # torch, a built-in workload and its activations.
_GRACE_SECONDS = 0.5


def run_on_local_ranks(function: Callable[[], Result], ranks: int, timeout: float) -> Result:
    """Rank 0's result. The first failure ends all ranks, and is raised here.

    Ranks take a GPU each if there are enough, and otherwise one CPU thread each.
    """
    most = int(min(MAX_RANKS, machine_memory() // BYTES_A_RANK))
    if ranks > most:
        raise ValueError(
            f"{ranks:,} ranks need about {Size(ranks * BYTES_A_RANK)}, and this machine can run"
            f" {most}; use torchrun on several machines, or simulate them with compare"
        )
    # A fork saves each rank the seconds of importing torch, but must not copy live connections.
    forks = sys.platform == "linux" and not (dist.is_initialized() or torch.cuda.is_initialized())
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    for shared in ("torch._dynamo", "detonation.backend.preparation") if forks else ():
        import_module(shared)

    processes: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="detonation-") as folder:
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                arguments = (function, rank, ranks, Path(folder, "store"), timeout, writer)
                processes[reader] = context.Process(target=_serve, args=arguments)
                processes[reader].start()
                writer.close()
            return _collect(processes)
        finally:
            started = [process for process in processes.values() if process.pid]
            for process in started:
                process.kill()
            for process in started:
                process.join()


def _collect(processes: dict[Connection, BaseProcess]) -> Any:
    ranks = {pipe: rank for rank, pipe in enumerate(processes)}
    results: dict[int, Any] = {}
    failures: list[Exception] = []
    # One failure makes the other ranks fail, so wait a moment to be sure of having its cause.
    while ranks and (ready := wait(list(ranks), _GRACE_SECONDS if failures else None)):
        for pipe in ready:
            assert isinstance(pipe, Connection)
            rank = ranks.pop(pipe)
            try:
                results[rank], failure = pipe.recv()
            except EOFError:
                processes[pipe].join()
                raise ChildProcessError(f"rank {rank} {_fate(processes[pipe])}") from None
            failures += [failure] if failure else []
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, RuntimeError))
    return results[0]


def _fate(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def _serve(
    function: Callable[[], Any],
    rank: int,
    ranks: int,
    store: Path,
    timeout: float,
    pipe: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    watchdog = threading.Thread(target=_end_with_parent, daemon=True)
    watchdog.start()
    torch.set_num_threads(1)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback
    )
    try:
        dist.init_process_group(
            "nccl" if torch.cuda.device_count() >= ranks and dist.is_nccl_available() else "gloo",
            init_method=store.as_uri(),
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=timeout),
        )
        pipe.send((function(), None))
    except (ValueError, OSError, dist.DistNetworkError) as error:
        pipe.send((None, error))
    except Exception:
        pipe.send((None, RuntimeError(f"on rank {rank}:\n{traceback.format_exc()}")))
    watchdog.join()  # Leaving now would break the connections of ranks that are still at work.


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
