import json

import pytest

import simulator as sim
from simulator.cli import main
from simulator.cli.commands.compare import DEMO_SCHEMES

TINY = ["--steps", "2", "--batch-size", "2"]


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds text.txt, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 20)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["compare", *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_demo_prints_a_table_and_saves_a_plot(compare, tmp_path):
    status, output, _ = compare("--data", "text.txt", *TINY)
    assert status == 0
    rows = output.split("\n\n")[1].splitlines()[2:]
    assert [row.split(":")[0] for row in rows] == [text.split(":")[0] for text in DEMO_SCHEMES]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_json_is_strict_and_holds_the_librarys_figures(compare, tmp_path):
    schemes = ["-s", "demo:topk=8", "-s", "nosync", "--lr", "0.01", "--lr", "0.02"]
    cluster = ["--nodes", "3", "--bandwidth", "1Mbps", "--latency", "5ms", "--device", "h100"]
    _, output, _ = compare("seq2seq", "--data", "text.txt", "--json", *schemes, *cluster, *TINY)
    demo, alone = json.loads(output, parse_constant=pytest.fail)["runs"]
    run = sim.train(
        sim.load_workload("seq2seq", "text.txt"),
        "demo:topk=8",
        sim.Cluster(nodes=3, bandwidth="1Mbps", latency="5ms"),
        steps=2,
        batch_size=2,
        lr=0.01,
    )
    assert (demo["val_loss"], demo["seconds"]) == (run.val_loss, run.seconds)
    assert demo["history"]["loss"] == run.history["loss"].tolist()
    assert (alone["lr"], alone["bytes_per_step"], alone["compression"]) == (0.02, 0, None)
    assert not (tmp_path / "compare.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt"], "choose from lm, vit, seq2seq"),
        (["-s", "full", "-s", "dem0"], "striding"),
        (["-s", "demo:top=3"], "topk"),
        (["--data", "absent.txt"], "absent.txt does not exist"),
        (["--bandwidth", "100"], "Mbps"),
        (["--nodes", "0"], "nodes must be"),
        (["--nodes", "1000000"], "of memory"),
        (["--steps", "0"], "steps must be"),
        (["--lr", "1", "--lr", "2"], "2 learning rates for 6 schemes"),
        (["--plot", "absent/a.png"], "the folder absent does not exist"),
        (["--plot", "text.txt"], "must end in .png"),
    ],
)
def test_a_mistake_is_one_line(compare, arguments, message):
    status, output, error = compare(*arguments)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
