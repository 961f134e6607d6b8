"""What a study found: means with their intervals, paired differences, and time to a loss."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

import detonation as dt
from detonation.driver import UndefinedNameError
from simulator.costs.hardware.cluster import PARTS, Cluster
from simulator.costs.hardware.cluster_file import from_table
from simulator.figures import save
from simulator.labels import spelt_out
from simulator.stored_files import write_whole
from simulator.studies import tables
from simulator.studies.folder import RESULTS, Folder
from simulator.studies.frontier import plot_frontier
from simulator.tables import Frame
from simulator.training.run import Run, flaw
from simulator.training.run_file import from_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float] | np.ndarray) -> "Estimate":
        """Student's interval for the mean. One sample gives none.

        >>> [round(end, 2) for end in Estimate.of([1.0, 2.0, 3.0])]
        [2.0, -0.48, 4.48]
        """
        from scipy import stats

        values = pd.Series(samples, dtype=float)
        margin = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * values.sem(skipna=False)
        mean = float(values.mean(skipna=False))
        return cls(mean, mean - float(margin), mean + float(margin))

    @property
    def verdict(self) -> str:
        """As a difference in loss."""
        return "better" if self.high < 0 else "worse" if self.low > 0 else "no clear difference"


@dataclass(frozen=True)
class Entry:
    """One scheme: its trials, its best setting's runs, and what lay at the edge of its range."""

    label: str
    trials: list[dict[str, Any]]
    runs: list[Run]
    edges: Mapping[str, Sequence[float]]

    @property
    def losses(self) -> np.ndarray:
        return np.array([math.nan if run.diverged else run.val_loss for run in self.runs])


def read_entry(store: Folder, entry: Mapping[str, Any], known: Iterable[dt.Scheme] = ()) -> Entry:
    def read(name: str) -> dict[str, Any]:
        if (found := store.read(name)) is None:
            raise ValueError(f"{store.path} lacks {name}; run the study again to make it")
        return found

    runs = [Run(**from_record(read(name), known)) for name in entry["runs"]]
    return Entry(entry["label"], [*map(read, entry["trials"])], runs, entry["edges"])


