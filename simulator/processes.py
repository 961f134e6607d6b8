"""Limits on threads and cores, and worker processes for tasks that need no process group.

The workers exit when their parent does.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import torch


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set the number of torch's CPU threads for the duration of a `with` block."""
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def one_thread() -> AbstractContextManager[None]:
    """Limit torch to one CPU thread for the duration of a `with` block.

    Rounding depends on the number of threads, and a result must not depend on the machine's.
    """
    return using_threads(1)


def share_cores_in_turn() -> None:
    """Let this thread, and all that it starts, wait for a core when they wake up.

    By default Linux lets a thread that wakes displace a running one. With four ranks on two cores,
    a small collective then takes over four times as long, probably because gloo's thread spins on a
    lock that the displaced one holds. Ranks that compute a lot were faster with the default.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may refuse, which costs only time.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def local_executor(max_workers: int) -> Iterator[Executor]:
    """Start a pool with a process for each core, up to `max_workers`.

    Unlike the standard pool, it needs no `__main__` guard. An exception in the `with` block kills
    the workers without waiting for their tasks.
    """
    import loky  # Here, so that `make gpu` runs on an image that lacks it.

    workers = max(1, min(max_workers, loky.cpu_count()))
    wait = partial(_wait_for_parent_exit, os.getpid())
    executor = loky.ProcessPoolExecutor(workers, initializer=exit_with_parent, initargs=(wait,))
    try:
        yield executor
    except BaseException:
        executor.shutdown(kill_workers=True)
        raise
    executor.shutdown()


@contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Hold back Ctrl-C until the end of a short `with` block.

    A `KeyboardInterrupt` inside a future's methods can leave its lock taken. Its pool then never
    shuts down.
    """
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield  # No KeyboardInterrupt can come here.
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if received:
            usual(*received[0])


def exit_with_parent(wait_for_parent_exit: Callable[[], object]) -> None:
    """Make this worker process ignore Ctrl-C, which its parent handles, and exit with its parent.

    `wait_for_parent_exit` is called in a background thread, and must block while the parent lives.
    """

    def watch() -> None:
        wait_for_parent_exit()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _wait_for_parent_exit(parent: int) -> None:
    # An orphan is adopted by another process, so its parent id changes.
    while os.getppid() == parent:
        time.sleep(1)
