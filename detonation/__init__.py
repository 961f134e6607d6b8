"""Train over slow networks: shard inside a node, and send little between nodes.

The names below are the public interface. Modules inside the package are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from detonation.backend.optimizer import Optimizer
from detonation.rules import SGD, AdamW, Adopt, Muon, Sign
from detonation.schemes.base import Scheme, parse_scheme
from detonation.schemes.compressor import Selector
from detonation.schemes.demo import DeMo
from detonation.schemes.dense import Full, NoSync
from detonation.schemes.local_recipes import DesLoc, DiLoCo, LocalAdam, LocalSGD
from detonation.schemes.powersgd import PowerSGD
from detonation.schemes.subsampling import Random, Striding
from detonation.theory import drift_bounds, half_life, psi

if TYPE_CHECKING:
    from detonation.backend.checkpoint import load, save
    from detonation.backend.preparation import prepare

__all__ = [
    "SGD",
    "AdamW",
    "Adopt",
    "DeMo",
    "DesLoc",
    "DiLoCo",
    "Full",
    "LocalAdam",
    "LocalSGD",
    "Muon",
    "NoSync",
    "Optimizer",
    "PowerSGD",
    "Random",
    "Scheme",
    "Selector",
    "Sign",
    "Striding",
    "drift_bounds",
    "half_life",
    "load",
    "parse_scheme",
    "prepare",
    "psi",
    "save",
]

# FSDP and Distributed Checkpoint take as long to import as torch itself, so they wait until used.
_DEFERRED = {"load": "checkpoint", "save": "checkpoint", "prepare": "preparation"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"detonation.backend.{_DEFERRED[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
