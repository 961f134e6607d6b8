import json

import pandas as pd
import pytest


def test_lists_and_ranges_make_a_grid_a_csv_and_a_plot(command, tmp_path):
    grid = "--nodes 2..16 --bandwidth 10Mbps..1Gbps:3 --bandwidth 5Gbps"
    status, output, _ = command(f"sweep gpt2 -s full -s demo {grid} --csv a.csv --plot a.png")
    assert status == 0 and "100 Mbps" in output
    table = pd.read_csv("a.csv")
    assert len(table) == 2 * 4 * 4
    assert table.nodes.unique().tolist() == [2, 4, 8, 16]
    assert table.bandwidth_mbps.unique().tolist() == [10, 100, 1000, 5000]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_json_has_a_record_for_each_point(command):
    _, output, _ = command("sweep gpt2 -s full --device a100,h100 --json")
    slower, faster = json.loads(output)
    assert (slower["device"], faster["device"]) == ("a100", "h100")
    assert slower["step_seconds"] > faster["step_seconds"]


def test_an_option_that_is_varied_twice_takes_all_its_values(command):
    _, output, _ = command("sweep gpt2 -s diloco --vary period=10 --vary period=20,30 --json")
    assert [row["period"] for row in json.loads(output)] == [10, 20, 30]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nodes 8..2", "must rise"),
        ("--device a100..h100", "has no range"),
        ("--latency 1ms..1s:many", "the points of --latency must be"),
        ("--bandwidth 10..100Mbps", "has no unit"),
        ("--csv absent/a.csv", "does not exist"),
        ("--plot a.png", "nothing to plot against"),
    ],
)
def test_mistakes_get_one_line(arguments, message, refusal):
    assert message in refusal(f"sweep gpt2 -s full {arguments}")
