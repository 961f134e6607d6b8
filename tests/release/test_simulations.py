"""What a release's simulator and commands stored opens whole."""

import json
import shutil
from concurrent.futures import Executor

import numpy as np
import pytest
import safetensors.numpy
import torch

import reference as ref
import simulator as sim
from simulator.cli import main
from tests.release import pins, simulations

folder = pins.unpacked("simulations")
REFERENCE_CLASSES = {name.lower(): getattr(ref, name) for name in ref.__all__}


def read(file):
    return json.loads(file.read_text())


def assert_holds(found, expected, path="", rel=1e-9):
    """All that the release gave is there. A later one may give more columns."""
    if isinstance(expected, dict):
        for key, own in expected.items():
            assert_holds(found[key], own, f"{path}/{key}", rel)
    elif isinstance(expected, list):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{path}/{number}", rel)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=rel, abs=rel / 10, nan_ok=True), path
    else:
        assert found == expected, path


def test_a_cluster_file_with_sites_and_a_device_of_its_own_opens(folder):
    assert sim.Cluster.load(folder / "sites.toml") == simulations.sites()


@pytest.mark.parametrize("with_workload", [False, True])
def test_a_saved_run_opens(folder, with_workload):
    work = simulations.workload() if with_workload else None
    run, expected = sim.Run.load(folder / "run.safetensors", work), read(folder / "run.json")
    found = simulations.describe_run(run) | {"weights": simulations.weights(run.model)}
    assert_holds(found, expected)
    assert run.retime(run.cluster.replace(bandwidth="1 Mbps")).seconds > run.seconds
    if with_workload:
        assert work.validation_loss(run.model) == pytest.approx(run.val_loss)


@pytest.mark.parametrize("name", simulations.BUILT_IN_WORKLOADS)
def test_a_saved_run_of_a_built_in_workload_builds_its_model(folder, name):
    weights = list(sim.Run.load(folder / f"{name}.safetensors").model.parameters())
    assert weights and all(torch.equal(own, simulations.pattern(own)) for own in weights)


def test_the_simulator_trains_a_users_scheme_as_it_did(folder):
    run, expected = simulations.simulate(), read(folder / "run.json")
    del expected["history"]["seconds"]  # A later cost model may be a better one.
    found = simulations.describe_run(run) | {"weights": simulations.weights(run.model)}
    assert_holds(found, expected, rel=1e-4)


def test_a_study_opens(folder):
    found, expected = sim.Study.load(folder / "study"), read(folder / "study.json")
    assert_holds(simulations.describe_study(found), without_seconds(expected))


def test_a_study_goes_on_without_doing_any_run_again(folder, tmp_path):
    class Refusing(Executor):
        def submit(self, *arguments, **keywords):
            pytest.fail("a run that the folder holds is done again")

    found = simulations.study(shutil.copytree(folder / "study", tmp_path / "study"), Refusing())
    assert_holds(simulations.describe_study(found), without_seconds(read(folder / "study.json")))


def without_seconds(value):
    """A study is timed anew when it is opened, and a later cost model may be a better one."""
    if isinstance(value, dict):
        return {key: without_seconds(own) for key, own in value.items() if "seconds" not in key}
    return list(map(without_seconds, value)) if isinstance(value, list) else value


def test_the_log_of_an_elastic_run_replays_to_its_real_weights(folder):
    run, real = simulations.replay(folder / "members.json"), read(folder / "elastic.json")
    assert simulations.describe_run(run)["members"] == real["members"]
    assert [len(own.nodes) for own in run.members] == [1, 2, 3, 2]
    assert simulations.weights(run.model) == pytest.approx(real["weights"], abs=1e-5)


def built(value):
    """The oracle's scheme or rule that a vector describes."""
    if isinstance(value, dict):
        options = {option: built(own) for option, own in value.items() if option != "name"}
        return REFERENCE_CLASSES[value["name"]](**options)
    return tuple(map(built, value)) if isinstance(value, list) else value


def oracles_result(vector, arrays):
    tensors = [ref.Tensor(**{n: built(v) for n, v in own.items()}) for own in vector["tensors"]]
    setup = ref.Setup(tuple(tensors), vector["replicas"], vector["shards"])
    before = [{} for _ in tensors]
    for key, values in arrays.items():
        if key.startswith("before/"):
            _, tensor, name = key.split("/")
            before[int(tensor)][name] = values.astype(np.float64)
    gradients = [
        [arrays[f"gradient/{i}"][rank].reshape(own.shape) for i, own in enumerate(tensors)]
        for rank in range(setup.ranks)
    ]
    after = ref.step(setup, vector["step"], before, gradients)
    result = {
        f"after/{i}/{name}": np.array(values, np.float32, order="C")
        for i, state in enumerate(after)
        for name, values in state.items()
    }
    return result | {"payload_bytes": np.array(ref.payload_bytes(setup, vector["step"]))}


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_vectors_judge_the_results_of_todays_oracle(folder, is_spoiled, tmp_path, capsys):
    vectors = read(folder / "vectors/vectors.json")["vectors"]
    for vector in vectors:
        arrays = safetensors.numpy.load_file(folder / "vectors" / vector["file"])
        result = oracles_result(vector, arrays)
        if is_spoiled:
            result["after/0/x"] = np.nextafter(arrays["high/0/x"], np.float32(np.inf))
        safetensors.numpy.save_file(result, tmp_path / vector["file"])
    with pytest.raises(SystemExit) as ending:
        main(["vectors", str(folder / "vectors"), "--check", str(tmp_path), "--json"])
    verdict = json.loads(capsys.readouterr().out)
    assert list(verdict["failed" if is_spoiled else "passed"]) == [own["file"] for own in vectors]
    assert (ending.value.code, verdict["not_given"]) == (int(is_spoiled), [])
