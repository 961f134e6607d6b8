"""The oracle: what should happen, in float64, written from docs/specification.md.

It shares no code with `detonation`, has no fast path, and needs only NumPy and SciPy.
`reference.conformance` holds any implementation against it.
"""

from reference.members import run
from reference.options import (
    SGD,
    AdamW,
    Adopt,
    Averager,
    DeMo,
    DesLoc,
    DiLoCo,
    Full,
    Gossip,
    Lion,
    LocalAdam,
    LocalSGD,
    MuLoCo,
    Muon,
    NoSync,
    Pair,
    PowerSGD,
    Random,
    Rule,
    Scheme,
    Setup,
    Sign,
    SparseLoCo,
    SparseMuLoCo,
    Striding,
    Tensor,
    Wire,
)
from reference.oracle import initial_state, join, step
from reference.payload import mean_payload_bytes, payload_bytes
from reference.wire import round_to

__all__ = [
    "SGD",
    "AdamW",
    "Adopt",
    "Averager",
    "DeMo",
    "DesLoc",
    "DiLoCo",
    "Full",
    "Gossip",
    "Lion",
    "LocalAdam",
    "LocalSGD",
    "MuLoCo",
    "Muon",
    "NoSync",
    "Pair",
    "PowerSGD",
    "Random",
    "Rule",
    "Scheme",
    "Setup",
    "Sign",
    "SparseLoCo",
    "SparseMuLoCo",
    "Striding",
    "Tensor",
    "Wire",
    "initial_state",
    "join",
    "mean_payload_bytes",
    "payload_bytes",
    "round_to",
    "run",
    "step",
]
