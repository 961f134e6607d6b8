"""One scheme's part of a study. What is still to do follows from the folder alone."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from detonation.driver import bare_text, qualified_text, say_if_ambiguous
from simulator.studies.folder import Folder, digest
from simulator.studies.space import Point, Space

SEARCH_SEED = 0


class Task(NamedTuple):
    """One run: the file for its result, its point in the space, and its arguments to `train`."""

    file: str
    point: Point
    arguments: dict[str, Any]


def require_separate_folders(searches: Iterable["Search"]) -> None:
    """Two schemes in one folder would both be given the first one's results."""
    schemes: dict[str, Any] = {}
    for search in searches:
        scheme = search.space.scheme
        if str(other := schemes.setdefault(search._folder, scheme)) != str(scheme):
            raise ValueError(
                f"a study cannot keep {other} and {scheme} apart; rename a class or a file"
            )


class Search:
    def __init__(
        self, space: Space, store: Folder, trials: int, seeds: list[int], eval_every: int
    ) -> None:
        self.space, self._store, self._seeds, self._eval_every = space, store, seeds, eval_every
        self._trials = range(trials if space.ranges else 1)
        # The repr has the defaults too, so that results are not reused after one has changed.
        key = digest([re.sub(r" at 0x\w+", "", _described(space.scheme)), space.ranges])
        self._folder = f"{re.sub('[^a-z0-9]', '', type(space.scheme).__name__.lower())}-{key}"
        self._folder += self._suffix_for_classes()

    def _suffix_for_classes(self) -> str:
        """A repr cannot tell classes of one name apart. Earlier releases wrote no suffix."""
        scheme = self.space.scheme
        text, bare = qualified_text(scheme), bare_text(scheme)
        trials = filter(None, map(self._store.read, map(self._file, self._trials)))
        if text == bare:
            return ""
        if any("qualified" not in trial for trial in trials):
            say_if_ambiguous(scheme)
            return ""
        return "-" + digest(re.sub(r" at 0x\w+", "", text))

    def tasks(self) -> Iterator[Task]:
        """Those that are not done, and can start now."""
        if undone := self._undone():
            wave = self.space.wave(undone[0])
            points = self.space.propose(self._results(wave.start)) if self.space.ranges else [{}]
            for trial, point in zip(wave, points, strict=False):
                if trial in undone:
                    yield self._task(self._file(trial), point, seed=SEARCH_SEED)
            return
        best, point = self.best()
        for seed in self._seeds:
            if self._store.read(file := self._file(best, seed)) is None:
                yield self._task(file, point, seed=seed, eval_every=self._eval_every)

    def keep(self, task: Task, run: Mapping[str, Any]) -> None:
        """Of a trial, only the outcome."""
        if run["seed"] == SEARCH_SEED:
            loss = {"val_loss": run["history"]["val_loss"][-1], "diverged": run["diverged"]}
            texts = {"tuned": str(task.arguments["scheme"]), "qualified": run["scheme"]}
            run = texts | {"lr": run["lr"], "point": task.point} | loss
        self._store.write(task.file, run)

    def most_tasks_left(self) -> int:
        return len(self._undone()) + len(self._seeds)

    def best(self) -> tuple[int, Point]:
        results = self._results(len(self._trials))
        trial = min(self._trials, key=lambda trial: results[trial][1])
        return trial, results[trial][0]

    def entry(self, label: str) -> dict[str, Any]:
        """Its part of the folder's index."""
        (best, point), ranges = self.best(), self.space.ranges
        return {
            "label": label,
            "trials": [*map(self._file, self._trials)],
            "runs": [self._file(best, seed) for seed in self._seeds],
            "edges": {path: [point[path], *ranges[path][:2]] for path in self.space.edges(point)},
        }

    def _task(self, file: str, point: Point, **arguments: int) -> Task:
        scheme, lr = self.space.at(point)
        return Task(file, point, {"scheme": scheme, "lr": lr, **arguments})

    def _undone(self) -> list[int]:
        return [trial for trial in self._trials if self._store.read(self._file(trial)) is None]

    def _results(self, count: int) -> list[tuple[Point, float]]:
        trials: list[Any] = [self._store.read(self._file(trial)) for trial in range(count)]
        return [(t["point"], math.inf if t["diverged"] else t["val_loss"]) for t in trials]

    def _file(self, trial: int, seed: int | None = None) -> str:
        return f"{self._folder}/trial-{trial}{'' if seed is None else f'-seed-{seed}'}.json"


def _described(part: Any) -> str:
    """Its repr, less the options that later releases added, while they are at their defaults."""
    text, options = repr(part), [(each, getattr(part, each.name, None)) for each in fields(part)]
    for _, value in options:
        if is_dataclass(value) and not isinstance(value, type):
            text = text.replace(repr(value), _described(value))
    for option, value in options:
        if option.metadata.get("added") and value == option.default:
            text = text.replace(f", {option.name}={value!r}", "", 1)
    return text
