import shlex

import pytest

from simulator.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(command):
    """Runs a command line that must be refused in one line, and returns that line."""

    def run(line):
        status, output, errors = command(line)
        assert (status, output, errors.count("\n")) == (2, "", 1)
        return errors

    return run
