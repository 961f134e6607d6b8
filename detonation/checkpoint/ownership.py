"""Keeps one run from saving over another's checkpoints."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from detonation.backend.optimizer import Optimizer
from detonation.checkpoint.folder import Manifest, committed, number_of

# The save that each optimizer last read or wrote in each folder.
_LATEST: WeakKeyDictionary[Optimizer, dict[Path, str]] = WeakKeyDictionary()


def record(opt: Optimizer, generation: Path, run: str) -> None:
    opt._run_name = run
    _LATEST.setdefault(opt, {})[generation.parent.resolve()] = generation.name


def may_save(opt: Optimizer, root: Path, seen: Mapping[str, bool]) -> bool:
    """False if another node of the same elastic run has saved a later step in the folder, of which
    `seen` is this rank's view."""
    known = _LATEST.get(opt, {}).get(root.resolve())
    for newest in committed([dict(seen)])[-1:]:
        if newest == known:
            return True
        manifest = Manifest.read(root / newest)
        if manifest.run == opt._run_name and opt._is_elastic:
            return manifest.step <= opt.steps_taken
        overtaken = known is not None and number_of(newest) > number_of(known)
        if manifest.run != opt._run_name or overtaken:
            raise FileExistsError(
                f"{root} holds a checkpoint of another run, at step {manifest.step:,}; go on"
                " from it with load, choose another folder, or delete this one"
            )
    return True


@contextmanager
def sole_writer(root: Path, waits: bool) -> Iterator[None]:
    """Two runs that begin together both find the folder empty. The lock ends with the process, so
    a kill leaves none behind."""
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(root, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                raise FileExistsError(f"another run is saving into {root} at this moment") from None
            except OSError:
                pass  # A file system without locks goes unguarded.
        yield
