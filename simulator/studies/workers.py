"""One run of a study as a task for any executor, and the processes that run tasks by default."""

import ctypes
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack
from typing import Any

import cloudpickle

from simulator.processes import local_executor, one_thread
from simulator.studies.stopping import StopIfHopeless, Stopped
from simulator.training.loop import train
from simulator.training.run_file import to_record

# A run seeds the global generators, so an executor's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


def run_task(setting: bytes, choice: bytes) -> dict[str, Any]:
    """Train once, and return the run's record, or the step at which it was stopped.

    Both arguments hold `train`'s, with the study's `timeout` and a trial's `limits`. They come by
    cloudpickle, which carries classes written in a notebook.
    """
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not finite")  # A search is meant to go too far.
        warnings.filterwarnings("ignore", "the standard text")  # The study says so once.
        options = cloudpickle.loads(setting) | cloudpickle.loads(choice)
        timeout, limits = options.pop("timeout"), options.pop("limits", None)
        callbacks = [] if limits is None else [StopIfHopeless(limits, options["steps"])]

        def record(heartbeat: Callable[[object], None]) -> dict[str, Any]:
            with one_thread():
                run = train(**options, callbacks=[heartbeat, *callbacks], progress=False)
                return to_record(vars(run)) | {"cycle": run.cycle}

        try:
            return _unless_it_hangs(record, timeout)
        except Stopped as stopped:
            return dict(zip(("stopped_at", "diverged"), stopped.args, strict=True))


def _unless_it_hangs(work: Callable[[Any], dict[str, Any]], timeout: float) -> dict[str, Any]:
    """Do the work on a thread, and give up if its heartbeat is silent for `timeout` seconds.

    The worker keeps the time, since only it knows when a task has left its executor's queue.
    """
    outcome: Future[dict[str, Any]] = Future()
    last_beat = time.monotonic()

    def heartbeat(_: object) -> None:
        nonlocal last_beat
        last_beat = time.monotonic()

    def attempt() -> None:
        try:
            outcome.set_result(work(heartbeat))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    try:
        while not wait([outcome], min(timeout, 1.0)).done:
            if time.monotonic() - last_beat > timeout:
                raise TimeoutError(f"no step finished within the study's timeout of {timeout:g} s")
    except BaseException:
        # This ends a loop in Python. A thread that is blocked outside Python has to be left.
        ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
        thread.join(1.0)
        raise
    return outcome.result()


class Workers(Executor):
    """Local processes, each in a pool of its own, so that a death fails only the one task.

    A process is replaced once it has died or hung. Tasks start in turn at each call of `dispatch`.
    """

    def __init__(self, count: int) -> None:
        self._slots = [_Slot() for _ in range(count)]
        self._waiting: list[tuple[Future[Any], tuple[Any, ...]]] = []

    def submit(self, *call: Any) -> Future[Any]:  # type: ignore[override]
        self._waiting.append((Future(), call))
        return self._waiting[-1][0]

    def dispatch(self) -> None:
        for slot in self._slots:
            if slot.is_free() and self._waiting:
                slot.start(*self._waiting.pop(0))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for slot in self._slots:
            slot.close()


class _Slot:
    """One process, which starts with its first task."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._pool: Any = None
        self._task: tuple[Future[Any], Future[Any]] | None = None

    def start(self, promised: Future[Any], call: tuple[Any, ...]) -> None:
        self._pool = self._pool or self._stack.enter_context(local_executor(1))
        try:
            self._task = promised, self._pool.submit(*call)
        except BrokenExecutor:  # It died while it had nothing to do.
            self.close()
            self.start(promised, call)

    def is_free(self) -> bool:
        """Whether it can take a task. It first hands on the outcome of one that has finished."""
        if self._task is not None and self._task[1].done():
            promised, finished = self._task
            error = finished.exception()
            if isinstance(error, BrokenExecutor | TimeoutError):
                self.close()
            self._task = None
            if isinstance(error, BrokenExecutor):
                error = ChildProcessError("its worker died, perhaps for lack of memory")
            if error is None:
                promised.set_result(finished.result())
            else:
                promised.set_exception(error)
        return self._task is None

    def close(self) -> None:
        if self._task is not None:  # An idle process ends by itself, and tidies up as it does.
            self._pool.shutdown(kill_workers=True)
        self._stack.close()
        self._pool = self._task = None
