"""The built-in workloads by name."""

import os
from collections.abc import Callable
from pathlib import Path

from simulator.workloads.lm import lm
from simulator.workloads.seq2seq import seq2seq
from simulator.workloads.vit import vit
from simulator.workloads.workload import Workload

WORKLOADS: dict[str, Callable[..., Workload]] = {"lm": lm, "vit": vit, "seq2seq": seq2seq}


def load_workload(name: str, data: str | os.PathLike[str] | None = None, **size: int) -> Workload:
    """`lm`, `vit` or `seq2seq`, on its built-in data or on the file or folder `data`.

    `size` takes `width` (a multiple of 64) and `layers`, and for text `seq_len`.

    >>> model = load_workload("lm", width=128, layers=5).build_model(seed=0)
    >>> sum(parameter.numel() for parameter in model.parameters())
    1049984
    """
    if not isinstance(name, str) or name.lower() not in WORKLOADS:
        raise ValueError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    build = WORKLOADS[name.lower()]
    options = build.__kwdefaults__ or {}
    if unknown := sorted(set(size) - set(options)):
        raise ValueError(f"{name} has no option {unknown[0]!r}; choose from {', '.join(options)}")
    return build(None if data is None else Path(data).expanduser(), **size)
