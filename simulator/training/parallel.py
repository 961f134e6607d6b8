"""Several runs at once, each in a process with its own cores."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import torch

from detonation.driver import whole_number
from simulator.costs import Cluster
from simulator.costs.models.describe import describe
from simulator.processes import local_executor, using_threads
from simulator.training import footprint
from simulator.training.loop import checked_shards, train
from simulator.training.run import Run
from simulator.training.setting import examples_a_step, steps_for
from simulator.workloads import Workload

# Of all runs' passes: about 15 s of one core. For less, starting processes would not pay.
LEAST_FLOPS = 4e11
# A smaller model's operations are too short for threads, which then spin while they wait.
LEAST_WEIGHTS_FOR_THREADS = 2e6


def train_each(
    workload: Workload,
    cluster: Cluster,
    choices: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
    workers: int | None,
) -> Iterator[Run]:
    """A run for each choice of a `scheme` and an `lr`, in order, with `train`'s `options`."""
    weights = describe(workload).parameters
    if workers is None:
        workers = _workers_worth_starting(workload, cluster, len(choices), options)
    workers = min(whole_number("workers", workers), len(choices))
    threads = 1
    if weights >= LEAST_WEIGHTS_FOR_THREADS:
        threads = max(1, torch.get_num_threads() // workers)
    setting = {"workload": workload, "cluster": cluster, **options}
    if workers == 1:
        for choice in choices:
            with using_threads(threads):
                run = train(**setting, **choice)
            yield run
        return
    shared = cloudpickle.dumps(setting | {"progress": False})
    with local_executor(workers) as pool:
        started = [pool.submit(_train, shared, cloudpickle.dumps(c), threads) for c in choices]
        for choice, future in zip(choices, started, strict=True):
            run, cautions = cloudpickle.loads(future.result())
            for caution in cautions:
                warnings.warn(caution, stacklevel=4)
            yield replace(run, scheme=choice["scheme"])


def _train(shared: bytes, choice: bytes, threads: int) -> bytes:
    """cloudpickle carries classes that were written in a notebook, there and back."""
    with using_threads(threads), warnings.catch_warnings(record=True) as caught:
        run = train(**cloudpickle.loads(shared), **cloudpickle.loads(choice))
    return cloudpickle.dumps((run, [each.message for each in caught]))


def _workers_worth_starting(
    workload: Workload, cluster: Cluster, runs: int, options: Mapping[str, Any]
) -> int:
    """A callback must run here, where whoever wrote it can see what it does."""
    examples = steps_for(workload, cluster, options) * examples_a_step(workload, cluster, options)
    flops = 6 * describe(workload).parameters * examples * (workload.seq_len or 1)
    if options.get("callbacks") or runs * flops < LEAST_FLOPS or runs == 1:
        return 1
    try:
        cloudpickle.dumps((workload, options))
    except Exception:  # Anything may refuse to be pickled, in its own way.
        return 1
    replicas = cluster.ranks // checked_shards(cluster, options.get("shards"))
    return footprint.most_workers(workload, replicas, options.get("device", "cpu"))
