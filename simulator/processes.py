"""Worker processes for tasks that need no process group. They never outlive their parent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def one_thread() -> AbstractContextManager[None]:
    """Rounding follows the number of threads, and a result must not depend on the machine's."""
    return using_threads(1)


@contextmanager
def local_executor(most: int) -> Iterator[Executor]:
    """A process for each core. Unlike the standard pool, it needs no `__main__` guard."""
    import loky  # Here, so that `make gpu` runs on an image that lacks it.

    workers = max(1, min(most, loky.cpu_count()))
    outlive = partial(_outlive, os.getpid())
    executor = loky.ProcessPoolExecutor(workers, initializer=follow, initargs=(outlive,))
    try:
        yield executor
    except BaseException:
        executor.shutdown(kill_workers=True)
        raise
    executor.shutdown()


def follow(outlive_parent: Callable[[], object]) -> None:
    """In a worker: leave Ctrl-C to the parent, and end when `outlive_parent()` returns."""

    def watch() -> None:
        outlive_parent()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _outlive(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
