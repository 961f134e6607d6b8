"""`study`: search each scheme equally, then run its best setting on fresh seeds."""

import math
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from inspect import signature
from os import PathLike
from typing import Any

import cloudpickle
import numpy as np

from detonation.driver import number, one_of, whole_number
from simulator.costs import Cluster
from simulator.costs.hardware.cluster_file import to_table
from simulator.costs.models.describe import describe
from simulator.studies.folder import RESULTS, Folder, digest
from simulator.studies.results import Study, read_entry
from simulator.studies.space import Point, Space
from simulator.studies.workers import local_executor, one_thread, run_task
from simulator.training import footprint
from simulator.training.comparison import Schemes, labelled
from simulator.training.loop import as_workload, checked_shards, train
from simulator.training.progress import progress_bar
from simulator.training.schedules import lr_factor
from simulator.workloads import Workload
from simulator.workloads.workload import MAX_SEED, evaluating, seeded

SEARCH_SEED = 0
EVALUATIONS = 20  # Of a final run, to see when it reaches the baseline's loss.
MAX_TRIALS, MAX_SEEDS = 500, 1000  # The search's own time grows with the cube of the trials.
_POLL_SECONDS = 0.02
_DEFAULTS = {
    name: p.default for name, p in signature(train).parameters.items() if p.kind == p.KEYWORD_ONLY
}
_OPTIONS = _DEFAULTS.keys() - {"seed", "callbacks", "compression_error"}
_CHANGE_ONLY_ROUNDING = ("device", "vmap")


