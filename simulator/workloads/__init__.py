"""Models, data and losses to train."""
