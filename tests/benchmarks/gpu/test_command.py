"""`make gpu` is rehearsed at its smallest, and its runner is tried on parts that misbehave."""

import fcntl
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

from tests.benchmarks.gpu import __main__ as command
from tests.benchmarks.gpu import runner
from tests.benchmarks.gpu.parts import PARTS, Part
from tests.benchmarks.gpu.records import Skipped, add_row
from tests.support.rotation import IS_THOROUGH

HOLD_LOCK = """import fcntl, sys, time
file = open(sys.argv[1], "w")
fcntl.flock(file, fcntl.LOCK_EX)
print(flush=True)
time.sleep(600)"""


def test_every_part_is_rehearsed_on_the_cpu(tmp_path, monkeypatch):
    # Here, since the other tests' parts import this file, and need no torch.
    from tests.benchmarks.gpu.forked_part import ForkedPart

    if not IS_THOROUGH:  # The tests below start their parts as the command does.
        monkeypatch.setattr(runner, "start", ForkedPart)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = tmp_path / "report.md"
    options = ["--small", "--minutes", "60", "--peer", str(tmp_path), "--report", str(path)]
    assert command.main(options) == 0, path.read_text()
    report = path.read_text()
    assert "Every check that ran passed. Skipped: triton-kit, triton-step, paper." in report
    assert report.count(": passed (") == len(PARTS) - 3
    assert report.count("| True     |\n") == 7
    for words in ("need a GPU", "`make .peer` installs it", "over fused AdamW", "predicted"):
        assert words in report


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command with functions of this file as its parts. Returns its status and report."""
    path = tmp_path / "report.md"
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))

    def run(*functions, arguments=(), **part_options):
        module = f"{command.__package__}.{Path(__file__).stem}"
        parts = {f.__name__: Part(f"{module}:{f.__name__}", 1, **part_options) for f in functions}
        monkeypatch.setattr(command, "PARTS", parts)
        return command.main(["--report", str(path), *arguments]), path.read_text()

    return run


def succeeds(options):
    add_row({"result": "fine", "passed": True})


def raises(options):
    add_row({"result": "first row"})
    raise ZeroDivisionError("on purpose")


def crashes(options):
    add_row({"result": "first row"})
    os.kill(os.getpid(), signal.SIGKILL)


def finds_a_fault(options):
    add_row({"result": "first row", "passed": True})
    add_row({"result": "second row", "passed": False})


def falls_back(options):
    warnings.warn("the Triton kernels failed their self-check", RuntimeWarning, stacklevel=1)
    add_row({"result": "first row", "passed": True})


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (raises, "ZeroDivisionError: on purpose"),
        (crashes, "it ended with status -9"),
        (finds_a_fault, "a check did not pass"),
        (falls_back, "the Triton kernels fell back"),
    ],
)
def test_a_part_that_fails_keeps_its_rows_and_the_next_still_runs(part, reason, run):
    status, report = run(part, succeeds, kernel="triton")
    assert status == 1
    for words in (f"Failed: {part.__name__}.", reason, "first row", "## succeeds: passed"):
        assert words in report


def says_nothing(options):
    pass


def cannot_run(options):
    raise Skipped("It needs a quantum computer.")


def test_only_a_part_that_says_why_may_give_no_result(run):
    status, report = run(cannot_run)
    assert status == 0
    assert "It needs a quantum computer." in report
    status, report = run(says_nothing)
    assert status == 1
    assert "it gave no result" in report


def hangs_with_a_child(options):
    lock = Path(os.environ["TEST_FOLDER"], "lock")
    child = subprocess.Popen([sys.executable, "-c", HOLD_LOCK, lock], stdout=subprocess.PIPE)
    child.stdout.readline()
    add_row({"result": "first row"})
    print("its last words")
    child.wait()


def test_a_part_that_hangs_is_ended_with_its_children_and_the_next_still_runs(run, tmp_path):
    status, report = run(hangs_with_a_child, succeeds, arguments=["--minutes", "0.25"])
    assert status == 1
    for words in ("it ran out of time", "first row", "its last words", "## succeeds: passed"):
        assert words in report
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It raises if the child is still alive.


def waits_to_see_its_row(options):
    add_row({"result": "first row"})
    path = Path(os.environ["TEST_FOLDER"], "report.md")
    while "first row" not in (report := path.read_text()):
        time.sleep(0.05)
    add_row({"passed": "has not finished" in report and "## succeeds: not started" in report})


def test_the_report_is_written_while_a_part_runs(run):
    status, report = run(waits_to_see_its_row, succeeds, arguments=["--minutes", "2"])
    assert status == 0, report


def test_limits_share_one_deadline_even_if_every_part_hangs(tmp_path, monkeypatch):
    limits = {}

    def use_up(name, part, settings, limit, show):
        limits[name] = limit

    monkeypatch.setattr(command, "run_part", use_up)
    monkeypatch.setattr(command.time, "monotonic", lambda: sum(limits.values()))
    command.main(["--report", str(tmp_path / "report.md")])
    assert sum(limits.values()) < 8 * 60
    assert limits == pytest.approx({name: part.seconds for name, part in PARTS.items()}, rel=0.02)
