"""Long-lived worker processes in one gloo process group, on the loopback interface.

Importing torch takes seconds, so workers are forked from a server that has done it once, and
serve one example after another.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch
import torch.distributed as dist


class WorkerError(RuntimeError):
    """A rank raised, died or hung."""


class Team:
    """`size` ranks, each holding one `factory()`. A failure ends them all."""

    def __init__(self, size: int, factory: Callable[[], Any], timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._folder = tempfile.TemporaryDirectory(prefix="detonation-verify-")
        self.folder = Path(self._folder.name)
        self._pipes: list[Connection] = []
        self._workers: list[multiprocessing.process.BaseProcess] = []
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([f"{__package__}.warm_up"])
        # Otherwise each worker would run the user's script again. cloudpickle sends what it needs.
        no_script = patch.dict(sys.modules, __main__=type(sys)("__main__"))
        # multiprocessing would read "" as the folder where Python began, not the present one.
        same_imports = patch.object(sys, "path", [entry or str(Path.cwd()) for entry in sys.path])
        with no_script, same_imports:
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (theirs, rank, size, self.folder / "store", factory)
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
        results: dict[int, Any] = {}
        while waiting := {p: rank for rank, p in enumerate(self._pipes) if rank not in results}:
            ready: list[Any] = wait(list(waiting), self.timeout_seconds)
            if not ready:
                ranks = ", ".join(map(str, waiting.values()))
                raise WorkerError(f"ranks {ranks} hung in {method} for {self.timeout_seconds} s")
            for pipe in ready:
                try:
                    succeeded, results[waiting[pipe]] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise WorkerError(f"rank {waiting[pipe]} died in {method}") from None
                if not succeeded:
                    raise WorkerError(f"on rank {waiting[pipe]}:\n{results[waiting[pipe]]}")
        return [results[rank] for rank in sorted(results)]

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker, pipe in zip(self._workers, self._pipes, strict=True):
            worker.join()
            pipe.close()
        self._workers, self._pipes = [], []
        self._folder.cleanup()


def _serve(pipe: Connection, rank: int, size: int, store: Path, factory: Callable[[], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    gc.freeze()  # A collection would otherwise copy every page shared with the server.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size)
    served = factory()
    while True:
        try:
            request = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            method, arguments = cloudpickle.loads(request)
            pipe.send((True, getattr(served, method)(*arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))
