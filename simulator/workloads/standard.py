"""The `standard` workload is a byte decoder on a text that is the same on every machine.

The text is the Python source of SymPy 1.14.0, by the SymPy Development Team, under the 3-clause
BSD licence. It is read from the installed package.

There are 278,928 examples of 32 tokens to train on, and 2,048 others are held out. No example
occurs twice, though about one held-out example in twenty is a common phrase that also occurs within
other lines.
"""

import hashlib
import importlib.util
import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from detonation.driver import whole_number
from simulator.workloads.lm import next_byte_loss
from simulator.workloads.models import Decoder, check_size
from simulator.workloads.splits import evenly_held_out
from simulator.workloads.workload import Workload

TEXT_SHA256 = "47d7eb9027b10c489cd106f137d14a839b0e0b22b9a6c02c109e021317e0901e"
REMEDY = "run: pip install --force-reinstall --no-deps sympy==1.14.0"
# Paths of tests, benchmarks, and parsers and tables that a program wrote.
EXCLUDED_PATHS = re.compile(r"test|benchmarks|_antlr|_generated|resolvent_lookup|polyquinticconst")


class StandardWorkload(Workload):
    """This type marks a workload whose runs default to the standard cluster and length."""


def standard(*, width: int = 64, layers: int = 1, seq_len: int = 32) -> Workload:
    """Build the standard workload, after checking that the installed SymPy has the right text."""
    check_size(width, layers)
    text = sympy_source()
    if hashlib.sha256(text).hexdigest() != TEXT_SHA256:
        raise ValueError(
            "the standard workload's text is the source of SymPy 1.14.0, and the installed "
            f"SymPy has another checksum; {REMEDY}"
        )
    whole_number("seq_len", seq_len, 2, len(text) // 2 - 1)
    windows = _distinct_windows(text, seq_len + 1)
    held = evenly_held_out(len(windows))
    return StandardWorkload(
        name="standard",
        model=partial(Decoder, width, layers),
        train=TensorDataset(torch.from_numpy(np.delete(windows, held, axis=0))),
        validation=TensorDataset(torch.from_numpy(windows[held])),
        loss=next_byte_loss,
        batch_size=4,
        seq_len=seq_len,
    )


@cache
def sympy_source() -> bytes:
    """Return each distinct line of SymPy's source once, without its indentation: 9.3 MB."""
    package = importlib.util.find_spec("sympy")  # An import would take a second.
    if package is None or package.origin is None:
        raise ValueError(f"the standard workload's text is the source of SymPy; {REMEDY}")
    root = Path(package.origin).parent
    # Strings sort alike on every system, and paths do not.
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py"))
    source = b"\n".join(
        (root / name).read_bytes() for name in names if not EXCLUDED_PATHS.search(name)
    )
    return b"\n".join(dict.fromkeys(map(bytes.strip, source.splitlines())))


def _distinct_windows(text: bytes, length: int) -> np.ndarray:
    """Cut the text into rows of `length` bytes, and drop repeated rows.

    The lines are distinct already, but lines that differ can still give the same row.
    """
    rows = (text[start : start + length] for start in range(0, len(text) - length + 1, length))
    return np.frombuffer(b"".join(dict.fromkeys(rows)), np.uint8).reshape(-1, length)
