"""What can be asked of the oracle: update rules, schemes, tensors and the mesh.

These are plain records with the names and defaults of the specification. They hold no arithmetic.
An author's own method is a subclass of `Rule`, `Wire`, `Averager` or `Scheme` that does.
"""

# ruff: noqa: F401
from reference.options.local import (
    DesLoc,
    DiLoCo,
    Gossip,
    Local,
    LocalAdam,
    LocalSGD,
    MuLoCo,
    Period,
    SparseLoCo,
    SparseMuLoCo,
)
from reference.options.model import Dtype, Matrices, Setup, Tensor, is_stack
from reference.options.rules import SGD, AdamW, Adopt, Lion, Muon, Rule, Sign
from reference.options.schemes import (
    Averager,
    Basis,
    Decoupled,
    DeMo,
    Full,
    NoSync,
    Pair,
    PowerSGD,
    Random,
    Scheme,
    Striding,
    has_own_step,
    is_authored,
)
from reference.options.wires import LowBit, SumType, Wire, WireName
