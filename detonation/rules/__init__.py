"""The built-in update rules."""

from detonation.rules.adam import AdamW, Adopt
from detonation.rules.lion import Lion
from detonation.rules.muon import Muon
from detonation.rules.plain import SGD, Sign

__all__ = ["SGD", "AdamW", "Adopt", "Lion", "Muon", "Sign"]
