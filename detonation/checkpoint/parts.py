"""One rank's part of a save: a Distributed Checkpoint of its own.

A single checkpoint for all ranks would need a shared file system, and would keep one replica's copy
of tensors that have the same name.
"""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import PicklingError, Unpickler
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from detonation.checkpoint.contents import Contents
from detonation.checkpoint.folder import Inventory, durably, sync_folder, underlying
from detonation.core.engine import Traffic

_OBJECTS = "objects.pt"
# Classes that have moved since a release pickled them in `extra`. A scheme only cached its Descent.
_MOVED = {
    ("detonation.engine", "Traffic"): Traffic,
    ("detonation.descent", "Descent"): SimpleNamespace,
}


def write_part(folder: Path, contents: Contents) -> Inventory:
    """Return once the files are on the disk."""
    folder.mkdir(parents=True)
    with durably(folder / _OBJECTS) as file:
        try:
            torch.save(contents.objects, file)
        except (AttributeError, TypeError, PicklingError) as error:
            raise ValueError(f"extra cannot be pickled: {error}") from None
    tensors = {f"model/{name}": value for name, value in contents.values.items()}
    for name, state in contents.states.items():
        tensors |= {f"optimizer/{name}/{entry}": value for entry, value in state.items()}
    with _on_one_rank(f"cannot write {folder}"):
        dcp.save(tensors, storage_writer=_Writer(folder), no_dist=True)
    for changed in (folder, folder.parent):
        sync_folder(changed)
    return {file.name: _describe(file) for file in sorted(folder.iterdir())}


def verify_part(folder: Path, inventory: Inventory) -> None:
    for name, expected in inventory.items():
        file = folder / name
        if not file.is_file():
            raise ValueError(f"{file} is missing")
        if (size := file.stat().st_size) < expected["bytes"]:
            raise ValueError(f"{file} is truncated: it has {size} of {expected['bytes']} bytes")
        if _describe(file) != expected:
            raise ValueError(f"{file} is corrupt: its checksum has changed")


class PartReader(dcp.FileSystemReader):
    """Reads a part one tensor at a time, into the host's memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, self._metadata = folder, super().read_metadata()
        self._entries: dict[str, list[str]] = {}
        for key in self._metadata.state_dict_metadata:
            if key.startswith("optimizer/"):
                name, _, entry = key.removeprefix("optimizer/").rpartition("/")
                self._entries.setdefault(name, []).append(entry)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def objects(self) -> dict[str, Any]:
        pickle = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
        return torch.load(self._folder / _OBJECTS, "cpu", pickle, weights_only=False)

    def tensor(self, name: str) -> tuple[Tensor, dict[str, Tensor]]:
        """The value and the optimizer's state."""
        value = self._allocate(f"model/{name}")
        keys = {entry: f"optimizer/{name}/{entry}" for entry in self._entries.get(name, ())}
        state = {entry: self._allocate(key) for entry, key in keys.items()}
        wanted = {f"model/{name}": value} | {keys[entry]: state[entry] for entry in state}
        with _on_one_rank(f"cannot read {self._folder}"):
            dcp.load(
                {k: v for k, v in wanted.items() if v.numel()}, storage_reader=self, no_dist=True
            )
        return value, state

    def _allocate(self, key: str) -> Tensor:
        stored = self._metadata.state_dict_metadata[key]
        assert isinstance(stored, dcp.TensorStorageMetadata)
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


class _Unpickler(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MOVED.get((module, name)) or super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would record the folder's path, as a class that other systems cannot unpickle."""


@contextmanager
def _on_one_rank(complaint: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except dcp.CheckpointException as failure:  # It wraps everything, Ctrl-C included.
            cause = next(iter(failure.failures.values()))[0]
            if not isinstance(cause, Exception):
                raise cause from None
            raise OSError(f"{complaint}: {underlying(cause)}") from cause


def _describe(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return {"bytes": file.stat().st_size, "sha256": digest}
