"""Checkpoints that hold every replica's own state, and survive a kill at any moment."""

from detonation.backend.checkpoint.loading import load
from detonation.backend.checkpoint.saving import save

__all__ = ["load", "save"]
