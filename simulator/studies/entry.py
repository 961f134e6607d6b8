"""Reads one row of a study from its folder: a scheme's trials, and its runs on fresh seeds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import detonation as dt
from detonation.driver import bare_text, qualified_text
from simulator.costs import Cluster
from simulator.costs.hardware.cluster_file import to_table
from simulator.studies.checksums import without_addresses
from simulator.studies.folder import Folder, as_json
from simulator.training.run import Run, why_not_comparable
from simulator.training.run_file import from_record

MIN_ROUNDS = 20  # With fewer, a run shows how a scheme starts and not where it gets to.


class RowWarning(UserWarning):
    """Warns that a row of a study is doubtful. A study's tables repeat these warnings."""


@dataclass(frozen=True)
class UndefinedScheme:
    """Stands for a scheme that cannot be rebuilt from its text, for lack of a class or function."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UndefinedRun(Run):
    """A stored run of an `UndefinedScheme` keeps its cycle and times, and cannot be retimed."""

    stored_cycle: int

    @property
    def cycle(self) -> int:
        return self.stored_cycle

    def retime(self, cluster: Cluster) -> Run:
        raise ValueError(
            f"to retime {self.scheme}, define its classes before loading, or give `study` the"
            " new cluster and this folder"
        )


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An entry holds everything that a study found about one scheme.

    Attributes:
        trials, best: The record of each trial, and of the one that was chosen.
        runs: The best setting on each fresh seed on which it did not fail.
        longer_runs: The same with the steps that reach the baseline's loss, if `extend` found any.
        extend: How many times the study's steps a longer run was allowed.
        edges: The value and range of each best setting that lies at an edge of its range.
        failures: By file, why a run on a fresh seed failed.
    """

    label: str
    trials: list[dict[str, Any]]
    best: dict[str, Any]
    runs: list[Run]
    longer_runs: list[Run]
    extend: float
    edges: Mapping[str, Sequence[float]]
    failures: Mapping[str, str]

    @property
    def is_defined(self) -> bool:
        """Return whether this process has the classes and functions to rebuild the scheme."""
        return not isinstance(self.runs[0], UndefinedRun)

    @property
    def tuned(self) -> str:
        """Return the text form of the scheme at its best setting."""
        return (
            without_addresses(str(self.runs[0].scheme)) if self.is_defined else self.best["tuned"]
        )

    @property
    def fault(self) -> str | None:
        """Return why the row has no loss, "failed" or "diverged", or None if it has one."""
        # Only longer runs have "-steps-" in their names, and their failure leaves the loss valid.
        if any("-steps-" not in file for file in self.failures):
            return "failed"
        return "diverged" if any(run.diverged for run in self.runs) else None

    @property
    def losses(self) -> np.ndarray:
        """Return the final validation loss on each seed. All are NaN if the row has a `fault`."""
        return np.array([math.nan if self.fault else run.val_loss for run in self.runs])

    @cached_property
    def cycle(self) -> int:
        return self.runs[0].cycle

    def curve(self, runs: Sequence[Run]) -> pd.DataFrame:
        """Return the mean loss, seconds and bytes of these runs at each step.

        Runs that are shorter than the scheme's cycle have NaN for their steps, seconds and bytes.
        """
        columns = ["val_loss", "seconds", "bytes"]
        mean = pd.DataFrame(np.mean([run.history[columns] for run in runs], 0), columns=columns)
        mean["steps"] = mean.index + 1.0
        if len(mean) < self.cycle:
            mean[["steps", "seconds", "bytes"]] = math.nan
        return mean

    def cost_to_reach(self, target: float) -> pd.Series:
        """Return the `steps`, `seconds` and `bytes` with which the mean loss reached a target.

        They are NaN if it never did.
        """
        curve = self.curve(self.runs)
        reached = curve[(curve["val_loss"] <= target) & (not self.fault)]
        if reached.empty and self.longer_runs:
            return self.curve(self.longer_runs).iloc[-1]
        return reached.min()  # Costs only grow, so the least of each is at the first evaluation.

    def retime(self, cluster: Cluster) -> "Entry":
        return replace(
            self,
            runs=_retimed(self.runs, cluster),
            longer_runs=_retimed(self.longer_runs, cluster),
        )

    def warnings(self) -> list[str]:
        """Return a sentence for each reason to doubt this row."""
        messages, steps = [], len(self.runs[0].history)
        if flaws := list(filter(None, (why_not_comparable(run) for run in self.runs))):
            messages.append(f"{self.label}, on {len(flaws)} of {len(self.runs)} seeds: {flaws[0]}")
        elif math.isnan(self.best["val_loss"]):
            messages.append(f"{self.label}: no trial ended with a loss, so it is not tuned")
        # A round is the weights' period. A cycle also waits for states that are sent less often.
        period = min(getattr(self.runs[0].scheme, "period", self.cycle), self.cycle)
        if period > 1 and steps >= self.cycle and steps // period < MIN_ROUNDS:
            messages.append(
                f"{self.label}: the run holds only {steps // period} of its rounds of"
                f" {period:,} steps; with fewer than {MIN_ROUNDS}, it shows only the start"
            )
        for path, (value, low, high) in self.edges.items():
            messages.append(
                f"{self.label}: the best {path}, {value:g}, is at the edge of its range,"
                f" {low:.3g} to {high:.6g}; a better one may lie beyond"
            )
        by_cause: dict[str, list[str]] = {}
        for number, trial in enumerate(self.trials):
            if "failure" in trial:
                by_cause.setdefault(trial["failure"], []).append(f"trial {number}")
        for file, cause in self.failures.items():
            by_cause.setdefault(cause, []).append(Path(file).stem.replace("-", " "))
        for cause, names in by_cause.items():
            messages.append(f"{self.label}: {', '.join(names)} failed with {cause}")
        return messages


