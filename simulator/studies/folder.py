"""Stores a study in a folder of JSON files, each written atomically and with a checksum.

study.json                            the format, the versions, and the setting that all runs share
results.json                          the cluster, and the files of the study that last finished
standard.json.xz                      a copy of our standard rows, if the study adds to them
demo-5f3a9c1e/                        one scheme, with its ranges and its start
    trial-7.json                      a point of the search and its outcome
    trial-7-seed-2.json               that point on a fresh seed: a run without its weights
    trial-7-seed-2-steps-800.json     the same, in a longer run

A file's `checksum` covers its other fields. A grid's folder has a `grid.json`, which says where
each value's study is.
"""

import hashlib
import json
import platform
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simulator.stored_files import require_format, write_atomically

FORMAT = 2
SETTING, RESULTS = "study.json", "results.json"
# These parts of a setting are compared only to within a tolerance, since other hardware rounds
# differently. Another model or loss function differs by far more.
TOLERANCES = {
    "first loss": {"rtol": 1e-4, "atol": 0.0},
    "loss in training": {"rtol": 1e-4, "atol": 1e-6},
    "gradient's norm": {"rtol": 1e-3, "atol": 1e-6},
    "gradient's direction": {"rtol": 0.0, "atol": 2e-3},
}


class Folder:
    """A folder reads and writes the files of a study. With no path, it keeps them in memory."""

    def __init__(self, path: str | PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self._in_memory: dict[str, str] = {}
        self._needs_checksums = False
        self._header_bytes: bytes | None = None

    @contextmanager
    def claimed(self, setting: Mapping[str, Any], checks: Mapping[str, Any]) -> Iterator[None]:
        """Mark a new folder as this study's, and refuse one that holds anything else.

        `checks` is the part of the setting that format 1 did not record. If the study ends in an
        error before its first result, the folder is left free.
        """
        assert self.path is not None
        is_new = not any(self.path.glob("[!.]*"))
        if self.path.is_file() or not (is_new or (self.path / SETTING).exists()):
            raise ValueError(f"{self.path} is neither empty nor a study; choose another folder")
        self.path.mkdir(parents=True, exist_ok=True)
        header = {"format": FORMAT, "versions": _versions(), "setting": {**setting, **checks}}
        # Of two studies that start at once, only one creates the file, and both then read that.
        if is_new:
            write_atomically(self.path / SETTING, _with_checksum(header), replace=False)
        stored = self.header()
        assert stored is not None
        if stored["format"] == 1:
            self._require_same(stored["setting"], setting)
            warnings.warn(
                f"{self.path} is from an earlier release, which did not record enough to see every"
                " change to the model or the data; its runs are taken to be of these",
                stacklevel=4,
            )
            self.write(SETTING, header | {"first format": 1})
        else:
            self._require_same(stored["setting"], {**setting, **checks})
            self._warn_of_versions(stored["versions"])
        self._header_bytes = _with_checksum(header)
        try:
            yield
        except BaseException:
            if is_new and [*self.path.glob("[!.]*")] == [self.path / SETTING]:
                (self.path / SETTING).unlink()
            raise

    def header(self) -> dict[str, Any] | None:
        """Return the contents of study.json, or None if there is no such file.

        Call this before `read`, since the header says whether the other files must have checksums.
        """
        if (header := self.read(SETTING)) is None:
            return None
        assert self.path is not None
        if not {"format", "setting"} <= header.keys():
            raise ValueError(f"{self.path / SETTING} is not a study's; choose another folder")
        require_format(self.path, header["format"], FORMAT)
        self._needs_checksums = header.get("first format", header["format"]) != 1
        return self.read(SETTING)  # This time, a missing checksum is noticed.

    def read(self, name: str) -> dict[str, Any] | None:
        """Return a file's contents, or None if it is missing. A damaged file raises ValueError."""
        if self.path is None:
            return json.loads(self._in_memory.get(name, "null"))
        if not (file := self.path / name).is_file():
            return None
        try:
            record = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise self._damaged(name) from None
        checksum = record.pop("checksum", None)
        if (checksum is not None or self._needs_checksums) and checksum != digest(record):
            raise self._damaged(name)
        if checksum is None and "/trial-" in name and not _is_complete(record, "-seed-" in name):
            raise self._damaged(name)
        return record

    def write(self, name: str, contents: Mapping[str, Any]) -> None:
        if self.path is None:
            self._in_memory[name] = as_json(contents)
            return
        # An equal study that started at the same time may have failed and removed the header.
        if self._header_bytes and not (self.path / SETTING).exists():
            write_atomically(self.path / SETTING, self._header_bytes, replace=False)
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, _with_checksum(contents))

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Report a file as damaged if the block misses a key in it, or finds a wrong type.

        That can happen to a file of format 1, which has no checksum.
        """
        try:
            yield
        except (LookupError, TypeError, AttributeError):
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> ValueError:
        advice = "choose another folder" if name == SETTING else "remove it to do that part again"
        return ValueError(f"{self.path}/{name} is damaged; {advice}")

    def _require_same(self, stored: Mapping[str, Any], setting: Mapping[str, Any]) -> None:
        """Raise unless the stored setting is that of the study which wants the folder."""
        current = json.loads(as_json(setting))
        for name in {**stored, **current}:
            old, new = (side.get(name, "the default") for side in (stored, current))
            if name in TOLERANCES and name in stored and name in current:
                tolerance: Any = TOLERANCES[name]
                is_same = np.allclose(old, new, equal_nan=True, **tolerance)
            else:
                is_same = old == new
            if not is_same:
                raise ValueError(
                    f"{self.path} holds another study: its {name} is {old!s:.80}, not"
                    f" {new!s:.80}; give the same, or choose another folder"
                )

    def _warn_of_versions(self, stored: Mapping[str, str]) -> None:
        changes = [
            f"{name} {stored.get(name)} (now {current})"
            for name, current in _versions().items()
            if stored.get(name) != current
        ]
        if changes:
            warnings.warn(
                f"{self.path} was begun with {', '.join(changes)}; its runs may differ now",
                stacklevel=5,
            )


def as_json(value: object) -> str:
    """Return a value as JSON, with arrays as lists and other objects as their reprs."""
    return json.dumps(
        value, default=lambda other: other.tolist() if hasattr(other, "tolist") else repr(other)
    )


def digest(value: object) -> str:
    """Return a short checksum of a value's JSON."""
    return hashlib.sha256(as_json(value).encode()).hexdigest()[:8]


def _is_complete(record: Mapping[str, Any], is_run: bool) -> bool:
    """Return whether a trial or run without a checksum holds all that a search reads."""
    if not is_run:
        return {"tuned", "lr", "point", "val_loss", "diverged"} <= record.keys()
    history = record.get("history")
    columns = history.keys() if isinstance(history, dict) else set()
    return {"lr", "diverged"} <= record.keys() and {"val_loss", "seconds", "bytes"} <= columns


def _with_checksum(contents: Mapping[str, Any]) -> bytes:
    return as_json({**contents, "checksum": digest(contents)}).encode()


def _versions() -> dict[str, str]:
    try:
        toolkit = version("detonation-toolkit")
    except PackageNotFoundError:  # It runs from a checkout.
        toolkit = "unknown"
    return {
        "detonation-toolkit": toolkit,
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
    }
