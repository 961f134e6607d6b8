"""Saves in two phases: every rank writes its part, and only then does any write the manifest."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from detonation.backend.agreement import gather, require_agreement, together
from detonation.backend.optimizer import Optimizer
from detonation.checkpoint import folder
from detonation.checkpoint.contents import LiveRun
from detonation.checkpoint.parts import write_part


def save(path: str | os.PathLike[str], model: nn.Module, opt: Optimizer, extra: Any = None) -> None:
    """Write a checkpoint into the folder `path`. Every rank calls this, at the same step.

    Each rank writes its own weights, buffers, optimizer state, torch generators and `extra`, which
    is pickled. Nodes need not share a file system. The save is atomic: after a kill at any moment,
    `load` finds this one or the one before. Older ones are removed, and other files are left alone.

    >>> import tempfile
    >>> from detonation import load
    >>> model = nn.Linear(2, 2)
    >>> opt = Optimizer(model.parameters(), "demo")
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save(path, model, opt, extra={"epoch": 3})
    ...     load(path, model, opt)
    {'epoch': 3}
    """
    root, run = Path(path).expanduser(), LiveRun(model, opt, "save")
    axes, step, facts = run.axes, opt.steps_taken, run.facts()
    require_agreement({"the step": str(step)} | facts, axes)
    seen = together(lambda: folder.generations_in(root), axes)
    views = list(gather(seen, axes).values())
    generation = root / next(iter(gather(folder.next_generation(views, step), axes).values()))
    part = folder.part_name(run.replica, run.shard)

    try:
        inventory = together(lambda: write_part(generation / part, run.capture(extra)), axes)
    except Exception:
        folder.remove(generation)
        raise
    manifest = folder.Manifest(
        step=step,
        replicas=run.replicas,
        shards=run.shards,
        facts=facts,
        sharded=[name for name, layout in run.layouts().items() if layout.shards > 1],
        parts=dict(gather((part, inventory), axes).values()),
        beside=folder.parts_in(generation),
    )
    together(lambda: manifest.write(generation, part), axes)

    def prune() -> None:
        for name in seen.keys() - folder.committed(views)[-1:]:
            folder.remove(root / name)

    together(prune, axes)