class Study:
    """The result of `study`. It prints as a table, in which the first scheme is the baseline.

    `table` has a row for each scheme:

    - `scheme`, as it was given; `tuned` and `lr`, its best setting; and the number of `trials`;
    - `val_loss`, the mean over the fresh seeds, with a 95% interval from `val_loss_low` to `_high`;
    - `difference` from the baseline's loss, seed by seed, with its interval, and the `verdict`;
    - one rank's `bytes_per_step`, and the whole run's simulated `seconds`;
    - `seconds_to_target` and `bytes_to_target`, at the first evaluation where its mean loss is at
      or below the baseline's final one. They are NaN if that is not reached.

    A scheme that diverged on any seed has no loss, and one whose cycle is longer than the run has
    no bytes or seconds. The verdict is "better" or "worse" if the difference's interval leaves out
    zero, and otherwise "no clear difference".

    Args:
        entries: Each scheme's trials and runs. `study` and `Study.load` supply them.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from simulator import study
    >>> small = {"steps": 2, "trials": 1, "seeds": 2, "executor": ThreadPoolExecutor()}
    >>> found = study("vit", ["full", "full:wire=bf16"], batch_size=2, **small)
    >>> found.difference("full:wire=bf16", "full").verdict
    'no clear difference'
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = list(entries)

    @staticmethod
    def load(folder: str | PathLike[str]) -> "Study":
        """The study that last finished in this folder."""
        store, results = _finished(folder)
        found = Study([read_entry(store, entry) for entry in results["entries"]])
        return found.retime(from_table(results["cluster"], Cluster, PARTS))

    @property
    def runs(self) -> dict[str, list[Run]]:
        """Each scheme's runs on the fresh seeds. They hold no weights."""
        return {entry.label: entry.runs for entry in self._entries}

    @property
    def trials(self) -> pd.DataFrame:
        """Every trial of the search, with its loss on seed 0."""
        rows = [
            {"scheme": entry.label, "trial": number}
            | {k: v for k, v in trial.items() if k not in ("point", "qualified")}
            for entry in self._entries
            for number, trial in enumerate(entry.trials)
        ]
        return Frame(rows)

    @cached_property
    def table(self) -> pd.DataFrame:
        return Frame(map(self._row, self._entries))

    @property
    def warnings(self) -> list[str]:
        """What should make you doubt a row."""
        found = []
        for entry in self._entries:
            if faults := [fault for run in entry.runs if (fault := flaw(run))]:
                found.append(
                    f"{entry.label}, on {len(faults)} of {len(entry.runs)} seeds: {faults[0]}"
                )
            for path, (value, low, high) in entry.edges.items():
                found.append(
                    f"{entry.label}: the best {path}, {value:g}, is at the edge of its range,"
                    f" {low:.3g} to {high:.4g}; a better one may lie beyond"
                )
        return found

    def difference(self, scheme: str, other: str) -> Estimate:
        """One row's loss less another's, seed by seed: a `mean`, `low`, `high` and `verdict`."""
        losses = {entry.label: entry.losses for entry in self._entries}
        if {scheme, other} - losses.keys():  # A row is also found by the label that it prints.
            losses = dict(zip(self._labels(), losses.values(), strict=True)) | losses
        if unknown := {scheme, other} - losses.keys():
            raise ValueError(f"there is no row {unknown.pop()!r}; choose from {', '.join(losses)}")
        return Estimate.of(losses[scheme] - losses[other])

    def retime(self, cluster: Cluster) -> "Study":
        """The same study on other links or devices, without training again."""
        return Study(
            [replace(e, runs=[run.retime(cluster) for run in e.runs]) for e in self._entries]
        )

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Loss against bytes and against simulated time, also saved to `path` if one is given."""
        return save(plot_frontier(self._shown(), self._heading()), path)

    def to_markdown(self, path: str | PathLike[str] | None = None) -> str:
        """The printed table, also written to `path` if one is given."""
        return _written(tables.markdown(self._shown(), self._notes()), path)

    def to_latex(self, path: str | PathLike[str] | None = None) -> str:
        """The printed table, for the booktabs package."""
        return _written(tables.latex(self._shown(), self._notes()), path)

    def to_csv(self, path: str | PathLike[str] | None = None) -> str:
        """All of `table`, with its numbers in full."""
        return _written(self.table.to_csv(index=False, lineterminator="\n"), path)

    def __repr__(self) -> str:
        return tables.text(self._shown(), self._notes())

    def _repr_html_(self) -> str:
        return tables.html(self._shown(), self._notes())

    def _labels(self) -> list[str]:
        return spelt_out(self.runs, [entry.runs[0].scheme for entry in self._entries])

    def _shown(self) -> pd.DataFrame:
        return self.table.assign(scheme=self._labels())

    def _heading(self) -> str:
        run = self._entries[0].runs[0]
        return f"{run.workload}, {len(run.history):,} steps on {run.cluster}"

    def _notes(self) -> list[str]:
        trials, seeds = max(len(e.trials) for e in self._entries), len(self._entries[0].runs)
        method = (
            f"{self._heading()}. The best of {trials} trials, run on {seeds} fresh"
            f" seed{'s' * (seeds > 1)}; intervals are {CONFIDENCE:.0%}. Losses and bytes (one"
            " rank's) are measured, and times are simulated."
        )
        return [method, *(f"Warning: {warning}." for warning in self.warnings)]

    def _row(self, entry: Entry) -> dict[str, Any]:
        baseline, first = self._entries[0], entry.runs[0]
        loss, difference = Estimate.of(entry.losses), self.difference(entry.label, baseline.label)
        verdict = "baseline" if entry is baseline else difference.verdict
        if math.isnan(difference.mean):
            verdict = "diverged" if math.isnan(loss.mean) else "the baseline diverged"
        columns = ["val_loss", "seconds", "bytes"]
        mean = pd.DataFrame(
            np.mean([run.history[columns] for run in entry.runs], axis=0), columns=columns
        )
        if len(mean) < first.cycle:
            mean[["seconds", "bytes"]] = math.nan
        target = np.mean([run.history[columns] for run in baseline.runs], axis=0)[-1, 0]
        reached = mean[(mean["val_loss"] <= target) & (not math.isnan(difference.mean))]
        return {
            "scheme": entry.label,
            "lr": first.lr,
            "trials": len(entry.trials),
            **dict(zip(("val_loss", "val_loss_low", "val_loss_high"), loss, strict=True)),
            **dict(
                zip(("difference", "difference_low", "difference_high"), difference, strict=True)
            ),
            "verdict": verdict,
            "bytes_per_step": mean["bytes"].iloc[-1] / len(mean),
            "seconds": mean["seconds"].iloc[-1],
            "seconds_to_target": reached["seconds"].min(),
            "bytes_to_target": reached["bytes"].min(),
            "tuned": str(first.scheme),
        }


def load_evidence(folder: str | PathLike[str]) -> Study:
    """Load a study without the rows of undefined classes, which are no evidence on any other."""
    store, results = _finished(folder)
    entries = []
    for entry in results["entries"]:
        try:
            entries.append(read_entry(store, entry))
        except UndefinedNameError:
            warnings.warn(
                f"the study's row {entry['label']} is left out, since no -s names its file",
                stacklevel=2,
            )
    return Study(entries)


def _finished(folder: str | PathLike[str]) -> tuple[Folder, dict[str, Any]]:
    store = Folder(folder)
    if store.setting() is None or (results := store.read(RESULTS)) is None:
        raise FileNotFoundError(f"{store.path} holds no finished study")
    return store, results


def _written(text: str, path: str | PathLike[str] | None) -> str:
    if path is not None:
        write_whole(Path(path).expanduser(), text.encode())
    return text
