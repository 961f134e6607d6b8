import json
import sys

import pytest
from hypothesis.configuration import set_hypothesis_home_dir

USERS_FILE = """\
from dataclasses import dataclass

import detonation as dt
from reference.conformance import Oracle

class Lazy(Oracle):
    def step(self, gradients, lrs):
        super().step(gradients, [0.0] * len(lrs))

@dataclass(frozen=True, kw_only=True)
class Biggest(dt.Selector):
    def count(self, size):
        return 1
    def select(self, momentum, step, tensor):
        return momentum.abs().argmax()[None]
"""


@pytest.fixture
def verify(command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USERS_FILE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "faulty.py").write_text("import no_such_module")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda line: command(f"verify {line}")


def test_ours_by_default_on_both_kinds_of_rank(verify):
    status, out, _ = verify(
        "-s full -s demo:topk=2 --check oracle --check conserve --mesh 2x1 --examples 2"
    )
    rows = [line.split() for line in out.splitlines()]
    table = [["scheme", "oracle", "conserve"], ["full", "2", "-"], ["demo:topk=2", "2", "2"]]
    assert status == 0
    assert rows[:4] == [["virtual", "ranks"], *table]
    assert rows[rows.index(["real", "ranks"]) + 1 :][:3] == table
    assert out.count("conserve for full: the scheme promises no error feedback") == 2
    assert out.count("meshes other than 2x1") == 2


def test_a_whole_row_runs_on_both_kinds_at_once(verify):
    status, out, _ = verify("-s nosync --mesh 1x1 --examples 1 --json")
    virtual, real = json.loads(out).items()
    assert (status, virtual[0], real[0]) == (0, "virtual ranks", "real ranks")
    assert virtual[1]["results"] == real[1]["results"] and real[1]["examples"] >= 10


def test_a_failing_adapter_exits_with_1_and_says_how_to_rerun(verify):
    status, out, _ = verify("mine.py:Lazy -s full --check oracle")
    assert status == 1
    assert "FAIL" in out
    assert "replay(adapter, 'oracle', Case(" in out


def test_a_users_scheme_as_json(verify):
    status, out, _ = verify("mine.py:Biggest --check bytes --mesh 2x1 --examples 2 --json")
    result = {"scheme": "biggest", "check": "bytes", "examples": 2, "failure": None, "left_out": []}
    assert status == 0
    assert [report["results"] for report in json.loads(out).values()] == [[result]] * 2


def test_it_leaves_nothing_in_the_working_folder(verify, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    set_hypothesis_home_dir(tmp_path / ".hypothesis")  # As if it had been imported in this folder.
    (tmp_path / "mine.py").rename(tmp_path / "imported_by_verify.py")
    before = set(tmp_path.iterdir())
    assert verify("imported_by_verify:Oracle -s full --check oracle --examples 20")[0] == 0
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-s demon", "demo, desloc, diloco"),
        ("mine.py:Lazy -s demon", "unknown scheme 'demon'; choose from demo"),
        ("--check all", "unknown check 'all'; choose from oracle"),
        ("--profile slow", "choose from quick, thorough"),
        ("--profile slow --examples 1", "choose from quick, thorough"),
        ("--ranks gpu", "choose from virtual, real, both"),
        ("--mesh 2x0", "such as 2x3"),
        ("--mesh 9x9", "check it on virtual ranks"),
        ("--examples 0", "at least 1"),
        ("-s full --check conserve", "none of these checks applies"),
        ("mine.py", "FILE.py:NAME"),
        ("absent.py:Lazy", "there is no file absent.py"),
        ("absent:Lazy", "No module named 'absent'"),
        ("faulty.py:Lazy", "No module named 'no_such_module'"),
        ("mine.py:Busy", "choose from Oracle, Lazy, Biggest"),
    ],
)
def test_a_mistake_gets_one_line(verify, line, message):
    status, _, err = verify(line)
    assert (status, len(err.splitlines())) == (2, 1)
    assert message in err
