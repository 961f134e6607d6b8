"""A study's folder. All of it is JSON, and each file is written whole and has a checksum.

study.json                            the format, the versions, and the setting that all runs share
results.json                          which files make up the study that last finished
demo-5f3a9c1e/                        one scheme, with its ranges and its start
    trial-7.json                      a point of the search and its outcome
    trial-7-seed-2.json               that point on a fresh seed: a run without its weights
    trial-7-seed-2-steps-800.json     the same, in a longer run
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

from simulator.stored_files import require_format, write_whole

FORMAT = 2
SETTING, RESULTS = "study.json", "results.json"
# Other hardware rounds differently. Another model or loss function differs by far more.
TOLERANCES = {
    "first loss": {"rtol": 1e-4, "atol": 0.0},
    "loss in training": {"rtol": 1e-4, "atol": 1e-6},
    "gradient's norm": {"rtol": 1e-3, "atol": 1e-6},
    "gradient's direction": {"rtol": 0.0, "atol": 2e-3},
}


class Folder:
    """The files of a study. With no path, it holds the same in memory."""

    def __init__(self, path: str | PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self._held: dict[str, str] = {}
        self._needs_checksums = False
        self._claim: bytes | None = None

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
        ours = {"format": FORMAT, "versions": _versions(), "setting": {**setting, **checks}}
        # Of two studies that start at once, only one creates the file, and both then read that.
        if is_new:
            write_whole(self.path / SETTING, _sealed(ours), replace=False)
        theirs = self.header()
        assert theirs is not None
        if theirs["format"] == 1:
            self._require_same(theirs["setting"], setting)
            warnings.warn(
                f"{self.path} is from an earlier release, which did not record enough to see every"
                " change to the model or the data; its runs are taken to be of these",
                stacklevel=4,
            )
            self.write(SETTING, ours | {"first format": 1})
        else:
            self._require_same(theirs["setting"], {**setting, **checks})
            self._warn_of_versions(theirs["versions"])
        self._claim = _sealed(ours)
        try:
            yield
        except BaseException:
            if is_new and [*self.path.glob("[!.]*")] == [self.path / SETTING]:
                (self.path / SETTING).unlink()
            raise

    def header(self) -> dict[str, Any] | None:
        """The contents of study.json. Read it first, as it says how to check the other files."""
        if (found := self.read(SETTING)) is None:
            return None
        assert self.path is not None
        if not {"format", "setting"} <= found.keys():
            raise ValueError(f"{self.path / SETTING} is not a study's; choose another folder")
        require_format(self.path, found["format"], FORMAT)
        self._needs_checksums = found.get("first format", found["format"]) != 1
        return self.read(SETTING)

    def read(self, name: str) -> dict[str, Any] | None:
        if self.path is None:
            return json.loads(self._held.get(name, "null"))
        if not (file := self.path / name).is_file():
            return None
        try:
            found = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise self._damaged(name) from None
        stored = found.pop("checksum", None)
        if (stored is not None or self._needs_checksums) and stored != digest(found):
            raise self._damaged(name)
        if stored is None and "/trial-" in name and not _is_whole(found, "-seed-" in name):
            raise self._damaged(name)
        return found

    def write(self, name: str, contents: Mapping[str, Any]) -> None:
        if self.path is None:
            self._held[name] = as_json(contents)
            return
        if self._claim and not (self.path / SETTING).exists():  # A twin study has let go of it.
            write_whole(self.path / SETTING, self._claim, replace=False)
        (self.path / name).parent.mkdir(exist_ok=True)
        write_whole(self.path / name, _sealed(contents))

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Name the file if it lacks what is looked for, as one without a checksum may."""
        try:
            yield
        except (LookupError, TypeError, AttributeError):
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> ValueError:
        advice = "choose another folder" if name == SETTING else "remove it to do that part again"
        return ValueError(f"{self.path}/{name} is damaged; {advice}")

    def _require_same(self, theirs: Mapping[str, Any], setting: Mapping[str, Any]) -> None:
        ours = json.loads(as_json(setting))
        for name in {**theirs, **ours}:
            there, here = (side.get(name, "the default") for side in (theirs, ours))
            if name in TOLERANCES and name in theirs and name in ours:
                tolerance: Any = TOLERANCES[name]
                is_same = np.allclose(there, here, equal_nan=True, **tolerance)
            else:
                is_same = there == here
            if not is_same:
                raise ValueError(
                    f"{self.path} holds another study: its {name} is {there!s:.80}, not"
                    f" {here!s:.80}; give the same, or choose another folder"
                )

    def _warn_of_versions(self, theirs: Mapping[str, str]) -> None:
        changes = [
            f"{name} {theirs.get(name)} (now {ours})"
            for name, ours in _versions().items()
            if theirs.get(name) != ours
        ]
        if changes:
            warnings.warn(
                f"{self.path} was begun with {', '.join(changes)}; its runs may differ now",
                stacklevel=5,
            )


def as_json(value: object) -> str:
    return json.dumps(
        value, default=lambda other: other.tolist() if hasattr(other, "tolist") else repr(other)
    )


def digest(value: object) -> str:
    return hashlib.sha256(as_json(value).encode()).hexdigest()[:8]


def _is_whole(record: Mapping[str, Any], is_run: bool) -> bool:
    """Whether a trial or a run of format 1, which has no checksum, holds what a search reads."""
    if not is_run:
        return {"tuned", "lr", "point", "val_loss", "diverged"} <= record.keys()
    history = record.get("history")
    columns = history.keys() if isinstance(history, dict) else set()
    return {"lr", "diverged"} <= record.keys() and {"val_loss", "seconds", "bytes"} <= columns


def _sealed(contents: Mapping[str, Any]) -> bytes:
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
