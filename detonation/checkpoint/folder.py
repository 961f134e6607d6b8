"""A checkpoint's folder, as one node sees it.

    save-000007-step-600-5f3a9c1e/     one generation
        replica-0-shard-0/ ...         the parts that this node wrote
        manifest.json                  written only once every rank's part is on its disk

A generation counts if any node has its manifest.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

# For each file of a part, its "bytes" and its "sha256".
Inventory: TypeAlias = dict[str, dict[str, Any]]

FORMAT = 1
MANIFEST = "manifest.json"
_GENERATION = re.compile(r"save-(\d{6,})-step-\d+-[0-9a-f]{8}")


class NoCheckpointError(FileNotFoundError):
    """No rank finds a finished save, so a run may start afresh without losing one."""


@dataclass(frozen=True)
class Manifest:
    step: int
    replicas: int
    shards: int
    facts: dict[str, str]
    sharded: list[str]  # The tensors that are split by rows. Every shard has a copy of the others.
    parts: dict[str, Inventory]
    beside: list[str]  # The parts in this folder, which tells a deleted part from a lost node.

    def write(self, generation: Path, writer: str) -> None:
        body = {"format": FORMAT} | asdict(self)
        draft = generation / f"{writer}.draft"
        with draft.open("w", encoding="utf-8") as file:
            json.dump(body | {"sha256": _digest(body)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(generation / MANIFEST)
        for changed in (generation, generation.parent):
            sync_folder(changed)

    @classmethod
    def read(cls, generation: Path) -> "Manifest":
        file = generation / MANIFEST
        try:
            body = json.loads(file.read_bytes())
            is_newer = body["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{file} is truncated or corrupt") from None
        if is_newer:
            raise ValueError(
                f"{file} has format {body['format']}, and this release reads up to {FORMAT};"
                " upgrade detonation-toolkit"
            )
        if body.pop("sha256", None) != _digest(body):
            raise ValueError(f"{file} is corrupt: its checksum has changed")
        del body["format"]
        return cls(**body)


def part_name(replica: int, shard: int) -> str:
    return f"replica-{replica}-shard-{shard}"


def parts_in(generation: Path) -> list[str]:
    return sorted(part.name for part in generation.glob("replica-*-shard-*") if part.is_dir())


def generations_in(path: Path) -> dict[str, bool]:
    """Each generation's name, and whether this node has its manifest."""
    if not path.exists():
        return {}
    if not path.is_dir():
        raise ValueError(f"{path} is a file, and a checkpoint is a folder")
    if _GENERATION.fullmatch(path.name):
        raise ValueError(f"{path} is one save of a checkpoint; give the folder above it")
    found = [entry for entry in path.iterdir() if _GENERATION.fullmatch(entry.name)]
    return {entry.name: (entry / MANIFEST).is_file() for entry in found}


def committed(views: list[dict[str, bool]]) -> list[str]:
    """The generations that count, given what every rank sees, oldest first."""
    names = {name for view in views for name, has_manifest in view.items() if has_manifest}
    return sorted(names, key=lambda name: (_number(name), name))


def next_generation(views: list[dict[str, bool]], step: int) -> str:
    """The random ending keeps apart saves of the same number by nodes that have not met since."""
    number = 1 + max((_number(name) for view in views for name in view), default=0)
    return f"save-{number:06}-step-{step}-{secrets.token_hex(4)}"


def remove(generation: Path) -> None:
    """The manifest goes first, so that what a kill leaves behind does not count."""
    with suppress(OSError):  # Ranks that share the folder all try.
        (generation / MANIFEST).unlink()
    shutil.rmtree(generation, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _number(generation: str) -> int:
    return int(generation.split("-")[1])


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
