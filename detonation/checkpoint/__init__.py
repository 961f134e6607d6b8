"""Checkpoints that hold every replica's own state, and survive a kill at any moment."""
