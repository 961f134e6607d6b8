"""`study`: search each scheme equally, then run its best setting on fresh seeds."""

import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from os import PathLike
from typing import Any

import cloudpickle

from detonation.driver import number, one_of, whole_number
from simulator.costs import Cluster
from simulator.costs.hardware.cluster_file import to_table
from simulator.costs.models.describe import describe
from simulator.launch.pool import local_executor
from simulator.studies.folder import RESULTS, Folder
from simulator.studies.identity import DEFAULTS, identity
from simulator.studies.results import Study, read_entry
from simulator.studies.search import Search, Task, require_separate_folders
from simulator.studies.space import Space
from simulator.studies.workers import run_task
from simulator.training import footprint
from simulator.training.comparison import Schemes, labelled
from simulator.training.loop import as_workload, checked_shards
from simulator.training.progress import progress_bar
from simulator.workloads import Workload
from simulator.workloads.workload import MAX_SEED

EVALUATIONS = 20  # Of a final run, to see when it reaches the baseline's loss.
MAX_TRIALS, MAX_SEEDS = 500, 1000  # The search's own time grows with the cube of the trials.
_POLL_SECONDS = 0.02
_OPTIONS = DEFAULTS.keys() - {"seed", "callbacks", "compression_error"}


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

    The rate is tuned within a factor of 16 of `default_lr`, with each option that a scheme or its
    parts declare `tunable`. An option that you wrote stays fixed, even at its default, and what
    sets the bytes is never tuned. All trials use seed 0. The first is the scheme as given, five
    more spread over the ranges, and the rest come in pairs from Optuna's Gaussian-process sampler.

    Args:
        workload: A `Workload`, or the name of a built-in one.
        schemes: A list, or a mapping from labels to schemes. The first is the baseline.
        cluster: The ranks that train, and the links that time them. The default is `Cluster()`.
        steps: Of every run.
        trials: Runs in each scheme's search, up to 500.
        seeds: How many seeds, from 1 up, its best setting then runs on; or a list of them.
        folder: Keeps every finished run, so that a study which is stopped or extended goes on.
        executor: Runs the trials: a `concurrent.futures.Executor`, such as a Dask client's, or one
            of submitit's. Those two have been tested on one machine only. The default has a
            process for each of this machine's cores, as far as memory allows.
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
    every = whole_number(
        "eval_every", options.pop("eval_every", None) or max(1, steps // EVALUATIONS)
    )

    store = Folder(folder)
    store.claim(identity(workload, cluster, options | {"lr": lr, "eval_every": every}))
    searches = [Search(space, store, trials, fresh, every) for space in spaces]
    require_separate_folders(searches)
    setting = cloudpickle.dumps(options | {"workload": workload, "cluster": cluster})
    workers = _most_workers(workload, cluster, options)
    with (
        local_executor(workers) if executor is None else nullcontext(executor) as pool,
        progress_bar(None, "study", "run", progress) as bar,
    ):
        _carry_out(searches, pool, setting, bar)

    entries = [search.entry(label) for label, search in zip(labels, searches, strict=True)]
    known = [search.space.at(search.best()[1])[0] for search in searches]
    found = Study([read_entry(store, e, [best]) for e, best in zip(entries, known, strict=True)])
    found = found.retime(cluster)
    store.write(RESULTS, {"entries": entries, "cluster": to_table(cluster.options())})
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return found


def _carry_out(searches: list[Search], pool: Executor, setting: bytes, bar: Any) -> None:
    running: dict[str, tuple[Search, Task, Any]] = {}  # By file, which two labels may share.

    def start(search: Search) -> None:
        for task in search.tasks():
            if task.file not in running:
                future = pool.submit(run_task, setting, cloudpickle.dumps(task.arguments))
                running[task.file] = search, task, future

    def collect() -> list[Search]:
        # Polling needs only `done`, so submitit's jobs serve as well as futures.
        finished = [own for own in running.values() if own[2].done()]
        for search, task, future in finished:
            del running[task.file]
            search.keep(task, future.result())
            bar.update()
        return [search for search, _, _ in finished]

    bar.total = sum(search.most_tasks_left() for search in searches)
    try:
        for search in searches:
            start(search)
        while running:
            time.sleep(_POLL_SECONDS)
            for search in dict.fromkeys(collect()):
                if all(own is not search for own, _, _ in running.values()):
                    start(search)
    except BaseException:
        for search, task, future in running.values():
            with suppress(Exception):  # The first failure is the one to raise.
                if future.done():
                    search.keep(task, future.result())
                future.cancel()
        raise


def _checked_seeds(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence):
        seeds = range(1, 1 + whole_number("seeds", seeds, high=MAX_SEEDS))
    if not 0 < len(set(seeds)) == len(seeds) <= MAX_SEEDS:
        raise ValueError(f"seeds is how many, or a list of up to {MAX_SEEDS:,} different ones")
    return [whole_number("a seed other than the search's 0", s, 1, MAX_SEED) for s in seeds]


def _most_workers(workload: Workload, cluster: Cluster, options: Mapping[str, Any]) -> int:
    """As many as fit in memory, or one for a GPU."""
    if str(options.get("device", "cpu")) != "cpu":
        return 1
    copies = footprint.COPIES * cluster.ranks // options["shards"]
    needed = footprint.BYTES_A_PROCESS + 2 * 4 * copies * describe(workload).parameters
    return int(min(footprint.machine_memory() // needed, 10_000))
