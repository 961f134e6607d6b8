"""How a study or a grid prints, and the formats to which it exports its table."""

from abc import ABC, abstractmethod
from os import PathLike
from pathlib import Path

import pandas as pd

from simulator.stored_files import write_whole
from simulator.studies import tables


class Report(ABC):
    @property
    @abstractmethod
    def table(self) -> pd.DataFrame: ...

    @abstractmethod
    def _shown(self) -> pd.DataFrame:
        """The table, with the labels that people read."""

    @abstractmethod
    def _notes(self) -> list[str]:
        """The sentences below the table."""

    def to_markdown(self, path: str | PathLike[str] | None = None) -> str:
        """The printed table, also written to `path` if one is given."""
        return _written(tables.markdown(self._shown(), self._notes()), path)

    def to_latex(self, path: str | PathLike[str] | None = None) -> str:
        """The printed table, for the booktabs package. The best settings are a second tabular."""
        return _written(tables.latex(self._shown(), self._notes()), path)

    def to_csv(self, path: str | PathLike[str] | None = None) -> str:
        """All of `table`, with its numbers in full."""
        return _written(self.table.to_csv(index=False, lineterminator="\n"), path)

    def __repr__(self) -> str:
        return tables.text(self._shown(), self._notes())

    def _repr_html_(self) -> str:
        return tables.html(self._shown(), self._notes())


def _written(text: str, path: str | PathLike[str] | None) -> str:
    if path is not None:
        write_whole(Path(path).expanduser(), text.encode())
    return text
