"""A study's folder. All of it is JSON, and each file is written whole or not at all.

study.json                   the format, and the setting that every run in the folder shares
results.json                 which files make up the study that last finished
demo-5f3a9c1e/               one scheme, with its ranges
    trial-7.json             a point of the search and its loss
    trial-7-seed-2.json      that point on a fresh seed: a run without its weights
"""

import hashlib
import json
import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from simulator.stored_files import require_format, write_whole

FORMAT = 1
SETTING, RESULTS = "study.json", "results.json"
# Other hardware rounds differently. Another model or loss function differs by far more.
LOSS_TOLERANCE = 1e-4


class Folder:
    """With no path, it holds the same in memory."""

    def __init__(self, path: str | PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self._held: dict[str, str] = {}
        self._unwritten: dict[str, Any] | None = None

    def claim(self, setting: Mapping[str, Any]) -> None:
        """Refuse a folder that holds anything else. A new one is marked with its first result."""
        ours, theirs = json.loads(as_json(setting)), self.setting()
        if theirs is None:
            self._unwritten = {"format": FORMAT, "setting": ours}
            if self.path is not None:
                if self.path.is_file() or any(self.path.glob("[!.]*")):
                    raise ValueError(
                        f"{self.path} is neither empty nor a study; choose another folder"
                    )
                self.path.mkdir(parents=True, exist_ok=True)
            return
        for name in theirs | ours:
            there, here = (side.get(name, "the default") for side in (theirs, ours))
            is_close = name == "first loss" and math.isclose(there, here, rel_tol=LOSS_TOLERANCE)
            if there != here and not is_close:
                raise ValueError(
                    f"{self.path} holds another study: its {name} is {there!s:.80}, not"
                    f" {here!s:.80}; give the same, or choose another folder"
                )

    def setting(self) -> dict[str, Any] | None:
        if (found := self.read(SETTING)) is None:
            return None
        assert self.path is not None
        if not {"format", "setting"} <= found.keys():
            raise ValueError(f"{self.path / SETTING} is not a study's; choose another folder")
        require_format(self.path, found["format"], FORMAT)
        return found["setting"]

    def read(self, name: str) -> dict[str, Any] | None:
        if self.path is None:
            return json.loads(self._held.get(name, "null"))
        if not (file := self.path / name).is_file():
            return None
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{file} is damaged; remove it to do that part again") from None

    def write(self, name: str, contents: Mapping[str, Any]) -> None:
        if setting := self._unwritten:
            self._unwritten = None
            self.write(SETTING, setting)
        if self.path is None:
            self._held[name] = as_json(contents)
            return
        (self.path / name).parent.mkdir(exist_ok=True)
        write_whole(self.path / name, as_json(contents).encode())


def as_json(value: object) -> str:
    return json.dumps(
        value, default=lambda other: other.tolist() if hasattr(other, "tolist") else repr(other)
    )


def digest(value: object) -> str:
    return hashlib.sha256(as_json(value).encode()).hexdigest()[:8]
