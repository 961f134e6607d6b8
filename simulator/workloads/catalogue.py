"""The built-in workloads by name."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simulator.text_files import blaming
from simulator.workloads.hugging_face import is_hugging_face
from simulator.workloads.images import read_images
from simulator.workloads.lm import lm, pretrained_lm, python_manual
from simulator.workloads.seq2seq import seq2seq
from simulator.workloads.standard import standard
from simulator.workloads.texts import read_prose, read_texts
from simulator.workloads.vit import digits, vit
from simulator.workloads.workload import Workload

# How each is built, how it reads a user's data, and its own data.
TAKE_DATA: dict[str, tuple[Callable[..., Any], ...]] = {
    "lm": (lm, read_prose, python_manual),
    "vit": (vit, read_images, digits),
    "seq2seq": (seq2seq, read_texts, python_manual),
}
WORKLOADS = (*TAKE_DATA, "standard")


def load_workload(
    name: str,
    data: Any = None,
    *,
    columns: str | int | Sequence[str | int] | None = None,
    model: str | os.PathLike[str] | None = None,
    **size: int,
) -> Workload:
    """A small built-in model, on its own data or on yours.

    `lm` is a decoder on bytes, and learns the Python language reference. That text comes from the
    standard library, so losses change slightly with Python's version. `vit` is a vision
    transformer, and learns Alpaydin and Kaynak's handwritten digits, from scikit-learn. `seq2seq`
    is an encoder-decoder on bytes, and fills gaps in the text of `lm`. Losses are cross-entropy in
    nats, for a byte or an image. A tenth of the examples, at most 2,048, is held out, the same for
    every seed.

    Your data is a file of up to 256 MB. Text is UTF-8, -16 or -32, and is used as it is written. A
    table is CSV, TSV, JSON Lines or a JSON list, and for text it may be a `datasets.Dataset`.

    - `lm` takes a text file, or a table's column `text`, or its only one.
    - `seq2seq` takes up to 2,000,000 pairs: the columns `source` and `target`, or the only two
      besides an `id`. A file with a tab in most lines is a table whatever its name. In any other
      text it learns to fill gaps.
    - `vit` takes up to 100,000 images, and resizes them to a square of at most 32 x 32. They may
      be a folder with a subfolder of pictures for each class; an `.npz` of up to 1 GB unpacked,
      with the arrays `images` and `labels`, or `x` and `y`; or a table with a column `label`, or
      without a header the class first, and n x n pixels, or n x n x 3 with the channels last.

    A table's first row is a header if it has the names in `columns`, or usual ones such as
    `source`, `en` or `label`. A few rows of one cell above and below a table are taken for titles,
    and left out. Where the columns are not plain, the refusal lists them.

    Args:
        name: "standard", "lm", "vit" or "seq2seq".
        data: The path of your own data, or a `datasets.Dataset`.
        columns: Those that hold the text, the source and the target, or the class; or an archive's
            two arrays. Give names or numbers from 1, as in `("en", "de")`, `"en,de"` or `(2, 3)`.
        model: For `lm`, the name or folder of a pretrained causal language model to train in place
            of ours, on its own tokens. It needs the `hf` extra, and a far lower learning rate.
        size: `width` (64, or a multiple) and `layers` (2, or for `seq2seq` 1 in each stack) of our
            model. For text, `seq_len`: the tokens in an example of `lm` (64), or the bytes to which
            a pair's sentences are cut, with a warning (128).

    >>> model = load_workload("lm", width=128, layers=5).build_model(seed=0)
    >>> sum(parameter.numel() for parameter in model.parameters())
    1049984
    """
    if not isinstance(name, str) or name.lower() not in WORKLOADS:
        raise ValueError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    if name.lower() == "standard":
        if data is not None or columns is not None or model is not None:
            raise ValueError(
                "standard has a fixed text and model; give data, columns or model to lm"
            )
        _check_options(name, standard, size)
        return standard(**size)
    build, read, own_data = TAKE_DATA[name.lower()]
    if model is not None and build is not lm:
        raise ValueError(f"only lm takes a pretrained model; give one for {name} to Workload")
    _check_options(name, build if model is None else pretrained_lm, size)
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


def _check_options(name: str, build: Callable[..., Any], given: Iterable[str]) -> None:
    options = build.__kwdefaults__ or {}
    if unknown := sorted(set(given) - set(options)):
        raise ValueError(f"{name} has no option {unknown[0]!r}; choose from {', '.join(options)}")
