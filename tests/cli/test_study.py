import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import simulator as sim
from simulator.cli.demo import DEMO_SCHEMES
from simulator.studies import running

TINY = "study vit --layers 1 -s full -s nosync --steps 2 --trials 2 --seeds 2 --folder kept"


@pytest.fixture(autouse=True)
def no_worker_processes(monkeypatch):
    """Each would import torch, and tests/studies covers them."""
    monkeypatch.setattr(running, "Workers", lambda most: ThreadPoolExecutor(1))


def test_it_prints_exports_and_goes_on_from_its_folder(command, refusal, tmp_path):
    exports = " ".join(f"--export table.{suffix}" for suffix in ("md", "tex", "csv", "png"))
    status, output, errors = command(f"{TINY} {exports}")
    found = sim.Study.load("kept")
    assert (status, output, errors) == (0, f"{found}\n", "")
    assert (tmp_path / "table.tex").read_text() == found.to_latex()
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")

    _, output, _ = command(f"{TINY} --bandwidth 1Gbps --json")
    dense, _ = json.loads(output, parse_constant=pytest.fail)["table"]
    assert dense["val_loss"] == found.table["val_loss"][0]
    assert dense["seconds"] < found.table["seconds"][0] / 10
    assert "holds another study: its number of nodes" in refusal(f"{TINY} --nodes 3")


@pytest.mark.parametrize("grid", ["replicas=2,4", "layers=1,2", "period=1,2"])
def test_a_grid_is_printed_and_plotted(command, grid, tmp_path):
    line = "study vit --layers 1 -s full -s diloco --steps 2 --trials 1 --seeds 1 --batch-size 2"
    status, output, errors = command(f"{line} --grid {grid} --folder kept --export gap.png")
    found = sim.Grid.load("kept")
    assert (status, output, errors) == (0, f"{found}\n", "")
    assert f"{found.name}={','.join(map(str, found.studies))}" == grid
    assert found.table["val_loss"][1] != found.table["val_loss"][3]
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid replicas", "takes a name and its values"),
        ("--grid perod=8,16", "no scheme has an option 'perod'"),
        ("--extend 0", "extend must be"),
        ("--start absent", "absent holds no finished study"),
        ("--export table.doc", "must end in .md, .tex, .csv"),
        ("--trials 0", "trials must be"),
        ("vit --seq-len 8", "vit has no option 'seq_len'"),
        ("vit --model gpt2", "only lm takes a pretrained model"),
        ("-s full --train-on tpu", "unknown device"),
        ("--nodes 1000000", "of memory"),
    ],
)
def test_a_mistake_is_one_line(refusal, arguments, message):
    assert message in refusal(f"study {arguments}")


def test_without_options_it_prints_our_stored_study(command):
    status, output, _ = command("study")
    ours = sim.study("standard", [])
    assert (status, output) == (0, f"{ours}\n")
    assert set(DEMO_SCHEMES) <= set(ours.table["scheme"])
