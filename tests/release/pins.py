"""Finds the pinned releases, and unpacks their files for the tests."""

import shutil
from pathlib import Path

import pytest


def holding(file):
    return [found.parent for found in sorted(Path(__file__).parent.glob(f"*/{file}"))]


def unpacked(name):
    """A fixture with the folder of this name, from each release that recorded one."""
    archive = f"{name}.tar.xz"

    @pytest.fixture(scope="module", params=holding(archive), ids=lambda release: release.name)
    def folder(request, tmp_path_factory):
        scratch = tmp_path_factory.mktemp(name)
        shutil.unpack_archive(request.param / archive, scratch)
        return scratch / name

    return folder
