"""Schemes inside other people's trainers. Each module imports its trainer, which is an extra."""
