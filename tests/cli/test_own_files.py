"""A user's scheme, rule or wire, named as FILE.py:NAME in every command."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import pytest

import detonation as dt
import simulator as sim
from simulator.studies.folder import Folder

MINE = """\
from __future__ import annotations
from dataclasses import dataclass
import torch
import detonation as dt

with open("ran.txt", "a") as log:
    log.write("x")

@dataclass(frozen=True, kw_only=True)
class Seldom(dt.Scheme):
    period: int = 2
    inner: dt.Rule = "sgd"
    def stages(self, sizes):
        return [dt.Stage(self.learn), dt.Stage(self.meet, period=self.period)]
    def learn(self, shard, step):
        yield from self.inner.descend(shard, shard.gradient, "inner")
    def meet(self, shard, step):
        shard.weight = (yield dt.Collective("all_reduce", shard.weight)) / shard.replicas

@dataclass(frozen=True, kw_only=True)
class Clamp(dt.Rule):
    limits: tuple[float, float] = (-1, 1)
    def direction(self, g, states, ages):
        return g.clamp(*self.limits)

@dataclass(frozen=True, kw_only=True)
class Halves(dt.Wire):
    def encode(self, values):
        return values.bfloat16().view(torch.uint8)
    def decode(self, message, count):
        return message.view(torch.bfloat16).float()

