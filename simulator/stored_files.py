"""What the formats that we write have in common: whole writes, and a version."""

from pathlib import Path


def write_whole(path: Path, contents: bytes) -> None:
    """A kill leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def require_format(source: Path | str, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise ValueError(
            f"{source} has format {found}, and this release reads up to {newest};"
            " upgrade detonation-toolkit"
        )