def study(
    workload: Workload | str,
    schemes: Schemes,
    cluster: Cluster | None = None,
    *,
    steps: int = 400,
    trials: int = 20,
    seeds: int | Sequence[int] = 3,
    folder: str | PathLike[str] | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> Study:
    """Tune every scheme with the same number of trials, then compare them on fresh seeds.

    The rate is tuned, with each option that a scheme or its parts declare `tunable` and that you
    did not write. The first trial is the scheme as given, and all trials use seed 0.

    Args:
        schemes: A list, or a mapping from labels to schemes. The first is the baseline.
        trials: Runs in each scheme's search.
        seeds: How many seeds, from 1 up, its best setting then runs on; or a list of them.
        folder: Keeps every finished run, so that a study which is stopped or extended goes on.
        executor: Runs the trials. The default has a process for each of this machine's cores.
        options: `train`'s. An `lr` is then not tuned.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> found = study("vit", ["full", "nosync"], steps=2, trials=2, executor=ThreadPoolExecutor())
    >>> found.table[["scheme", "trials"]].values.tolist()
    [['full', 2], ['nosync', 2]]
    """
    labels, chosen = labelled(schemes)
    if not labels or len(set(labels)) < len(labels):
        raise ValueError("a study needs at least one scheme, and another label for each")
    trials, fresh = whole_number("trials", trials, high=MAX_TRIALS), _checked_seeds(seeds)
    if executor is not None and not hasattr(executor, "submit"):
        raise ValueError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    for name in options:
        one_of("option of a study", name, sorted(_OPTIONS))
    progress, lr = options.pop("progress", None), options.pop("lr", None)
    lr = None if lr is None else number("lr", lr, "[0, inf)")
    spaces = [Space(scheme, lr) for scheme in chosen]
    cluster, workload = Cluster() if cluster is None else cluster, as_workload(workload)
    options |= {
        "steps": whole_number("steps", steps),
        "shards": checked_shards(cluster, options.get("shards")),
    }
    options["param_groups"] = list(options.get("param_groups") or ())
    every = options.pop("eval_every", None) or max(1, steps // EVALUATIONS)

    store = Folder(folder)
    store.claim(
        _identity(
            workload, cluster, options | {"lr": lr, "eval_every": whole_number("eval_every", every)}
        )
    )
    searches = [_Search(space, store, trials, fresh, every) for space in spaces]
    setting = cloudpickle.dumps(options | {"workload": workload, "cluster": cluster})
    workers = _most_workers(workload, cluster, options)
    with local_executor(workers) if executor is None else nullcontext(executor) as pool:
        _carry_out(searches, pool, setting, store, progress_bar(None, "study", "run", progress))

    entries = [search.entry(label) for label, search in zip(labels, searches, strict=True)]
    known = [search.space.at(search.best()[1])[0] for search in searches]
    found = Study([read_entry(store, entry, known) for entry in entries]).retime(cluster)
    store.write(RESULTS, {"entries": entries, "cluster": to_table(cluster.options())})
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return found


class _Search:
    """One scheme's runs. What is still to do follows from the folder alone."""

    def __init__(
        self, space: Space, store: Folder, trials: int, seeds: list[int], every: int
    ) -> None:
        self.space, self._store, self._seeds, self._eval_every = space, store, seeds, every
        self._trials = trials if space.ranges else 1
        # The repr has the defaults too, so that results are not reused after one has changed.
        key = digest([re.sub(r" at 0x\w+", "", repr(space.scheme)), space.ranges])
        self._folder = f"{re.sub('[^a-z0-9]', '', type(space.scheme).__name__.lower())}-{key}"

    def missing(self) -> Iterator[tuple[str, Point, dict[str, Any]]]:
        """The runs that can start now: each one's file, point and arguments to `train`."""
        done = [self._store.read(self._file(n)) is not None for n in range(self._trials)]
        wanted: list[tuple[str, Point, int, int | None]]
        if not all(done):
            wave = self.space.wave(done.index(False))
            points = self.space.propose(self._earlier(wave.start)) if self.space.ranges else [{}]
            wanted = [
                (self._file(n), point, SEARCH_SEED, None)
                for n, point in zip(wave, points, strict=False)
                if n < self._trials
            ]
        else:
            best, point = self.best()
            wanted = [
                (self._file(best, seed), point, seed, self._eval_every) for seed in self._seeds
            ]
        for name, point, seed, every in wanted:
            if self._store.read(name) is None:
                scheme, lr = self.space.at(point)
                yield name, point, {"scheme": scheme, "lr": lr, "seed": seed, "eval_every": every}

    def runs_left(self) -> int:
        """At most."""
        return len(self._seeds) + sum(
            not self._store.read(self._file(n)) for n in range(self._trials)
        )

    def best(self) -> tuple[int, Point]:
        earlier = self._earlier(self._trials)
        return min(
            ((n, point) for n, (point, _) in enumerate(earlier)), key=lambda own: earlier[own[0]][1]
        )

    def entry(self, label: str) -> dict[str, Any]:
        best, point = self.best()
        return {
            "label": label,
            "trials": [self._file(n) for n in range(self._trials)],
            "runs": [self._file(best, seed) for seed in self._seeds],
            "edges": {
                path: [point[path], *self.space.ranges[path][:2]]
                for path in self.space.edges(point)
            },
        }

    def _earlier(self, count: int) -> list[tuple[Point, float]]:
        trials: list[Any] = [self._store.read(self._file(n)) for n in range(count)]
        return [(t["point"], math.inf if t["diverged"] else t["val_loss"]) for t in trials]

    def _file(self, trial: int, seed: int | None = None) -> str:
        return f"{self._folder}/trial-{trial}{'' if seed is None else f'-seed-{seed}'}.json"


def _carry_out(
    searches: list[_Search], pool: Executor, setting: bytes, store: Folder, bar: Any
) -> None:
    running: dict[str, tuple[_Search, Point, Any]] = {}

    def start(search: _Search) -> None:
        for name, point, choice in search.missing():
            if name not in running:
                running[name] = (
                    search,
                    point,
                    pool.submit(run_task, setting, cloudpickle.dumps(choice)),
                )

    with bar:
        bar.total = sum(search.runs_left() for search in searches)
        try:
            for search in searches:
                start(search)
            while running:
                # Polling needs only `done`, so submitit's jobs serve as well as futures.
                finished = [name for name, (_, _, future) in running.items() if future.done()]
                advanced = [_keep(store, name, *running.pop(name)) for name in finished]
                bar.update(len(finished))
                for search in dict.fromkeys(advanced):
                    if all(own is not search for own, _, _ in running.values()):
                        start(search)
                time.sleep(0 if finished else _POLL_SECONDS)
        finally:
            for name, (search, point, future) in running.items():
                if not future.done():
                    future.cancel()
                elif (
                    not (hasattr(future, "cancelled") and future.cancelled())
                    and future.exception() is None
                ):
                    _keep(store, name, search, point, future)


def _keep(store: Folder, name: str, search: _Search, point: Point, future: Any) -> _Search:
    run = future.result()
    if run["seed"] == SEARCH_SEED:
        loss = {"val_loss": run["history"]["val_loss"][-1], "diverged": run["diverged"]}
        run = {"tuned": run["scheme"], "lr": run["lr"], "point": point} | loss
    store.write(name, run)
    return search


def _checked_seeds(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence):
        seeds = range(1, 1 + whole_number("seeds", seeds, high=MAX_SEEDS))
    if not 0 < len(set(seeds)) == len(seeds) <= MAX_SEEDS:
        raise ValueError(f"seeds is how many, or a list of up to {MAX_SEEDS:,} different ones")
    return [whole_number("a seed other than the search's 0", s, 1, MAX_SEED) for s in seeds]


def _identity(workload: Workload, cluster: Cluster, options: Mapping[str, Any]) -> dict[str, Any]:
    """All that losses depend on. The links are not part of it, since they change only the clock."""
    model = workload.build_model(SEARCH_SEED)
    with seeded(SEARCH_SEED), evaluating(model), one_thread():
        batch = workload.fetch(workload.train, np.arange(min(2, len(workload.train))))
        first_loss = float(workload.loss(model, batch).detach().mean())
    given = _DEFAULTS | dict(options)
    given["batch_size"] = given["batch_size"] or workload.batch_size
    if callable(schedule := given["schedule"]):
        factors = [lr_factor(schedule, step, given["steps"]) for step in range(given["steps"])]
        given["schedule"] = f"a function with checksum {digest(factors)}"
    if given["partition"] is not None:
        given["partition"] = digest([np.asarray(part) for part in given["partition"]])
    if given["skew"] and workload.labels is not None:
        given["labels"] = digest(np.asarray(workload.labels))
    return {
        "workload": workload.name,
        "model": digest(describe(model).tensors),
        "data": [workload.fingerprint(data) for data in (workload.train, workload.validation)],
        "first loss": first_loss,
        "number of nodes": cluster.nodes,
        "number of ranks": cluster.ranks,
        # Defaults are left out, so that an option which a later release adds makes no other study.
        **{
            name: value
            for name, value in given.items()
            if name not in _CHANGE_ONLY_ROUNDING
            and (value or None) != (_DEFAULTS.get(name) or None)
        },
        "steps": given["steps"],
    }


def _most_workers(workload: Workload, cluster: Cluster, options: Mapping[str, Any]) -> int:
    """As many as fit in memory, or one for a GPU."""
    if str(options.get("device", "cpu")) != "cpu":
        return 1
    copies = footprint.COPIES * cluster.ranks // options["shards"]
    needed = footprint.BYTES_A_PROCESS + 2 * 4 * copies * describe(workload).parameters
    return int(min(footprint.machine_memory() // needed, 10_000))