rare = Seldom(period=8, inner=Clamp())
"""
TINY = "vit --steps 2 --batch-size 2 --nodes 2"


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "mine.py").write_text(MINE)
    yield tmp_path / "mine.py"
    sys.modules.pop("mine", None)


def as_json(command, line):
    status, output, errors = command(f"{line} --json")
    assert status == 0, errors
    return json.loads(output)


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("mine.py:Seldom:period=4", "seldom:period=4"),
        ("./mine.py:Seldom(period=4)", "seldom:period=4"),
        ("mine.py:rare", "seldom:period=8,inner=clamp"),
        ("mine.py:rare:period=5", "seldom:period=5,inner=clamp"),
        (
            "diloco:inner=mine.py:Clamp(limits=(-2,2)),compress=demo(wire='mine.py':Halves)",
            "diloco:inner=clamp(limits=(-2,2)),compress=demo(wire=halves)",
        ),
    ],
)
def test_a_class_or_an_instance_is_read_at_any_depth_and_its_file_runs_once(text, read, mine):
    scheme = dt.parse_scheme(text, files=True)
    assert str(scheme) == read
    assert (
        dt.parse_scheme(text.replace("./", "").replace("mine.py", str(mine)), files=True) == scheme
    )
    assert Path("ran.txt").read_text() == "x"


def test_a_file_may_import_its_neighbours_and_its_package(tmp_path):
    Path("variant.py").write_text("from mine import rare")
    texts = ["mine.py:rare", "variant.py:rare"]
    assert len({dt.parse_scheme(text, files=True) for text in texts}) == 1
    (package := tmp_path / "package_of_methods").mkdir()
    (package / "__init__.py").write_text("TOPK = 5")
    (package / "few.py").write_text(
        "import detonation\nfrom . import TOPK\nit = detonation.DeMo(topk=TOPK)"
    )
    assert dt.parse_scheme(f"{package}/few.py:it", files=True) == dt.DeMo(topk=5)


def test_predict_and_sweep_price_it(command):
    whole = as_json(command, "predict lm -s full")["payload_bytes"]
    assert (
        as_json(command, "predict lm -s mine.py:rare --timeline t.json")["payload_bytes"]
        == whole / 8
    )
    rows = as_json(command, "sweep lm -s full --vary wire=fp32,mine.py:Halves")
    assert [row["wire"] for row in rows] == ["fp32", "halves"]
    assert rows[0]["payload_bytes"] == whole > rows[1]["payload_bytes"]


def test_a_built_in_keeps_its_name_beside_a_files_class(command):
    Path("same.py").write_text(MINE.replace("Seldom", "Gossip"))
    try:
        found = as_json(command, f"compare {TINY} -s same.py:Gossip -s gossip:period=2,wire=bf16")
    finally:  # Later tests must find the built-in under this name.
        type(dt.parse_scheme("same.py:Gossip", files=True)).__name__ = "Forgotten"
    labels = [row["scheme"] for row in found["runs"]]
    assert labels == ["same.gossip", "detonation.gossip:period=2,wire=bf16"]


@pytest.mark.parametrize("folder", ["plain", "it's a (b), c=[d - e  # f"])
def test_the_lines_that_plan_prints_name_the_same_scheme(command, mine, folder):
    Path(folder).mkdir()
    file = mine.rename(Path(folder, "mine.py"))
    text = f"{file}:Seldom:period=100,inner={file}:Clamp(limits=(-2,2))"
    scheme, flags = dt.parse_scheme(text, files=True), f"-s {shlex.quote(text)} --bandwidth 10Gbps"
    printed = command(f"plan lm {flags}")[1].replace("\\\n", "")
    launch, study = re.findall(r"^    (?:torchrun|detonation study) .*", printed, re.MULTILINE)
    for line in (launch, study):
        (named,) = (word for word in shlex.split(line) if ".py:" in word)
        assert named.startswith(str(file.resolve()))
        assert dt.parse_scheme(named, files=True) == scheme
    printed = command(f"plan gpt2 {flags}")[1]
    (call,) = re.findall(
        r"^    model, opt = .*?(?=^    torchrun)", printed, re.MULTILINE | re.DOTALL
    )
    with patch.object(dt, "prepare", return_value=(None, None)) as prepare:
        exec(dedent(call), {"dt": dt, "model": None, "lr": 0.1})
    assert prepare.call_args.args[1] == scheme


def test_a_class_without_a_file_gets_a_statement_and_no_command():
    exec(MINE, notebook := {"__name__": "__main__"})
    table = sim.plan("lm", sim.Cluster(), [notebook["rare"]])
    assert "    # No command can launch it. Seldom is defined in a notebook" in str(table)
    advice = table.attrs["recommendation"]
    for line in (*advice["launch"], advice["study"]):
        assert line.startswith("# No command") and "name it as FILE.py:Seldom" in line


def test_training_resumes_after_its_file_has_moved(command, mine):
    line = "train vit --batch-size 2 --checkpoint saves -s {0}:Seldom:inner={0}:Clamp --steps {1}"
    assert as_json(command, line.format("mine.py", 2))["first_step"] == 0
    mine.rename("renamed.py")
    assert as_json(command, line.format("renamed.py", 4))["first_step"] == 2


def test_a_study_resumes_and_is_opened_without_running_its_file(command, mine):
    line = f"study {TINY} --trials 1 --seeds 1 --folder found -s {{}}:Seldom"
    first = as_json(command, line.format("mine.py"))
    written = {file: file.stat().st_mtime_ns for file in Path("found").glob("*/*")}
    Path("elsewhere").mkdir()
    assert as_json(command, line.format(shutil.copy(mine, "elsewhere"))) == first
    assert written == {file: file.stat().st_mtime_ns for file in Path("found").glob("*/*")}

    def rename_in_the_folder(old, new):
        for file in Path("found").glob("**/*.json"):
            contents = json.loads(file.read_text().replace(old, new))
            del contents["checksum"]
            Folder(file.parent).write(file.name, contents)

    rename_in_the_folder("mine.seldom", "mine.unseen")
    assert "row seldom is left out" in command("predict lm -s full --evidence found")[2]
    Path("ran.txt").unlink()
    rename_in_the_folder("mine.unseen", f"{shutil.copy(mine, 'unseen.py')}:Seldom")
    assert sim.Study.load("found").table["tuned"][0] == first["table"][0]["tuned"]
    assert not Path("ran.txt").exists()


@pytest.mark.parametrize(
    ("target", "rows"),
    [
        ("mine.py:Clamp", ["full:update=clamp", "desloc:period=3,inner=clamp"]),
        ("mine.py:Halves", ["full:wire=halves", "demo:wire=halves", "diloco:period=3,wire=halves"]),
        (
            "mine.py:Seldom:period=3 -s mine.py:rare",
            ["seldom:period=3", "seldom:period=8,inner=clamp"],
        ),
    ],
)
def test_verify_checks_any_part(command, target, rows):
    found = as_json(command, f"verify {target} --ranks virtual --check reload --examples 2")
    assert [(r["scheme"], r["examples"]) for r in found["virtual ranks"]["results"]] == [
        (row, 2) for row in rows
    ]


def test_verify_fails_a_rule_that_hides_its_state(command, mine):
    mine.write_text(MINE.replace("g.clamp(*self.limits)", "g + torch.rand(())"))
    assert command("verify mine.py:Clamp --ranks virtual --check reload --examples 2")[0] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent.py:Seldom", "there is no file absent.py"),
        ("full:wire=bf16,update=no, such.py:Clamp", "there is no file no, such.py"),
        ("mine.py", "FILE.py:NAME"),
        ("mine.py:Often", "named Often; choose from Seldom, Clamp, Halves, rare"),
        ("mine.py:Clamp", "Clamp is not a scheme"),
        ("full:wire=mine.py:Clamp", "Clamp(limits=(-1, 1)) is not a wire"),
        ("mine.py:rare:often=1", "no option 'often'"),
        ("mine.py:Seldom:period=0", "(mine.py, line 14)"),
        ("raises.py:It", "cannot load raises.py, line 2: ZeroDivisionError"),
        ("exits.py:It", "cannot load exits.py, line 1: SystemExit"),
        ("slip.py:It", "cannot load slip.py, line 2: SyntaxError"),
    ],
)
def test_a_mistake_gets_one_line(refusal, text, message):
    Path("raises.py").write_text("\n1 / 0")
    Path("exits.py").write_text("raise SystemExit")
    Path("slip.py").write_text("\nclass")
    assert message in refusal(f"predict lm -s '{text}'")
