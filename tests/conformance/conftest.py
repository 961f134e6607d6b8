import os

import pytest

from simulator.verification import OnRealRanks, OnVirtualRanks


@pytest.fixture(scope="session")
def effort():
    """Options for `check`: few seeded examples, or many with CONFORMANCE_PROFILE=thorough."""
    profile = os.environ.get("CONFORMANCE_PROFILE", "quick")
    seed = int(os.environ.get("CONFORMANCE_SEED", "0"))
    return lambda examples, variant=0: {
        "profile": profile,
        "seed": 100 * seed + variant,
        "examples": examples if profile == "quick" else None,
    }


@pytest.fixture(scope="module")
def workers():
    """Not for the whole session: an idle gloo rank polls its sockets, and these are dozens."""
    with OnRealRanks() as adapter:
        yield adapter


@pytest.fixture
def real(workers, monkeypatch):
    """The one adapter whose processes a file's tests share. A test may change its settings."""
    for setting in ("schemes", "meshes", "files"):
        monkeypatch.setattr(workers, setting, getattr(workers, setting))
    return workers


@pytest.fixture
def virtual():
    return OnVirtualRanks()


@pytest.fixture(params=["virtual", "real"])
def ours(request):
    return request.getfixturevalue(request.param)
