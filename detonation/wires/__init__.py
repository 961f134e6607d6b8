"""The built-in wires. Importing them makes their names known to the text form."""

from detonation.wires import codebooks, floats, integers, signs

__all__ = ["codebooks", "floats", "integers", "signs"]
