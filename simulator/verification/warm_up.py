"""Imported by the server that workers are forked from, so that none repeats the slow start."""

from contextlib import suppress

import torch
import torch._dynamo

from detonation import DeMo
from detonation.backend import checkpoint, preparation  # noqa: F401
from simulator.drivers.virtual import VirtualRanks

# A DeMo step loads the compiled kernel. If it fails, the workers will fail too, and say why.
with suppress(Exception):
    VirtualRanks([[torch.zeros(8, 8)]], DeMo(topk=2)).step([[torch.eye(8)]], lr=1.0)
