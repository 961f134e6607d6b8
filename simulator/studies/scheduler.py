"""Hands each search's tasks to an executor, and their outcomes back, until none is left."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import suppress
from typing import Any

import cloudpickle

from simulator.studies.search import Search, Task
from simulator.studies.workers import Workers, run_task

_POLL_SECONDS = 0.02


def carry_out(
    searches: Sequence[Search],
    target: Callable[[], float],
    pool: Executor,
    setting: bytes,
    bar: Any,
) -> None:
    """`target` gives the loss that longer runs must reach, which is infinite until it is known."""
    running: list[tuple[Search, Task, Any]] = []

    def start_idle_searches() -> None:
        for search in searches:
            if all(own is not search for own, _, _ in running):
                for task in search.tasks(target()):
                    future = pool.submit(run_task, setting, cloudpickle.dumps(task.arguments))
                    running.append((search, task, future))
        bar.total = max(bar.total, bar.n + len(running))  # Longer runs are not known in advance.

    bar.total = sum(search.most_tasks_left() for search in searches)
    try:
        start_idle_searches()
        while running:
            if isinstance(pool, Workers):
                pool.dispatch()
            # Polling needs only `done`, so submitit's jobs serve as well as futures.
            finished = [own for own in running if own[2].done()]
            for own in finished:
                running.remove(own)
                _hand_back(*own)
                bar.update()
            if finished:
                start_idle_searches()
            else:
                time.sleep(_POLL_SECONDS)
    except BaseException:
        for search, task, future in running:
            with suppress(Exception):  # The first failure is the one to raise.
                if future.done():
                    search.keep(task, future.result())
                future.cancel()
        raise


def _hand_back(search: Search, task: Task, future: Any) -> None:
    try:
        outcome = future.result()
    except (BrokenExecutor, CancelledError):  # The user's executor is gone, by no task's fault.
        raise
    except Exception as error:
        search.fail(task, error)
    else:
        search.keep(task, outcome)