def read_entry(
    store: Folder, index_entry: Mapping[str, Any], known: Iterable[dt.Scheme] = ()
) -> Entry:
    """Read the files that a study's index lists for one scheme.

    A scheme that is not among the `known` ones is rebuilt from its text, if it can be.
    """
    schemes = {
        without_addresses(text(scheme)): scheme
        for scheme in known
        for text in (bare_text, qualified_text)
    }

    def parse(text: str) -> Any:
        text = without_addresses(text)
        if text in schemes:
            return schemes[text]
        if (
            index_entry.get("holds_code") or "<" in text
        ):  # A function's repr would be read as a word.
            return UndefinedScheme(text)
        try:
            return dt.parse_scheme(text)
        except ValueError:
            return UndefinedScheme(text)

    def read(name: str) -> dict[str, Any]:
        if (record := store.read(name)) is None:
            raise ValueError(f"{store.path} lacks {name}; run the study again to make it")
        return record

    def read_run(name: str) -> Run:
        record = read(name)
        with store.reading(name):
            cycle = record.pop("cycle", 0)  # Format 1 has none.
            record.pop("point", None)
            run = from_record(record, parse)
            used = [run["scheme"], *run["_timing"].schemes]
            if any(isinstance(scheme, UndefinedScheme) for scheme in used):
                return UndefinedRun(**run, stored_cycle=cycle)
            return Run(**run)

    return Entry(
        label=index_entry["label"],
        trials=[*map(read, index_entry["trials"])],
        # A run's file is named after the trial that it repeats.
        best=read(index_entry["runs"][0].rpartition("-seed-")[0] + ".json"),
        runs=[*map(read_run, index_entry["runs"])],
        longer_runs=[*map(read_run, index_entry.get("longer_runs", ()))],
        extend=index_entry.get("extend", 1),
        edges=index_entry["edges"],
        failures=index_entry.get("failures", {}),
    )


def _retimed(runs: Sequence[Run], cluster: Cluster) -> list[Run]:
    """Retime runs that differ only in their seeds. Without churn, they all take the same time."""
    retimed: list[Run] = []
    for run in runs:
        # Each run has its own copy of the model's description, and copies never compare equal.
        if retimed and replace(run._timing, model=runs[0]._timing.model) == runs[0]._timing:
            history = run.history.assign(seconds=retimed[0].history["seconds"].to_numpy())
            retimed.append(replace(run, cluster=cluster, history=history))
        else:
            retimed.append(run.retime(cluster))
    return retimed


def retime_stored_runs(store: Folder, index_entry: Mapping[str, Any], entry: Entry) -> None:
    """Store the times on the study's latest cluster, for a reader who lacks the scheme's class."""
    files = [*index_entry["runs"], *index_entry["longer_runs"]]
    for file, run in zip(files, [*entry.runs, *entry.longer_runs], strict=True):
        record: Any = store.read(file)
        cluster = to_table(run.cluster.options())
        if as_json(record["cluster"]) != as_json(cluster) or "cycle" not in record:
            record["history"]["seconds"] = run.history["seconds"].tolist()
            store.write(file, record | {"cluster": cluster, "cycle": entry.cycle})
