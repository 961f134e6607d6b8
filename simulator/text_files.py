"""Text, read the same however it was saved."""

import codecs
import re
import unicodedata
from pathlib import Path

MAX_FILE_BYTES = 256_000_000
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def check_file(path: Path) -> None:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {problem}")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} has {size / 1e6:,.0f} MB, and the limit is {MAX_FILE_BYTES / 1e6:.0f} MB; "
            "use a part of it, or give your own dataset to simulator.Workload"
        )


def read_text(path: Path) -> str:
    """UTF-8, -16, -32 or Windows-1252, as composed Unicode with plain line ends."""
    check_file(path)
    raw = path.read_bytes()
    try:
        text = _decode(raw)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252") from None
    text = re.sub(r"\r{0,2}\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path} is not text: line {line} has a NUL character")
    text = "\n".join(line.rstrip(" ") for line in text.replace("\xa0", " ").split("\n"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)


def _decode(raw: bytes) -> str:
    for mark, encoding in MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    # Without a mark, UTF-16 shows as zeros in the high byte of every space and Latin letter.
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if max(even, odd) > 10 * min(even, odd) + min(len(raw), 4096) // 40:
        return raw.decode("utf-16-le" if odd > even else "utf-16-be")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        # One damaged byte must not turn a whole file of UTF-8 into Windows-1252.
        text = raw.decode("utf-8", errors="replace")
        damaged = text.count("\ufffd")
        intact = len(text) - len(text.encode("ascii", errors="ignore")) - damaged
        return text if intact > damaged else raw.decode("cp1252")
