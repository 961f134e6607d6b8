"""What all commands have in common."""

import pytest


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nope", "No such command 'nope'"),
        ("compare --stpes 3", "--steps"),
        ("compare --steps many", "Invalid value for '--steps'"),
        ("predict -s demo -s full", "predict takes one scheme"),
        ("train --scheme=demo -sfull", "train takes one scheme"),
    ],
)
def test_a_usage_mistake_is_one_line(line, cause, refusal):
    assert cause in refusal(line)


def test_a_repeated_option_is_not_dropped_in_silence(command):
    _, _, errors = command("compare --steps 5 --steps 0")
    assert errors.startswith("warning: --steps is repeated, and the last counts\nerror: steps must")


def test_no_arguments_lists_the_commands(command):
    status, output, _ = command("")
    assert status == 0
    assert all(name in output for name in ("compare", "predict", "train", "verify"))
