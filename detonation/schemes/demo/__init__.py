"""DeMo: the largest coefficients of each block of the momentum."""

from detonation.schemes.demo.scheme import DeMo

__all__ = ["DeMo"]
