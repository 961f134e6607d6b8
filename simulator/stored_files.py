"""What the formats that we write have in common: whole writes, and a version."""

import os
from pathlib import Path
from uuid import uuid4


def write_whole(path: Path, contents: bytes, replace: bool = True) -> None:
    """Write a file so that a kill leaves the old one or the new one.

    Without `replace`, a file that is there stays, even if another process wrote it a moment ago.
    """
    draft = path.with_name(f".{path.name}.{uuid4().hex[:8]}.draft")  # Writers must not share one.
    try:
        draft.write_bytes(contents)
        if replace:
            draft.replace(path)
        else:
            _create(path, draft)
    except FileExistsError:
        pass
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def _create(path: Path, draft: Path) -> None:
    try:
        os.link(draft, path)
    except OSError:  # Either the file exists, or this file system has no hard links.
        with path.open("xb") as file:
            file.write(draft.read_bytes())


def require_format(source: Path | str, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise ValueError(
            f"{source} has format {found}, and this release reads up to {newest};"
            " upgrade detonation-toolkit"
        )
