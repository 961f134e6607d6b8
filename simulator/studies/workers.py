"""One run of a study, as a task for any executor, and the executor that is used by default."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import cloudpickle
import loky
import torch

from simulator.training.loop import train
from simulator.training.run_file import to_record

# A run seeds the global generators, so an executor's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


def run_task(setting: bytes, choice: bytes) -> dict[str, Any]:
    """Both hold `train`'s arguments. cloudpickle carries classes written in a notebook."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(), one_thread():
        warnings.filterwarnings("ignore", ".*not finite")  # A search is meant to go too far.
        options = cloudpickle.loads(setting) | cloudpickle.loads(choice)
        return to_record(vars(train(**options, progress=False)))


@contextmanager
def one_thread() -> Iterator[None]:
    """Rounding follows the number of threads, and a result must not depend on the machine's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def local_executor(most: int) -> Iterator[Executor]:
    """A process for each core. Unlike the standard pool, it needs no `__main__` guard."""
    workers = max(1, min(most, loky.cpu_count()))
    executor = loky.ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),))
    try:
        yield executor
    except BaseException:
        executor.shutdown(kill_workers=True)
        raise
    executor.shutdown()


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
