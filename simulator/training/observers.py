"""Ways to look at a run as it goes, none of which changes it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from types import MappingProxyType
from typing import Any

import pandas as pd
import torch
from torch import nn

from simulator.drivers.virtual import VirtualRanks
from simulator.training.trainer import Trainer
from simulator.workloads.workload import evaluating, seeded


class Snapshot:
    """What a callback is given after each step.

    Attributes:
        step: The step that has just been taken, from 0.
        metrics: Its row of the history, with what earlier callbacks returned.

    >>> def weight_norm(snapshot):
    ...     if snapshot.step % 10 == 0:
    ...         return {"norm": nn.utils.get_total_norm(snapshot.model.parameters())}
    """

    def __init__(self, row: Mapping[str, float], trainer: Trainer, stack: ExitStack) -> None:
        self.step, self.metrics = int(row["step"]), MappingProxyType(row)
        self._trainer, self._stack = trainer, stack

    @cached_property
    def model(self) -> nn.Module:
        """The replicas' mean, in evaluation mode. It is made on first use, and only lent."""
        model = self._trainer.replicas.consensus()
        self._stack.enter_context(evaluating(model))
        self._stack.callback(model.zero_grad)
        return model


Callback = Callable[[Snapshot], Mapping[str, Any] | None]


def checked_callbacks(callbacks: Iterable[Callback] | None) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] * bool(callbacks)
    if not all(map(callable, listed)):
        raise ValueError(f"callbacks must be a list of functions of a Snapshot, not {callbacks!r}")
    return listed  # type: ignore[return-value]


def call_back(callbacks: list[Callback], row: dict[str, float], trainer: Trainer) -> None:
    if not callbacks:
        return
    with seeded(trainer.sampler.seed, trainer.device), ExitStack() as stack:
        snapshot = Snapshot(row, trainer, stack)
        for callback in callbacks:
            metrics = callback(snapshot)
            if not isinstance(metrics, Mapping | None):
                raise ValueError(f"a callback returns None or a dict of numbers, not {metrics!r}")
            for name, value in (metrics or {}).items():
                if name in row:
                    raise ValueError(f"a callback returns {name!r}, which the history has already")
                try:
                    row[str(name)] = float(value.detach() if torch.is_tensor(value) else value)
                except (TypeError, ValueError, RuntimeError):
                    raise ValueError(f"a callback's {name!r} is not a number: {value!r}") from None


class CompressionGauge:
    """Holds each message's mean, as it arrived, against the mean of what was there to send."""

    def __init__(self) -> None:
        self._errors: dict[int, dict[int, float]] = {}  # By step and tensor.

    @contextmanager
    def measuring(self, ranks: VirtualRanks, step: int) -> Iterator[None]:
        engines = [engine for replica in ranks.engines for engine in replica]
        for shard in (shard for engine in engines for shard in engine.shards):
            shard.notes = shard.notes or []
        yield
        for tensor, shards in enumerate(zip(*(engine.shards for engine in engines), strict=True)):
            if not any(shard.notes for shard in shards):
                continue
            pairs = [shard.notes[-1] for shard in shards if shard.notes]
            flat = (
                torch.cat([t.flatten() for t in side]).double() for side in zip(*pairs, strict=True)
            )
            wanted, arrived = (side.view(len(ranks.engines), -1).mean(dim=0) for side in flat)
            if size := wanted.norm():
                along = arrived * (wanted @ arrived / (arrived @ arrived)).nan_to_num().clamp(min=0)
                self._errors.setdefault(step, {})[tensor] = float((wanted - along).norm() / size)
            for shard in shards:
                shard.notes = []

    def table(self, names: list[str]) -> pd.DataFrame:
        table = pd.DataFrame.from_dict(self._errors, orient="index").sort_index()
        return table.reindex(columns=range(len(names))).set_axis(names, axis=1).rename_axis("step")
