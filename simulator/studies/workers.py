"""Carries out one run of a study on any executor, and provides the default executor."""

import ctypes
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack
from typing import Any

import cloudpickle

from simulator.processes import deferring_ctrl_c, local_executor, one_thread
from simulator.studies.stopping import StopIfHopeless, Stopped
from simulator.training.loop import train
from simulator.training.run_file import to_record

# A run seeds the global generators, so an executor's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


def run_task(setting: bytes, arguments: bytes) -> dict[str, Any]:
    """Train once, and return the run's record, or the step at which it was stopped.

    `setting` holds the options of `train` that all tasks share, and the study's `timeout`.
    `arguments` holds this task's, and a trial's `limits`. Both are pickled by cloudpickle, which
    carries classes that were written in a notebook.
    """
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not finite")  # A search is meant to go too far.
        warnings.filterwarnings("ignore", "the standard text")  # The study says so once.
        options = cloudpickle.loads(setting) | cloudpickle.loads(arguments)
        timeout, limits = options.pop("timeout"), options.pop("limits", None)
        callbacks = [] if limits is None else [StopIfHopeless(limits, options["steps"])]

        def train_and_record(heartbeat: Callable[[object], None]) -> dict[str, Any]:
            with one_thread():
                run = train(**options, callbacks=[heartbeat, *callbacks], progress=False)
                return to_record(vars(run)) | {"cycle": run.cycle}

        try:
            return _run_with_watchdog(train_and_record, timeout)
        except Stopped as stopped:
            return dict(zip(("stopped_at", "diverged"), stopped.args, strict=True))


def _run_with_watchdog(work: Callable[[Any], dict[str, Any]], timeout: float) -> dict[str, Any]:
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
    """This executor runs tasks in local processes, and survives the death of any of them.

    Each process has a pool to itself, since a death breaks the whole of a pool.

    A process is replaced once it has died or hung. Tasks start in turn at each call of `dispatch`.
    """

    def __init__(self, count: int) -> None:
        self._slots = [_Slot() for _ in range(count)]
        self._waiting: list[tuple[Future[Any], tuple[Any, ...]]] = []

    def submit(self, *call: Any) -> Future[Any]:  # type: ignore[override]
        self._waiting.append((Future(), call))
        return self._waiting[-1][0]

    def dispatch(self) -> None:
        """Pass on the outcomes of finished tasks, and give waiting tasks to the free processes."""
        with deferring_ctrl_c():
            for slot in self._slots:
                if slot.is_free() and self._waiting:
                    slot.start(*self._waiting.pop(0))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for slot in self._slots:
            slot.close()


class _Slot:
    """A slot holds one worker process, which starts with its first task."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._pool: Any = None
        # The future that `Workers.submit` returned, and the pool's future for the same task.
        self._task: tuple[Future[Any], Future[Any]] | None = None

    def start(self, caller_future: Future[Any], call: tuple[Any, ...]) -> None:
        self._pool = self._pool or self._stack.enter_context(local_executor(1))
        try:
            self._task = caller_future, self._pool.submit(*call)
        except BrokenExecutor:  # It died while it had nothing to do.
            self.close()
            self.start(caller_future, call)

    def is_free(self) -> bool:
        """Return whether a task can start, after passing on the outcome of a finished one."""
        if self._task is not None and self._task[1].done():
            caller_future, finished = self._task
            error = finished.exception()
            if isinstance(error, BrokenExecutor | TimeoutError):
                self.close()
            self._task = None
            if isinstance(error, BrokenExecutor):
                error = ChildProcessError("its worker died, perhaps for lack of memory")
            if error is None:
                caller_future.set_result(finished.result())
            else:
                caller_future.set_exception(error)
        return self._task is None

    def close(self) -> None:
        if self._task is not None:  # An idle process ends by itself, and tidies up as it does.
            self._pool.shutdown(kill_workers=True)
        self._stack.close()
        self._pool = self._task = None
