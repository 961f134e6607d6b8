"""Our implementation keeps the laws, and survives the stateful machine on real ranks."""

import pytest
from hypothesis import strategies as st

from reference.conformance import check, strategies

ANY_SCHEME = st.one_of(list(strategies.ALL_SCHEMES.values()))
SELECTING = st.one_of(strategies.demo(), strategies.random(), strategies.striding())


@pytest.mark.parametrize("scheme", strategies.ALL_SCHEMES)
def test_counted_predicted_and_closed_form_bytes_are_equal(ours, scheme, effort):
    ours.meshes = [(2, 1), (2, 2), (3, 1), (1, 2)]
    assert check(ours, "bytes", scheme, **effort(3)).examples


@pytest.mark.parametrize("law", ["agree", "repeat", "reload", "reach", "zero"])
def test_law(ours, law, effort):
    assert check(ours, law, ANY_SCHEME, **effort(7)).examples


def test_momentum_is_conserved(ours, effort):
    assert check(ours, "conserve", SELECTING, **effort(10)).examples


@pytest.mark.parametrize("scheme", ["low-bit", "sparseloco"])
def test_feedback_loses_nothing(ours, scheme, effort):
    assert check(ours, "conserve", scheme, **effort(7)).examples


def test_looking_at_an_exchange_in_flight_changes_nothing(ours, effort):
    ours.meshes = [(2, 1), (2, 2)]
    assert check(ours, "repeat", strategies.desloc(period=3, delay=2), **effort(6)).examples


@pytest.mark.parametrize("files", [False, True], ids=["state_dict", "save and load"])
def test_machine_on_real_ranks(real, files, effort):
    real.files = files
    assert check(real, "machine", ANY_SCHEME, **effort(5 if files else 10, variant=files)).examples
