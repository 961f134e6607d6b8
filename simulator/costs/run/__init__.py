"""A whole run: what failures take from it, what it costs, and the loss that it gives up."""
