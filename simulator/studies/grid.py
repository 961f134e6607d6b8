"""What `study_grid` found: a study at each value, as one table and one plot of the gap."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd

from simulator.figures import legend_below, new_figure, open_frame, save
from simulator.labels import spelt_out
from simulator.palette import MARKERS, line_styles
from simulator.studies.folder import Folder
from simulator.studies.report import Report
from simulator.studies.results import Study, read_study
from simulator.tables import Frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS = "grid.json"


class Grid(Report):
    """The result of `study_grid`. It prints and exports as a `Study` does.

    `table` has a column for the value that varies, and then those of `Study.table`. Each row is
    compared with the baseline at the same value.

    Args:
        name: What varies, such as "replicas".
        studies: The study at each value.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from simulator import study_grid
    >>> small = {"steps": 2, "trials": 1, "seeds": 1, "executor": ThreadPoolExecutor()}
    >>> grid = study_grid("vit", ["full", "nosync"], over={"layers": [1, 2]}, batch_size=2, **small)
    >>> grid.studies[2].table["scheme"].tolist()
    ['full', 'nosync']
    """

    def __init__(self, name: str, studies: Mapping[Any, Study]) -> None:
        self.name, self.studies = name, dict(studies)

    @staticmethod
    def load(folder: str | PathLike[str]) -> "Grid":
        """The grid that last finished in this folder. It needs none of the author's classes."""
        store = Folder(folder)
        if store.header() is None or (index := store.read(POINTS)) is None:
            raise FileNotFoundError(f"{store.path} holds no finished grid")
        studies = {
            value: read_study(Folder(f"{store.path}/{subfolder}"), results)
            for value, subfolder, results in index["points"]
        }
        return Grid(index["name"], studies)

    @property
    def table(self) -> pd.DataFrame:
        return self._joined("table")

    @property
    def trials(self) -> pd.DataFrame:
        """Every trial at every value, as in `Study.trials`."""
        return self._joined("trials")

    @property
    def warnings(self) -> list[str]:
        """What should make you doubt a row."""
        return [
            f"at {self.name}={value}, {warning}"
            for value, study in self.studies.items()
            for warning in study.warnings
        ]

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Each scheme's gap to the baseline at each value, also saved to `path` if one is given."""
        table, figure = self._shown(), new_figure(7, 4.4)
        axes, values = figure.subplots(), list(self.studies)
        places = self._places()
        rows = dict(list(table.groupby("scheme", sort=False)))
        styles = line_styles(own["tuned"].iloc[0] for own in rows.values())
        keys = []
        for number, (own, style) in enumerate(zip(rows.values(), styles, strict=True)):
            own = own.assign(place=places).sort_values("place")
            baseline = (own["val_loss"] - own["difference"]).abs()
            margin = 100 * (own["difference_high"] - own["difference"]) / baseline
            style["marker"] = MARKERS[number % len(MARKERS)] if number else None
            bars = axes.errorbar(own["place"], own["gap_percent"], margin, capsize=2, **style)
            keys.append(bars.lines[0])
        if min(places) > 0 and max(places) >= 4 * min(places):
            axes.set_xscale("log")
        axes.set_xticks(places, [*map(str, values)], parse_math=False)
        axes.set_xticks([], minor=True)
        axes.set_xlabel(self.name, parse_math=False)
        axes.set_ylabel("Loss above the baseline's (%), with its 95% interval")
        open_frame(axes)
        labels = [
            label + " (no loss at some values)" * bool(own["gap_percent"].isna().any())
            for label, own in rows.items()
        ]
        legend_below(figure, keys, labels)
        return save(figure, path)

    def _places(self) -> list[float]:
        """Where each value lies along the plot. Those that are not numbers are evenly spaced."""
        if all(isinstance(value, int | float) for value in self.studies):
            return [*map(float, self.studies)]
        return [*map(float, range(len(self.studies)))]

    def _joined(self, part: str) -> pd.DataFrame:
        return Frame(
            {self.name: value} | row
            for value, study in self.studies.items()
            for row in getattr(study, part).to_dict("records")
        )

    def _shown(self) -> pd.DataFrame:
        runs = next(iter(self.studies.values())).runs
        # A label keeps the option if it was written there, since it then does not vary.
        labels = spelt_out(runs, [own[0].scheme for own in runs.values()], omit=[self.name])
        shown = {
            given: given if f"{self.name}=" in given or labels.count(label) > 1 else label
            for given, label in zip(runs, labels, strict=True)
        }
        table = self.table
        return table.assign(scheme=table["scheme"].map(shown))

    def _notes(self) -> list[str]:
        value, first = next(iter(self.studies.items()))
        method = f"At {self.name}={value}: {first._notes()[0]}"
        return [method, *(f"Warning: {warning}." for warning in self.warnings)]
