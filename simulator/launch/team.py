"""Starts ranks as processes on this machine, in one process group on the loopback interface.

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

import detonation as dt
from detonation.driver import ORDERED_LAUNCHES, naming_lost_peers
from simulator.costs.units import Size
from simulator.processes import exit_with_parent, share_cores_in_turn
from simulator.training.footprint import BYTES_PER_PROCESS, machine_memory

Result = TypeVar("Result")

MAX_RANKS = 64
_GRACE_SECONDS = 0.5


class WorkerError(RuntimeError):
    """Reports that a rank raised, died or hung.

    `cause` is an error that can be shown in its place, if the failure needs no traceback.
    """

    def __init__(self, text: str, cause: Exception | None = None) -> None:
        super().__init__(text)
        self.cause = cause


class Team:
    """A team is a pool of `size` local ranks, each holding one object made by `factory()`.

    `call` runs a method of that object on every rank. A failure on any rank ends them all.

    A call, and a wait for another rank, may take `timeout_seconds`. For one long job, `single_use`
    lifts the first limit, and forks this very process where that is safe, which is quicker than
    starting a server. With `gpus`, ranks see the GPUs, and meet through NCCL if each has its own.
    `tiny_steps` says that ranks mostly exchange, and compute little. If they also outnumber the
    cores, they are then scheduled by `share_cores_in_turn`.
    """

    def __init__(
        self,
        size: int,
        factory: Callable[[], Any],
        timeout_seconds: float,
        single_use: bool = False,
        gpus: bool = False,
        tiny_steps: bool = False,
    ) -> None:
        self.timeout_seconds = None if single_use else timeout_seconds
        self._folder = tempfile.TemporaryDirectory(prefix="detonation-")
        self._pipes: list[Connection] = []
        self._workers: list[multiprocessing.process.BaseProcess] = []
        # A process group's threads and a CUDA context do not survive a fork.
        is_connected = dist.is_initialized() or torch.cuda.is_initialized()
        forks = single_use and sys.platform == "linux" and not is_connected
        context: Any = multiprocessing.get_context("fork" if forks else "forkserver")
        context.set_forkserver_preload([f"{__package__}.warm_up"])
        if forks:
            dt.prepare  # noqa: B018  Imports FSDP once, for all ranks.
        store = Path(self._folder.name, "store")
        with _imports_for_workers():
            for rank in range(size):
                parent_end, worker_end = context.Pipe()
                options = (factory, timeout_seconds, gpus, tiny_steps)
                arguments = (worker_end, rank, size, store, *options)
                worker = context.Process(target=_serve, args=arguments, daemon=True)
                worker.start()
                worker_end.close()
                self._pipes.append(parent_end)
                self._workers.append(worker)

    @property
    def is_alive(self) -> bool:
        return bool(self._workers)

    def call(self, method: str, *shared: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Call a method on every rank, and return the results in the order of the ranks.

        Every rank gets the `shared` arguments. With `each`, its entry of that comes before them.
        """
        try:
            for rank, pipe in enumerate(self._pipes):
                arguments = shared if each is None else (each[rank], *shared)
                pipe.send_bytes(cloudpickle.dumps((method, arguments)))
            return self._collect(method)
        except BaseException:
            self.close()  # The others may be waiting in a collective that will never finish.
            raise

    def _collect(self, method: str) -> list[Any]:
        """Wait for every rank's reply to a call, and raise if any failed, died or hung."""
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
                    results[rank], trace, cause = pipe.recv()
                except (EOFError, ConnectionError):
                    death = ChildProcessError(f"rank {rank} {self._describe_exit(rank)}")
                    raise WorkerError(f"rank {rank} died in {method}", death) from None
                if trace:
                    failures.append(WorkerError(f"on rank {rank}:\n{trace}", cause))
        if failures:
            # A lost connection is usually the effect of another rank's failure, so it comes last.
            raise min(failures, key=lambda failure: isinstance(failure.cause, dist.DistError))
        if waiting:
            ranks = ", ".join(map(str, waiting.values()))
            raise WorkerError(f"ranks {ranks} hung in {method} for {self.timeout_seconds} s")
        return [results[rank] for rank in sorted(results)]

    def _describe_exit(self, rank: int) -> str:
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


@contextmanager
def _imports_for_workers() -> Iterator[None]:
    """Adjust the main module and the import path, which multiprocessing passes to new workers."""
    main, path = sys.modules["__main__"], sys.path
    # multiprocessing would read "" as the folder where Python began, not the present one.
    sys.path = [entry or str(Path.cwd()) for entry in path]
    # Otherwise each worker would run the user's script again. cloudpickle sends what it needs.
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"], sys.path = main, path


class _FunctionRunner:
    """A rank holds one of these in order to run whatever function it is sent."""

    def run(self, function: Callable[[], Result]) -> Result:
        return function()


def run_on_local_ranks(function: Callable[[], Result], ranks: int, timeout: float) -> Result:
    """Run a function on so many new local ranks, and return rank 0's result.

    The first failure ends all ranks, and is raised here.
    """
    max_ranks = int(min(MAX_RANKS, machine_memory() // BYTES_PER_PROCESS))
    if ranks > max_ranks:
        raise ValueError(
            f"{ranks:,} ranks need about {Size(ranks * BYTES_PER_PROCESS)}, and this machine"
            f" can run {max_ranks}; use torchrun on several machines, or simulate them with compare"
        )
    with closing(Team(ranks, _FunctionRunner, timeout, single_use=True, gpus=True)) as team:
        try:
            return team.call("run", function)[0]
        except WorkerError as error:
            raise error.cause or error from None


def _serve(
    pipe: Connection,
    rank: int,
    size: int,
    store: Path,
    factory: Callable[[], Any],
    timeout: float,
    takes_gpus: bool,
    has_tiny_steps: bool,
) -> None:
    """Run one worker: answer the parent's calls until the pipe closes.

    Each reply holds a result, a traceback and a `WorkerError.cause`, any of which may be None.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_with_parent(parent.join)
    gc.freeze()  # A collection would otherwise copy every page shared with the parent.
    torch.set_num_threads(1)
    if has_tiny_steps and size > (os.cpu_count() or 1):
        share_cores_in_turn()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback
    )
    if not takes_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault(ORDERED_LAUNCHES, "1")
    backend = "nccl" if torch.cuda.device_count() >= size and dist.is_nccl_available() else "gloo"
    instance = None
    while True:
        try:
            request = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            if instance is None:  # This waits for the first call, whose reply can report a failure.
                with naming_lost_peers("rank"):
                    dist.init_process_group(
                        backend, store.as_uri(), timedelta(seconds=timeout), size, rank
                    )
                instance = factory()
            method, arguments = cloudpickle.loads(request)
            pipe.send((getattr(instance, method)(*arguments), None, None))
        except Exception as error:
            kinds = (ValueError, OSError, dist.DistNetworkError)
            cause = next((kind(str(error)) for kind in kinds if isinstance(error, kind)), None)
            pipe.send((None, traceback.format_exc(), cause))
