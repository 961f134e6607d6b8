"""Checksums of batches and of a scheme's options, which are the same in every process."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_DEEPEST = 12  # Objects may refer to each other in a ring.


def checksum(values: Iterable[Any]) -> str:
    """A short checksum of the values' contents. It takes them one at a time."""
    found = hashlib.sha256()
    for value in values:
        for piece in _pieces(value, _DEEPEST):
            found.update(piece)
    return found.hexdigest()[:16]


def without_addresses(text: str) -> str:
    """A repr without the memory addresses, which differ between processes."""
    return re.sub(r" at 0x\w+", "", text)


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().to_dense().flatten().clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif (parts := _parts(value)) is None:
        yield without_addresses(repr(value)).encode() + b","
    elif depth:
        yield f"[{len(parts)}".encode()
        for part in parts:
            yield from _pieces(part, depth - 1)


def _parts(value: Any) -> list[Any] | None:
    """What a container, a function or an object holds; None if its repr says all there is."""
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, FunctionType):
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        constants = [own for own in named if isinstance(own, int | float | str | tuple)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, enclosed, constants]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, ModuleType | type):
        return [value.__name__]
    return [type(value), vars(value)] if hasattr(value, "__dict__") else None
