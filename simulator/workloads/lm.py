"""`lm`: a small decoder that predicts the next byte of a text."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from detonation.driver import whole_number
from simulator.text_files import read_text
from simulator.workloads.models import Decoder, check_size
from simulator.workloads.splits import hold_out
from simulator.workloads.workload import Workload


def lm(data: Path | None, *, width: int = 64, layers: int = 2, seq_len: int = 64) -> Workload:
    check_size(width, layers)
    whole_number("seq_len", seq_len)
    text = python_manual() if data is None else read_text(data)
    train, validation = hold_out(windows(text, seq_len + 1, data))
    return Workload(
        name="lm",
        model=partial(Decoder, width, layers),
        train=TensorDataset(*train),
        validation=TensorDataset(*validation),
        loss=next_byte_loss,
        seq_len=seq_len,
    )


def next_byte_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    tokens = batch[0].long()
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def python_manual() -> str:
    """The Python language reference, as the standard library ships it for `help()`."""
    from pydoc_data.topics import topics

    # Topics quote one another at length, which would put held-out text in the training set.
    paragraphs = (part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def windows(text: str, length: int, path: Path | None) -> Tensor:
    """The text's UTF-8 bytes, cut into rows of `length`."""
    encoded = bytearray(text.strip().encode())
    if len(encoded) < 2 * length:
        raise ValueError(
            f"{path or 'the built-in text'} has {len(encoded):,} bytes of text; at least "
            f"{2 * length:,} are needed, for one example to train on and one to hold out"
        )
    return torch.frombuffer(encoded, dtype=torch.uint8).unfold(0, length, length)
