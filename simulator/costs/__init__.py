"""Cost models: the bytes, seconds and memory of a scheme on a cluster."""
