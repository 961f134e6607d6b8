"""The machines: devices, clusters, and what a collective costs on their links."""
