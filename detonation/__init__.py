"""Train over slow networks: shard inside a node, and send little between nodes.

The names below are the public interface. Modules inside the package are not.
"""

from detonation.backend.optimizer import Optimizer
from detonation.backend.preparation import prepare
from detonation.rules import SGD, AdamW, Adopt, Muon, Sign
from detonation.schemes.base import Scheme, parse_scheme
from detonation.schemes.compressor import Selector
from detonation.schemes.demo import DeMo
from detonation.schemes.dense import Full, NoSync
from detonation.schemes.local_recipes import DesLoc, DiLoCo, LocalAdam, LocalSGD
from detonation.schemes.powersgd import PowerSGD
from detonation.schemes.subsampling import Random, Striding
from detonation.theory import drift_bounds, half_life, psi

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
    "parse_scheme",
    "prepare",
    "psi",
]
