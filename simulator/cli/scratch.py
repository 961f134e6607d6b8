"""Keeping the conformance kit's caches out of the user's working folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest.mock import patch


@contextmanager
def leaving_nothing() -> Iterator[None]:
    """No `.hypothesis`, and no `__pycache__` for the user's modules, from here or a worker."""
    from hypothesis.configuration import set_hypothesis_home_dir  # slow to import

    with (
        TemporaryDirectory(prefix="detonation-") as folder,
        patch.dict(os.environ, HYPOTHESIS_STORAGE_DIRECTORY=folder, PYTHONDONTWRITEBYTECODE="1"),
        patch.object(sys, "dont_write_bytecode", True),
    ):
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
