"""One training step: what it asks of the cluster, and how long that takes."""
