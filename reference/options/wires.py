"""The wires by name, and the base for an author's own."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

LowBit = Literal["int8", "int4", "int2", "codebook2", "codebook3", "codebook4"]
WireName = Literal["fp32", "bf16", "fp16", "sign", LowBit]


@dataclass(frozen=True, kw_only=True)
class Wire:
    """The base for the twin of a `detonation.Wire`. The built-in ones go by their names.

    >>> import numpy as np
    >>> class Tenths(Wire):
    ...     def round(self, values):
    ...         return np.rint(10 * values) / 10
    """

    keeps_error: ClassVar[bool] = True

    def round(self, values: Any) -> Any:
        """What arrives when one rank sends this vector."""
        raise TypeError(f"{type(self).__name__} must define round")
