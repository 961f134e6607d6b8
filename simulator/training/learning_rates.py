"""A learning rate to start from, for any scheme.

The rates were found by short searches on the built-in workloads. Larger models want lower ones.
"""

import detonation as dt
from detonation.schemes.local_steps import LocalSteps

# Sign, AdamW and ADOPT all move a weight by about the rate, whatever the gradient's scale.
UNIT_STEP_RATE = 4e-3
MUON_RATE = 0.02
SGD_RATE = 0.3
LARGEST_SPARSE_FACTOR = 12.0


def default_lr(scheme: dt.Scheme | str) -> float:
    """A peak learning rate that suits the scheme's update rule and how much it sends.

    >>> [default_lr(scheme) for scheme in ("full", "random", "diloco", "localsgd")]
    [0.004, 0.025, 0.0021, 0.3]
    """
    scheme = dt.parse_scheme(scheme)
    rule = scheme.inner if isinstance(scheme, LocalSteps) else getattr(scheme, "update", None)
    if isinstance(rule, dt.Muon):
        rate = MUON_RATE
    elif isinstance(rule, dt.SGD):
        sends_signs = getattr(scheme, "wire", None) == "sign"
        rate = UNIT_STEP_RATE * _sparse_factor(scheme) if sends_signs else SGD_RATE
        rate *= 1 - rule.momentum
    else:
        # The sign of a few transformed coefficients is dense again, so it needs no larger rate.
        stays_sparse = getattr(scheme, "basis", "identity") == "identity"
        boosted = isinstance(rule, dt.Sign) and stays_sparse
        rate = UNIT_STEP_RATE * (_sparse_factor(scheme) if boosted else 1)
    if isinstance(scheme, LocalSteps) and isinstance(scheme.outer, dt.SGD):
        # Outer momentum lengthens every inner step, but only along directions that persist.
        rate /= max(1, scheme.outer_lr / (1 - scheme.outer.momentum)) ** (1 / 3)
    return float(f"{rate:.2g}")


def _sparse_factor(scheme: dt.Scheme) -> float:
    """Steps of unit size on a share of the coordinates must be larger to go as far."""
    if isinstance(scheme, dt.DeMo):
        share = min(1, scheme.topk / (scheme.chunk if scheme.flat else scheme.chunk**2))
    else:
        share = getattr(scheme, "fraction", 1.0)
    power = 2 / 3 if isinstance(scheme, dt.Random) else 1 / 2
    return min(share**-power, LARGEST_SPARSE_FACTOR)
