"""Reading a text file however it was saved."""

import codecs
import re
from os import PathLike
from pathlib import Path

from simulator.costs.units import Size


def read_text(path: str | PathLike[str], *, limit: int) -> str:
    """The text with plain newlines and spaces, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with Path(path).open("rb") as file:
        raw = file.read(limit + 1)
    if len(raw) > limit:
        raise ValueError(f"{path} is larger than the limit of {Size(limit)} for this kind of file")
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    text = re.sub("\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    return text.replace("\N{BYTE ORDER MARK}", "").rstrip("\x1a")


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows itself by the zero half of its first character.
    if b"\0" in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8"
