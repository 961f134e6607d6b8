"""Training on virtual ranks."""
