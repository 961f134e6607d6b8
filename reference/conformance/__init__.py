"""A conformance kit for any implementation of docs/specification.md. It needs no torch.

Write an `Adapter`, then call `check` from a test or `verify` for the whole table.
docs/conformance.md has the details.
"""

from reference.conformance import strategies
from reference.conformance.adapter import Adapter, Oracle
from reference.conformance.cases import Case, Step
from reference.conformance.checks import CHECKS, check, replay
from reference.conformance.report import verify
from reference.conformance.run import ConformanceError

__all__ = [
    "CHECKS",
    "Adapter",
    "Case",
    "ConformanceError",
    "Oracle",
    "Step",
    "check",
    "replay",
    "strategies",
    "verify",
]
