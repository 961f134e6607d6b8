"""Our own study in the standard setting, which is stored so that nobody has to run it again.

One compressed JSON file holds its index and the files that the index lists. To keep it small, a
run's history has the training loss only for the first seed, and no drift or rate.
"""

import json
import lzma
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from simulator.costs import Cluster
from simulator.stored_files import write_whole
from simulator.studies.entry import Entry, read_entry
from simulator.studies.folder import RESULTS, SETTING, Folder, as_json
from simulator.studies.identity import DEFAULTS
from simulator.training.setting import STANDARD_CLUSTER

NAME = "standard.json.xz"  # Here, and in each folder whose study builds on it.
OURS = Path(__file__).with_name(NAME)
STEPS, BATCH_SIZE, SEEDS, EXTEND = 1680, 4, (1, 2, 3), 4
_ALIKE = {"steps": STEPS, "batch_size": BATCH_SIZE, "shards": 1}
_CHANGE_NO_LOSS = ("device", "vmap", "progress", "eval_every")


def is_standard(workload: object, cluster: Cluster, options: Mapping[str, Any]) -> bool:
    """Whether runs with these arguments of `train` can be compared with ours. Links may differ."""
    changed = [
        name
        for name, value in options.items()
        if name not in _CHANGE_NO_LOSS
        and not _is_one_of(value, None, DEFAULTS[name], _ALIKE.get(name))
    ]
    is_named = isinstance(workload, str) and workload.lower() == "standard"
    mesh = cluster.nodes, cluster.ranks, cluster.sites
    return is_named and not changed and mesh == (STANDARD_CLUSTER.nodes, STANDARD_CLUSTER.ranks, 1)


def stored_entries(file: Path = OURS) -> list[Entry]:
    """The rows, baseline first. Their runs have no times until they are retimed."""
    store, files = Folder(None), _read(file)
    for name, record in files.items():
        store.write(name, record)
    return [read_entry(store, listed) for listed in files[RESULTS]["entries"]]


def add_to_ours(folder: Path, order: Sequence[str]) -> None:
    """Store the rows of a finished study, in place of any that have the same labels."""
    store, old = Folder(folder), _read(OURS) if OURS.exists() else {RESULTS: {"entries": []}}
    header, results = store.header(), store.read(RESULTS) or {}
    rows = {listed["label"]: listed for listed in old[RESULTS]["entries"] + results["entries"]}
    index = [rows[label] for label in order if label in rows]
    files = {SETTING: header, RESULTS: {"entries": index}}
    for listed in index:
        for name in (*listed["trials"], *listed["runs"], *listed["longer_runs"]):
            files[name] = _thinned(store.read(name) or old[name], name == listed["runs"][0])
    write_whole(OURS, lzma.compress(as_json(files).encode()))


def _thinned(record: dict[str, Any], keeps_loss: bool) -> dict[str, Any]:
    if "history" not in record:
        return record
    history = record["history"]
    blank = dict.fromkeys(("loss", "drift", "lr", "seconds"), [math.nan] * len(history["step"]))
    kept = {"loss": [round(loss, 3) for loss in history["loss"]]} if keeps_loss else {}
    return record | {"history": history | blank | kept}


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(lzma.decompress(file.read_bytes()))
    except (OSError, lzma.LZMAError):
        raise ValueError(f"{file} is missing or damaged; run the study again to copy it") from None


def _is_one_of(value: object, *usual: object) -> bool:
    """It never compares an array, and takes an empty list for an empty tuple."""
    if isinstance(value, list | tuple | dict):
        return not value
    return isinstance(value, str | int | float | None) and value in usual
