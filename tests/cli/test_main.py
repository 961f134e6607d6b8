"""What all commands have in common."""

import re
import tomllib

import pytest

import detonation as dt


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


def test_the_version_is_the_packages(command, request):
    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    status, output, _ = command("--version")
    assert (status, output.split()[:2]) == (0, [project["name"], project["version"]])


@pytest.mark.parametrize("line", ["--help", "compare --help", "predict --help"])
def test_help_has_an_example_of_every_scheme(command, line):
    listing = command(line)[1].partition("what each sends:\n")[2].partition("\n\n")[0]
    listed = {type(dt.parse_scheme(text)) for text in re.findall(r"(?m)^ +(\S+)", listing)}
    public = [value for name in dt.__all__ if isinstance(value := getattr(dt, name), type)]
    assert listed == {own for own in public if issubclass(own, dt.Scheme)} - {
        dt.Scheme,
        dt.Averager,
        dt.Selector,
    }
