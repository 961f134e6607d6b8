"""Test vectors, read as another language would: from the files alone."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import detonation as dt
from reference.conformance.run import Run
from reference.conformance.strategies import ALL_SCHEMES
from simulator.drivers.virtual import VirtualRanks
from simulator.verification import vector_files

KINDS = {name.lower(): getattr(dt, name) for name in dt.__all__}


class Hurried(Run):
    """It passes over the middle of a long run. A vector may start from any state."""

    def step(self):
        if 8 <= self.steps < self.case.steps - 40:
            self.steps = self.adapter.t = self.steps + 1
        else:
            super().step()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    with patch("reference.conformance.vectors.Run", Hurried):
        vector_files.write(folder, ALL_SCHEMES, seed=0)
    return folder


def listed(folder):
    return json.loads((folder / "vectors.json").read_text())["vectors"]


def built(value):
    if not isinstance(value, dict):
        return tuple(value) or None if isinstance(value, list) else value
    kind = KINDS[value["name"]]
    known = kind.__dataclass_fields__.keys() & value.keys()
    known -= {"state_periods"} if kind is not dt.DesLoc else set()
    return kind(**{name: built(value[name]) for name in known})


def our_result(vector, arrays):
    """One step of our backend, from the vector's state."""
    R, S, tensors = vector["replicas"], vector["shards"], vector["tensors"]
    arrays = {name: torch.tensor(values) for name, values in arrays.items()}
    after = {k.replace("before", "after"): v.clone() for k, v in arrays.items() if "before" in k}
    numbered = list(enumerate(tensors))
    weights = [[after[f"after/{i}/x"][r].view(t["shape"]) for i, t in numbered] for r in range(R)]
    ranks = VirtualRanks(weights, [built(tensor["scheme"]) for tensor in tensors], S)
    states = []
    for r, s in np.ndindex(R, S):
        ranks.engines[r][s].steps_taken = vector["step"]
        for shard in ranks.engines[r][s].shards:
            for name, state in shard.declared.items():
                whole = after[f"after/{shard.index}/{name}"][r]
                states.append(
                    (state, shard.held[name], whole[s if name == "factor" else shard.layout.rows])
                )
    for state, held, values in states:
        state.restore(held, values)
    means = [
        [
            (arrays[f"gradient/{i}"][r * S : r * S + S] / S).sum(0).view(t["shape"])
            for i, t in numbered
        ]
        for r in range(R)
    ]
    ranks.step(means, *([tensor[key] for tensor in tensors] for key in ("lr", "weight_decay")))
    ranks.wait_pending()
    for state, held, values in states:
        values.copy_(state.export(held))
    sent = [engine.traffic.payload_bytes for engines in ranks.engines for engine in engines]
    return {name: values.numpy() for name, values in after.items()} | {
        "payload_bytes": np.array(sent)
    }


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_our_backend_passes_every_vector(folder, command, tmp_path):
    vectors = listed(folder)
    for vector in vectors:
        save_file(our_result(vector, load_file(folder / vector["file"])), tmp_path / vector["file"])
    status, out, _ = command(f"vectors {folder} --check .")
    assert (status, out) == (
        0,
        f"Vectors passed: {len(vectors)}. Failed: 0. Without a result: 0.\n",
    )
    for scheme in ALL_SCHEMES:
        own = [vector for vector in vectors if vector["file"].startswith(f"{scheme}-")]
        assert max(v["step"] for v in own) > 1000 and max(v["replicas"] for v in own) > 128


def test_the_intervals_hold_the_expected_values_and_little_else(folder):
    elements = loose = 0
    for vector in listed(folder):
        arrays = load_file(folder / vector["file"])
        for key in (key[3:] for key in arrays if key.startswith("low")):
            low, expected, high = (arrays[part + key] for part in ("low", "expected", "high"))
            assert ((low <= expected) & (expected <= high)).all()
            elements += low.size
            loose += (high - low > 0.01 * abs(expected).max(initial=0)).sum()
    assert loose < 0.1 * elements


@pytest.fixture
def result(folder, tmp_path):
    """Writes the expected values of one vector as a result, after a change."""

    def write(change=lambda arrays: None, name="demo-000.safetensors"):
        arrays = load_file(folder / "demo-000.safetensors")
        own = {k.replace("expected", "after"): v for k, v in arrays.items() if "expected" in k}
        change(own)
        save_file(own, tmp_path / name)
        return f"vectors {folder} --check ."

    return write


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own["after/0/x"].__imul__(1.0001), "after/0/x[0, 0]: expected -0.1125"),
        (lambda own: own["after/0/momentum"].fill(np.nan), "actual nan (elements outside: 1 of 1)"),
        (lambda own: own.pop("after/0/x"), "it has no after/0/x"),
        (lambda own: own.update({"after/0/x": np.zeros(3)}), "expected shape (1, 1), actual (3,)"),
        (lambda own: own.update(payload_bytes=np.array([8])), "payload_bytes[0]: expected 0 to 0"),
    ],
)
def test_a_wrong_result_fails_by_name(result, command, change, message):
    status, out, _ = command(result(change))
    assert status == 1 and out.startswith("demo-000.safetensors: ") and message in out


def test_what_was_not_sent_back_is_said(result, command, folder):
    status, out, _ = command(result(lambda own: own.pop("after/0/momentum")) + " --json")
    verdict = json.loads(out)
    assert (status, verdict["not_given"]) == (0, ["momentum", "payload_bytes"])
    assert len(verdict["not_run"]) == len(listed(folder)) - 1


@patch("reference.conformance.vectors.Run", Hurried)
def test_the_same_seed_writes_the_same_bytes(folder, command, tmp_path):
    assert command("vectors again -s nosync")[0] == 0
    files = list((tmp_path / "again").glob("*.safetensors"))
    assert files and all(file.read_bytes() == (folder / file.name).read_bytes() for file in files)


def test_a_mistake_gets_one_line(result, refusal, folder, tmp_path):
    assert "has no .safetensors file" in refusal(f"vectors {folder} --check .")
    assert "is not empty" in refusal(f"vectors {folder}")
    assert "unknown scheme 'demon'" in refusal("vectors new -s demon")
    assert "are for writing" in refusal(result() + " --seed 0")
    assert "has the array after/0/m; choose from" in refusal(
        result(lambda own: own.update({"after/0/m": np.zeros(1)}))
    )
    (tmp_path / "demo-000.safetensors").write_bytes(b"\0" * 5)
    assert "cannot read demo-000.safetensors" in refusal(f"vectors {folder} --check .")
    assert "demo-0.safetensors is named after no vector" in refusal(
        result(name="demo-0.safetensors")
    )
    assert "vectors.json" in refusal("vectors . --check .")
    for text, message in [("[]", "is not an index"), ('{"format": 2}', "has format 2")]:
        (tmp_path / "vectors.json").write_text(text)
        assert message in refusal("vectors . --check .")
