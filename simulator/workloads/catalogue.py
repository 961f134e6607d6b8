"""The built-in workloads by name."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simulator.text_files import blaming
from simulator.workloads.hugging_face import is_hugging_face
from simulator.workloads.images import read_images
from simulator.workloads.lm import lm, pretrained_lm, python_manual
from simulator.workloads.seq2seq import seq2seq
from simulator.workloads.texts import read_prose, read_texts
from simulator.workloads.vit import digits, vit
from simulator.workloads.workload import Workload

# How each is built, how it reads a user's data, and its own data.
WORKLOADS: dict[str, tuple[Callable[..., Any], ...]] = {
    "lm": (lm, read_prose, python_manual),
    "vit": (vit, read_images, digits),
    "seq2seq": (seq2seq, read_texts, python_manual),
}


def load_workload(
    name: str,
    data: Any = None,
    *,
    columns: str | int | Sequence[str | int] | None = None,
    model: str | os.PathLike[str] | None = None,
    **size: int,
) -> Workload:
    """`lm`, `vit` or `seq2seq`, on its built-in data or on `data`.

    Args:
        data: A file or folder. For text it may be a Hugging Face `datasets.Dataset`, with the
            column "text", or for `seq2seq` the columns "source" and "target".
        model: For `lm`, the name or folder of a pretrained model to train in place of ours.
        size: `width` (a multiple of 64) and `layers` of our model, and for text `seq_len`.

    >>> model = load_workload("lm", width=128, layers=5).build_model(seed=0)
    >>> sum(parameter.numel() for parameter in model.parameters())
    1049984
    """
    if not isinstance(name, str) or name.lower() not in WORKLOADS:
        raise ValueError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    build, read, own_data = WORKLOADS[name.lower()]
    if model is not None and build is not lm:
        raise ValueError(f"only lm takes a pretrained model; give one for {name} to Workload")
    options = (build if model is None else pretrained_lm).__kwdefaults__ or {}
    if unknown := sorted(set(size) - set(options)):
        raise ValueError(f"{name} has no option {unknown[0]!r}; choose from {', '.join(options)}")
    if isinstance(data, str | os.PathLike):
        data = Path(data).expanduser()
    elif data is not None and not is_hugging_face(data):
        raise ValueError(f"data is a path or a datasets.Dataset, not a {type(data).__name__}")
    if model is not None:
        build = partial(pretrained_lm, str(Path(model).expanduser()))
    listed = columns.split(",") if isinstance(columns, str) else np.atleast_1d(columns or ())
    if data is None and columns:
        raise ValueError("columns are those of your own data, and no data is given")
    with blaming(data if isinstance(data, Path) else "the dataset"):
        examples = own_data() if data is None else read(data, [str(c).strip() for c in listed])
    return build(examples, **size)
