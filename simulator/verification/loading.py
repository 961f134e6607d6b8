"""Finds a user's adapter or scheme from its name on the command line."""

import importlib
import inspect
import runpy
import sys
from pathlib import Path
from typing import Any

from detonation import Scheme
from reference.conformance import Adapter

_FORM = "FILE.py:NAME or MODULE:NAME"


def load(target: str) -> Adapter | Scheme:
    """Run a file or import a module, and return the named adapter or scheme, built if a class."""
    source, _, name = target.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"cannot read {target!r}: name an adapter or a scheme as {_FORM}")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    try:
        namespace = _run(source)
    except Exception as error:
        raise ValueError(f"cannot load {source}: {type(error).__name__}: {error}") from error

    usable = [key for key, value in namespace.items() if _is_usable(value)]
    if name not in usable:
        found = f"choose from {', '.join(usable)}" if usable else "it has none"
        raise ValueError(f"{source} has no adapter or scheme named {name}; {found}")
    try:
        value = namespace[name]
        built: Any = value() if inspect.isclass(value) else value
        return built
    except TypeError as error:
        raise ValueError(f"cannot build {name}(): {error}; name an instance instead") from error


def _run(source: str) -> dict[str, Any]:
    """As `python FILE` and `python -m MODULE` do, this lets the code import its neighbours."""
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    return runpy.run_path(source) if is_file else vars(importlib.import_module(source))


def _is_usable(value: object) -> bool:
    kind = value if inspect.isclass(value) else type(value)
    return issubclass(kind, Adapter | Scheme) and kind is not Adapter
