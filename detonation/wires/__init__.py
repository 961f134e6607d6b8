"""The built-in wires. Importing them makes their names known to the text form."""

from detonation.wires.floats import Bf16, Fp16, Fp32
from detonation.wires.signs import Signs

__all__ = ["Bf16", "Fp16", "Fp32", "Signs"]
