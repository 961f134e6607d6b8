import pytest
import torch

from detonation.kernels import kernels_for


@pytest.fixture(params=["torch", "compiled"])
def kernel(request, monkeypatch):
    """Runs a test on each of the two CPU paths."""
    monkeypatch.setenv("DETONATION_KERNEL", request.param)
    assert kernels_for(torch.zeros(1)).name == request.param
