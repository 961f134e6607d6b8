"""`make gpu`, at its smallest and on whatever this machine has."""

from tests.benchmarks.gpu import __main__ as command


def test_it_checks_times_and_reports(tmp_path):
    assert not command.main(["--small", "--report", str(tmp_path / "report.md")])
    report = (tmp_path / "report.md").read_text()
    assert report.count("Examples passed: 2. Checks failed: 0.") == 3
    assert report.count("| True") == 3
    assert all(words in report for words in ("over fused AdamW", "predicted", "Every check passed"))


def test_a_part_that_fails_is_reported_and_the_others_still_run(tmp_path, monkeypatch):
    parts = {"kit": lambda options: 1 / 0, "step": lambda options: ("timed", True)}
    monkeypatch.setattr(command, "PARTS", parts)
    assert command.main(["--report", str(tmp_path / "report.md")])
    report = (tmp_path / "report.md").read_text()
    assert all(words in report for words in ("ZeroDivisionError", "timed", "Failed: kit."))
