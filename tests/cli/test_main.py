"""What all commands have in common."""

import pytest


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nope", "No such command 'nope'"),
        ("compare --stpes 3", "--steps"),
        ("compare --steps many", "Invalid value for '--steps'"),
    ],
)
def test_a_usage_mistake_is_one_line(line, cause, refusal):
    assert cause in refusal(line)


def test_no_arguments_lists_the_commands(command):
    status, output, _ = command("")
    assert status == 0
    assert all(name in output for name in ("compare", "predict", "train", "verify"))
