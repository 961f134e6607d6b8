"""Ranks that are processes on this machine, in one process group on the loopback interface.

Importing torch takes seconds, so they are forked from a process that has done it, and may serve one
call after another. They never outlive the process that started them.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import cloudpickle
import torch
import torch.distributed as dist

import detonation as dt
from detonation.driver import ORDERED_LAUNCHES, naming_lost_peers
from simulator.costs.units import Size
from simulator.processes import follow
from simulator.training.footprint import BYTES_A_PROCESS, machine_memory

Result = TypeVar("Result")

MAX_RANKS = 64
_GRACE_SECONDS = 0.5


class WorkerError(RuntimeError):
    """A rank raised, died or hung. `plain` is the cause, if it needs no traceback."""

    def __init__(self, text: str, plain: Exception | None = None) -> None:
        super().__init__(text)
        self.plain = plain


class Team:
    """`size` ranks, each holding one `factory()`. A failure ends them all.

    A call, and a wait for another rank, may take `timeout_seconds`. For one long job, `single_use`
    lifts the first limit, and forks this very process where that is safe, which is quicker than
    starting a server. With `gpus`, ranks see the GPUs, and meet through NCCL if each has its own.
    """

    def __init__(
        self,
        size: int,
        factory: Callable[[], Any],
        timeout_seconds: float,
        single_use: bool = False,
        gpus: bool = False,
    ) -> None:
        self.timeout_seconds = None if single_use else timeout_seconds
        self._folder = tempfile.TemporaryDirectory(prefix="detonation-")
        self._pipes: list[Connection] = []
        self._workers: list[multiprocessing.process.BaseProcess] = []
        is_connected = dist.is_initialized() or torch.cuda.is_initialized()
        forks = single_use and sys.platform == "linux" and not is_connected
        context: Any = multiprocessing.get_context("fork" if forks else "forkserver")
        context.set_forkserver_preload([f"{__package__}.warm_up"])
        if forks:
            dt.prepare  # noqa: B018  Imports FSDP once, for all ranks.
        # Otherwise each worker would run the user's script again. cloudpickle sends what it needs.
        no_script = patch.dict(sys.modules, __main__=type(sys)("__main__"))
        # multiprocessing would read "" as the folder where Python began, not the present one.
        same_imports = patch.object(sys, "path", [entry or str(Path.cwd()) for entry in sys.path])
        store = Path(self._folder.name, "store")
        with no_script, same_imports:
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (theirs, rank, size, store, factory, timeout_seconds, gpus)
                worker = context.Process(target=_serve, args=arguments, daemon=True)
                worker.start()
                theirs.close()
                self._pipes.append(ours)
                self._workers.append(worker)

    @property
    def is_alive(self) -> bool:
        return bool(self._workers)

    def call(self, method: str, *shared: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Call a method on every rank. With `each`, a rank's own entry is the first argument."""
        try:
            for rank, pipe in enumerate(self._pipes):
                arguments = shared if each is None else (each[rank], *shared)
                pipe.send_bytes(cloudpickle.dumps((method, arguments)))
            return self._collect(method)
        except BaseException:
            self.close()  # The others may be waiting in a collective that will never finish.
            raise

    def _collect(self, method: str) -> list[Any]:
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results: dict[int, Any] = {}
        failures: list[WorkerError] = []
        # One failure makes the other ranks fail, so wait a moment to be sure of having its cause.
        while waiting and (
            ready := wait(list(waiting), _GRACE_SECONDS if failures else self.timeout_seconds)
        ):
            for pipe in ready:
                assert isinstance(pipe, Connection)
                rank = waiting.pop(pipe)
                try:
                    results[rank], trace, plain = pipe.recv()
                except (EOFError, ConnectionError):
                    fate = ChildProcessError(f"rank {rank} {self._fate(rank)}")
                    raise WorkerError(f"rank {rank} died in {method}", fate) from None
                failures += [WorkerError(f"on rank {rank}:\n{trace}", plain)] if trace else []
        if failures:
            raise min(failures, key=lambda failure: isinstance(failure.plain, dist.DistError))
        if waiting:
            ranks = ", ".join(map(str, waiting.values()))
            raise WorkerError(f"ranks {ranks} hung in {method} for {self.timeout_seconds} s")
        return [results[rank] for rank in sorted(results)]

    def _fate(self, rank: int) -> str:
        self._workers[rank].join()
        code = self._workers[rank].exitcode or 0
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker, pipe in zip(self._workers, self._pipes, strict=True):
            worker.join()
            pipe.close()
        self._workers, self._pipes = [], []
        self._folder.cleanup()


class Caller:
    def run(self, function: Callable[[], Result]) -> Result:
        return function()


def run_on_local_ranks(function: Callable[[], Result], ranks: int, timeout: float) -> Result:
    """Rank 0's result. The first failure ends all ranks, and is raised here."""
    most = int(min(MAX_RANKS, machine_memory() // BYTES_A_PROCESS))
    if ranks > most:
        raise ValueError(
            f"{ranks:,} ranks need about {Size(ranks * BYTES_A_PROCESS)}, and this machine can run"
            f" {most}; use torchrun on several machines, or simulate them with compare"
        )
    with closing(Team(ranks, Caller, timeout, single_use=True, gpus=True)) as team:
        try:
            return team.call("run", function)[0]
        except WorkerError as error:
            raise error.plain or error from None


def _serve(
    pipe: Connection,
    rank: int,
    size: int,
    store: Path,
    factory: Callable[[], Any],
    timeout: float,
    takes_gpus: bool,
) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    follow(parent.join)
    gc.freeze()  # A collection would otherwise copy every page shared with the parent.
    torch.set_num_threads(1)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback
    )
    os.environ.update({} if takes_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    os.environ.setdefault(ORDERED_LAUNCHES, "1")
    backend = "nccl" if torch.cuda.device_count() >= size and dist.is_nccl_available() else "gloo"
    served = None
    while True:
        try:
            request = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            if served is None:
                with naming_lost_peers("rank"):
                    dist.init_process_group(
                        backend, store.as_uri(), timedelta(seconds=timeout), size, rank
                    )
                served = factory()
            method, arguments = cloudpickle.loads(request)
            pipe.send((getattr(served, method)(*arguments), None, None))
        except Exception as error:
            kinds = (ValueError, OSError, dist.DistNetworkError)
            plain = next((kind(str(error)) for kind in kinds if isinstance(error, kind)), None)
            pipe.send((None, traceback.format_exc(), plain))
