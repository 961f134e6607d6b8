"""Who took part in which step: a list of changes, and the file that holds it."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FORMAT = 1


class Change(NamedTuple):
    """From `step` on these `nodes` take part. Those that have `joined` start from the others."""

    step: int
    nodes: tuple[int, ...]
    joined: tuple[int, ...] = ()

    @classmethod
    def of(cls, step: int, nodes: Sequence[int], joined: Sequence[int] = ()) -> "Change":
        return cls(step, tuple(sorted(nodes)), tuple(sorted(joined)))


def write_log(file: Path, changes: Sequence[Change]) -> None:
    """A kill leaves the old log or the new one, and several nodes may share the file."""
    draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    lines = ",\n".join(json.dumps(change._asdict()) for change in changes)
    draft.write_text(f'{{"format": {FORMAT}, "changes": [\n{lines}\n]}}\n')
    draft.replace(file)
