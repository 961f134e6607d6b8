"""Our own implementation as adapters for `reference.conformance`.

>>> from reference.conformance import check
>>> check(OnVirtualRanks(), "oracle", "striding", examples=3).examples
3
"""

from simulator.verification.real import OnRealRanks
from simulator.verification.virtual import OnVirtualRanks

__all__ = ["OnRealRanks", "OnVirtualRanks"]
