import json

import pytest

import simulator as sim


def test_it_prints_a_table_and_its_assumptions(command):
    status, output, _ = command("predict gpt2 -s full --total-tokens 2B --mfu 0.4")
    assert status == 0
    assert "498 MB" in output and "whole run" in output and "40% of 989 TFLOPS" in output


def test_json_holds_the_librarys_figures_and_options_override_the_file(command):
    cluster = sim.Cluster(nodes=8, gpus_per_node=4, latency="30 ms", device="a100")
    cluster.save("site.toml")
    options = "--nodes 4 --bandwidth 100Mbps --compute-seconds 350ms --shards 2 --recompute"
    _, output, _ = command(f"predict vit-b -s demo:topk=8 --cluster site.toml {options} --json")
    changed = cluster.replace(nodes=4, bandwidth="100 Mbps")
    expected = sim.predict(
        "vit-b", "demo:topk=8", changed, compute_seconds=0.35, shards=2, recompute=True
    )
    assert json.loads(output) == json.loads(json.dumps(expected.to_dict()))


def test_it_writes_a_timeline(command, tmp_path):
    assert command("predict lm -s diloco:period=2 --timeline trace.json")[0] == 0
    assert "sending parameters" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt9", "choose from olmo-300m"),
        ("-s dem", "choose from demo"),
        ("--bandwidth 100", "--bandwidth '100' has no unit"),
        ("--nodes two", "--nodes must be a whole number"),
        ("--nodes 2,4", "`sweep` takes several"),
        ("--device tpu", "choose from a100"),
        ("--cluster absent.toml", "absent.toml does not exist"),
        ("--timeline trace.txt", "must end in .json"),
    ],
)
def test_mistakes_get_one_line(arguments, message, refusal):
    assert message in refusal(f"predict {arguments}")
