"""How far a correct float32 implementation may be from the oracle.

The oracle's own code runs on `Interval`s in place of arrays, so no method is written twice.
"""

from reference.conformance.rounding import operations  # noqa: F401  It teaches intervals NumPy.
from reference.conformance.rounding.bounds import transform_error
from reference.conformance.rounding.coefficients import Coefficients
from reference.conformance.rounding.interval import SLACK, Interval, Undecided, Unsupported

__all__ = ["SLACK", "Coefficients", "Interval", "Undecided", "Unsupported", "transform_error"]
