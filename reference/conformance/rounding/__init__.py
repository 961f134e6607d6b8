"""How far a correct float32 implementation may be from the oracle.

The oracle's own code runs on `Interval`s in place of arrays, so no method is written twice.
"""

from reference.conformance.rounding.bounds import transform_error
from reference.conformance.rounding.interval import SLACK, Interval
from reference.conformance.rounding.ties import admissible

__all__ = ["SLACK", "Interval", "admissible", "transform_error"]
