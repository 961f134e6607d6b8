"""Keeps one run from saving over another's checkpoints."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from detonation.backend.optimizer import Optimizer
from detonation.checkpoint.folder import Manifest, committed, number_of


@dataclass
class History:
    """Which run an optimizer belongs to, and the save that it last read or wrote in each folder."""

    run: str = field(default_factory=lambda: secrets.token_hex(8))
    latest: dict[Path, str] = field(default_factory=dict)

    def record(self, generation: Path, run: str) -> None:
        self.run, self.latest[generation.parent.resolve()] = run, generation.name

    def require_own(self, root: Path, seen: Mapping[str, bool]) -> None:
        """`seen` is this rank's view of the folder."""
        known = self.latest.get(root.resolve())
        for newest in committed([dict(seen)])[-1:]:
            if newest == known:
                return
            manifest = Manifest.read(root / newest)
            overtaken = known is not None and number_of(newest) > number_of(known)
            if manifest.run != self.run or overtaken:
                raise FileExistsError(
                    f"{root} holds a checkpoint of another run, at step {manifest.step:,}; go on"
                    " from it with load, choose another folder, or delete this one"
                )


_HISTORIES: WeakKeyDictionary[Optimizer, History] = WeakKeyDictionary()


def history_of(opt: Optimizer) -> History:
    return _HISTORIES.setdefault(opt, History())


@contextmanager
def sole_writer(root: Path) -> Iterator[None]:
    """Two runs that begin together both find the folder empty. The lock ends with the process, so
    a kill leaves none behind."""
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(root, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another run is saving into {root} at this moment") from None
            except OSError:
                pass  # A file system without locks goes unguarded.
        yield
