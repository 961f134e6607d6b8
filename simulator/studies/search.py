"""One scheme's part of a study: its trials, its best setting on fresh seeds, and longer runs.

What is still to do follows from the folder, and from the runs that have failed in this call.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from detonation.driver import qualified_text
from simulator.studies import stopping
from simulator.studies.checksums import without_addresses
from simulator.studies.extension import ladder, length_to_target
from simulator.studies.folder import Folder
from simulator.studies.naming import hidden_options, subfolder
from simulator.studies.proposals import propose, wave_of
from simulator.studies.space import Point, Space

SEARCH_SEED = 0


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What every scheme of a study is given."""

    steps: int
    trials: int
    seeds: list[int]
    eval_every: int
    extend: float


class Task(NamedTuple):
    """One run: the file for its result, its point in the space, and its arguments to `run_task`."""

    file: str
    point: Point
    arguments: dict[str, Any]


class _Needs(Exception):
    """A loss was asked for that these tasks must first find. Its arguments are the tasks."""


class Search:
    def __init__(self, space: Space, store: Folder, budget: Budget) -> None:
        self.space, self._store, self._budget = space, store, budget
        self._trials = range(budget.trials if space.ranges else 1)
        self.folder = subfolder(space, store, budget.trials)
        self._records: dict[str, dict[str, Any]] = {}  # Those that were read or made, by file.
        self._errors: dict[str, Exception] = {}  # Of the failures that are not in the folder.
        self._longer: int | None = None  # The steps with which it reached the baseline's loss.

    def tasks(self, target: float) -> list[Task]:
        """Those that can start now. None of its own may be running."""
        if undone := self._undone():
            return self._next_trials(undone)
        if self._errors and not self._has_finished_a_trial():
            raise self._explained([*self._errors.values()], "no trial ran to its end")
        try:
            losses = self._losses(self._budget.seeds)
            if all(file in self._errors for file in self._run_files()):
                errors = [self._errors[file] for file in self._run_files()]
                raise self._explained(errors, "its best setting failed on every fresh seed")
            if self._budget.extend > 1:
                self._longer = self._extend(losses, target)
        except _Needs as needs:
            return list(needs.args)
        return []

    def keep(self, task: Task, run: Mapping[str, Any]) -> None:
        """Store a run. Of a trial, that is only the outcome."""
        record = {**run, "point": task.point}
        if task.arguments["seed"] == SEARCH_SEED:
            history = run.get("history", {"val_loss": [math.nan], "loss": []})
            record = self._trial_record(task) | {
                "val_loss": history["val_loss"][-1],
                "diverged": run["diverged"],
                "stopped_at": run.get("stopped_at"),
                "limits": [*stopping.limits(history["loss"]).items()],
            }
        self._records[task.file] = record
        self._store_failed_trials()
        self._store.write(task.file, record)

    def fail(self, task: Task, error: Exception) -> None:
        """Note a run that raised, hung or lost its worker. A later call tries a seed's again."""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        record = {"val_loss": math.nan, "diverged": False, "failure": f"{cause:.200}"}
        self._records[task.file] = self._trial_record(task) | record
        self._errors[task.file] = error
        self._store_failed_trials()

    def most_tasks_left(self) -> int:
        return len(self._undone()) + len(self._budget.seeds)

    def best(self) -> tuple[int, Point]:
        """The trial with the lowest loss. If none has one, the first that did not fail."""
        trials = self._earlier(len(self._trials))
        best = min(self._trials, key=lambda n: (_loss(trials[n]), "failure" in trials[n]))
        return best, trials[best]["point"]

    def final_loss(self) -> float:
        """Its mean loss on the fresh seeds, which is infinite until all of them have one."""
        try:
            return math.inf if self._undone() else float(np.mean(self._losses(self._budget.seeds)))
        except _Needs:
            return math.inf

    def entry(self, label: str) -> dict[str, Any]:
        """Its part of the folder's index."""
        points = [trial["point"] for trial in self._earlier(len(self._trials))]
        return {
            "label": label,
            "trials": [*map(self._file, self._trials)],
            "runs": [file for file in self._run_files() if file not in self._errors],
            "longer_runs": self._run_files(self._longer) if self._longer else [],
            "extend": self._budget.extend,
            "holds_code": bool([*hidden_options(self.space.scheme)]),
            "edges": self.space.edges(self.best()[1], points),
            "failures": {file: self._records[file]["failure"] for file in sorted(self._errors)},
        }

    def _next_trials(self, undone: list[int]) -> list[Task]:
        wave = wave_of(undone[0])
        earlier = self._earlier(wave.start)
        tried = [(trial["point"], _loss(trial)) for trial in earlier]
        points = propose(self.space, tried) if self.space.ranges else [{}]
        finished = [trial for trial in earlier if math.isfinite(_loss(trial))]
        limits = dict(min(finished, key=_loss).get("limits", ())) if finished else {}
        return [
            self._task(self._file(trial), point, seed=SEARCH_SEED, limits=limits)
            for trial, point in zip(wave, points, strict=False)
            if trial in undone
        ]

    def _extend(self, losses: list[float], target: float) -> int | None:
        """The length at which it reaches the target. Each call replays its earlier choices."""
        steps, seeds, loss = self._budget.steps, self._budget.seeds, float(np.mean(losses))
        if not target < loss < math.inf:
            return None
        # Format 1 has no cycle in its runs, so their lengths are not rounded.
        cycle = self._records[self._run_files()[0]].get("cycle", 1)
        return length_to_target(
            ladder(steps, self._budget.extend, cycle),
            steps,
            loss,
            target,
            # A seed's luck is much the same at any length, so it is taken off.
            estimate=lambda length: self._losses(seeds[:1], length)[0] - (losses[0] - loss),
            measure=lambda length: float(np.mean(self._losses(seeds, length))),
        )

    def _losses(self, seeds: list[int], length: int | None = None) -> list[float]:
        """The best setting's final loss on each seed. It raises `_Needs` for runs not yet made."""
        trial, point = self.best()
        files = {seed: self._file(trial, seed, length) for seed in seeds}
        options = {"eval_every": self._budget.eval_every} if length is None else {"steps": length}
        if undone := [seed for seed in seeds if not self._holds(files[seed], point)]:
            raise _Needs(*(self._task(files[n], point, seed=n, **options) for n in undone))
        return [_loss(self._records[file]) for file in files.values()]

    def _holds(self, file: str, point: Point) -> bool:
        """Whether this run is there. A trial that was removed and made again may have moved."""
        run = self._read(file)
        if run is None or run["lr"] != self.space.at(point)[1]:
            return False
        return run.get("point", point) == point  # Format 1 has only the rate to go by.

    def _has_finished_a_trial(self) -> bool:
        trials = filter(None, map(self._read, map(self._file, self._trials)))
        return any(not (own.get("failure") or own.get("stopped_at")) for own in trials)

    def _store_failed_trials(self) -> None:
        """Until some trial has run to its end, a failure may be a bug that the user will mend."""
        if self._errors and self._has_finished_a_trial():
            for file in self._errors.keys() & map(self._file, self._trials):
                self._store.write(file, self._records[file])
                del self._errors[file]

    def _explained(self, errors: list[Exception], why: str) -> Exception:
        errors[0].add_note(f"This ends the study, since for {self.space.scheme} {why}.")
        return errors[0]

    def _trial_record(self, task: Task) -> dict[str, Any]:
        scheme = task.arguments["scheme"]
        return {
            "tuned": without_addresses(str(scheme)),
            "qualified": without_addresses(qualified_text(scheme)),
            "lr": task.arguments["lr"],
            "point": task.point,
        }

    def _task(self, file: str, point: Point, **arguments: Any) -> Task:
        scheme, lr = self.space.at(point)
        return Task(file, point, {"scheme": scheme, "lr": lr, **arguments})

    def _read(self, file: str) -> dict[str, Any] | None:
        if file not in self._records and (record := self._store.read(file)) is not None:
            self._records[file] = record
        return self._records.get(file)

    def _undone(self) -> list[int]:
        return [trial for trial in self._trials if self._read(self._file(trial)) is None]

    def _earlier(self, count: int) -> list[dict[str, Any]]:
        return [self._records[self._file(trial)] for trial in range(count)]

    def _run_files(self, length: int | None = None) -> list[str]:
        trial, _ = self.best()
        return [self._file(trial, seed, length) for seed in self._budget.seeds]

    def _file(self, trial: int, seed: int | None = None, length: int | None = None) -> str:
        name = f"{self.folder}/trial-{trial}"
        name += "" if seed is None else f"-seed-{seed}"
        name += "" if length is None else f"-steps-{length}"
        return f"{name}.json"


def _loss(record: Mapping[str, Any]) -> float:
    """A trial's or a run's final loss. It is infinite if it diverged, was stopped or failed."""
    loss = record["history"]["val_loss"][-1] if "history" in record else record["val_loss"]
    return math.inf if record["diverged"] or math.isnan(loss) else loss
