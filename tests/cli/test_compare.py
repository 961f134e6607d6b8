import json

import pytest

import simulator as sim
from simulator.cli.demo import DEMO_SCHEMES

TINY = "--data text.txt --steps 2 --batch-size 2"


@pytest.fixture(autouse=True)
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 20)


def test_the_demo_prints_a_table_and_saves_a_plot(command, tmp_path):
    status, output, _ = command(f"compare {TINY}")
    assert status == 0
    rows = output.split("\n\n")[1].splitlines()[2:]
    assert [row.split(":")[0].split()[0] for row in rows] == [s.split(":")[0] for s in DEMO_SCHEMES]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_json_is_strict_and_holds_the_librarys_figures(command, tmp_path):
    _, output, _ = command(
        f"compare seq2seq {TINY} --json -s demo:topk=8 -s nosync --lr 0.01 --lr 0.02 "
        "--nodes 3 --bandwidth 1Mbps --latency 5ms --device h100"
    )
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


def test_columns_are_listed_and_can_be_named(command, refusal, tmp_path):
    (tmp_path / "pairs.csv").write_text("score,en,de\n" + "0.9,Tea,Tee\n" * 4)
    line = "compare seq2seq --data pairs.csv -s full --steps 1 --json"
    assert "--columns, by name or number, from 1 'score', 2 'en', 3 'de'" in refusal(line)
    assert command(f"{line} --columns en,de")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt", "choose from lm, vit, seq2seq, standard"),
        ("-s full -s dem0", "striding"),
        ("-s demo:top=3", "topk"),
        ("--data absent.txt", "absent.txt does not exist"),
        ("--bandwidth 100", "Mbps"),
        ("--nodes 0", "nodes must be"),
        ("--nodes 1000000", "of memory"),
        ("--steps 0", "steps must be"),
        ("--lr 1 --lr 2", "2 learning rates for 4 schemes"),
        ("--plot absent/a.png", "the folder absent does not exist"),
        ("--plot text.txt", "must end in .png"),
    ],
)
def test_a_mistake_is_one_line(refusal, arguments, message):
    assert message in refusal(f"compare {arguments}")


def test_a_scheme_is_set_below_our_stored_rows(command, monkeypatch):
    trained = []

    def pretend(workload, schemes, cluster, **options):
        trained.append((workload.name, [*map(str, schemes)], cluster.nodes, options["seed"]))
        return {"lion": sim.train(workload, schemes[0], cluster, steps=1)}

    monkeypatch.setattr("simulator.cli.commands.compare.compare_schemes", pretend)
    _, output, _ = command("compare standard -s full:update=lion --bandwidth 1Gbps --json")
    *ours, mine = json.loads(output)["runs"]
    assert trained == [("standard", ["full:update=lion"], 8, 1)]
    study = sim.study("standard", [])
    assert [row["scheme"] for row in ours] == [f"ours: {label}" for label in study.runs]
    assert mine["scheme"] == "lion"
    stored = study.runs[DEMO_SCHEMES[0]][0]
    assert ours[0]["val_loss"] == stored.val_loss
    assert ours[0]["seconds"] < stored.seconds / 5

    _, output, _ = command("compare standard -s full:update=lion --batch-size 2 --json")
    assert len(json.loads(output)["runs"]) == 1


def test_token_ids_take_their_type_and_vocabulary(command, refusal, tmp_path):
    (tmp_path / "ids.bin").write_bytes(bytes(range(100)) * 10)
    line = "compare --data ids.bin --token-dtype uint8 -s full --steps 1 --layers 1 --json"
    assert command(line)[0] == 0
    assert "the token id 99" in refusal(f"{line} --vocabulary 64")
