"""Saving a run, watching it, and knowing when not to trust it."""

import json
import math
import re

import pytest
import safetensors.torch
import torch
from torch import nn

import detonation as dt
import simulator as sim
from tests.training.toys import Irregular, briefly_validated, mlp, one_vector, regression

SLOW = sim.Cluster(nodes=2, gpus_per_node=2, bandwidth=["100 kbps", "1 Mbps"])


def same_weights(first, second):
    one, other = first.state_dict(), second.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def test_a_saved_run_is_whole_and_can_be_retimed(tmp_path):
    groups = [{"params": "*.bias", "scheme": "diloco:period=2"}]
    options = {"param_groups": groups, "resize": {3: 3}, "compression_error": True}
    run = sim.train(regression(Irregular), "demo:topk=4", SLOW, steps=6, seed=3, **options)
    run.save(tmp_path / "run")
    loaded, fast = sim.Run.load(tmp_path / "run"), SLOW.replace(bandwidth="1 Gbps")
    assert (repr(loaded), loaded.cluster, loaded.seed) == (repr(run), SLOW, 3)
    assert loaded.history.equals(run.history)
    assert loaded.compression_error.equals(run.compression_error)
    assert loaded.retime(fast).history.equals(run.retime(fast).history)
    assert same_weights(loaded.model, run.model)
    with pytest.raises(ValueError, match=r"call Run.load\(path, workload\)"):
        loaded.model(torch.ones(8))

    loaded.save(tmp_path / "again")
    usable = sim.Run.load(tmp_path / "again", regression(Irregular)).model
    assert regression().validation_loss(usable) == run.val_loss
    with pytest.raises(ValueError, match="of another model"):
        sim.Run.load(tmp_path / "run", regression())


@pytest.mark.parametrize("name", ["lm", "vit", "seq2seq"])
def test_a_built_in_model_is_built_anew(name, tmp_path):
    workload = briefly_validated(name, layers=1)
    run = sim.train(workload, "full", steps=1, batch_size=2)
    run.save(tmp_path / "run")
    assert workload.validation_loss(sim.Run.load(tmp_path / "run").model) == run.val_loss


def test_a_flipped_bit_anywhere_is_an_error_that_names_the_file(tmp_path):
    file = tmp_path / "flipped"
    sim.train(regression(), "full", steps=2).save(file)
    whole = file.read_bytes()
    for place in range(0, len(whole), 7):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        file.write_bytes(flipped)
        with pytest.raises(ValueError, match=re.escape(str(file))):
            sim.Run.load(file)


def test_a_file_that_is_no_run_is_refused(tmp_path):
    file = tmp_path / "run"
    sim.train(regression(), "full", steps=1).save(file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is not a saved run, or is damaged"):
        sim.Run.load(file)
    safetensors.torch.save_file({}, file, {"detonation": json.dumps({"format": 3})})
    with pytest.raises(ValueError, match="has format 3, and this release reads up to 2"):
        sim.Run.load(file)
    with pytest.raises(FileNotFoundError, match="absent"):
        sim.Run.load(tmp_path / "absent")


def test_callbacks_add_columns_and_change_nothing():
    workload = regression(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), *mlp()))

    def nosy(snapshot):
        snapshot.model(torch.randn(4, 8)).sum().backward()
        if snapshot.step % 2:
            return {"own": workload.validation_loss(snapshot.model)}
        return None

    def doubled(snapshot):
        return {"twice": 2 * torch.tensor(snapshot.metrics["loss"], dtype=torch.float64)}

    options = {"steps": 4, "eval_every": 2}
    plain = sim.train(workload, "diloco:period=3", **options)
    watched = sim.train(workload, "diloco:period=3", callbacks=[nosy, doubled], **options).history
    assert watched[list(plain.history)].equals(plain.history)
    assert watched["own"].equals(watched["val_loss"].rename("own"))
    assert watched["twice"].tolist() == (2 * watched["loss"]).tolist()


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([3], "a list of functions"),
        ([lambda snapshot: 1.0], "None or a dict"),
        ([lambda snapshot: {"loss": 1}], "'loss', which the history has already"),
        ([lambda snapshot: {"x": torch.ones(2)}], "'x' is not a number"),
    ],
)
def test_a_bad_callback_is_named(callbacks, message):
    with pytest.raises(ValueError, match=message):
        sim.train(regression(), "full", steps=1, callbacks=callbacks)


@pytest.mark.parametrize(
    ("scheme", "errors"),
    [
        ("full", {0: 0, 1: 0}),
        ("striding:fraction=1/2,beta=1", {0: 4 / 5, 1: 3 / math.sqrt(73)}),  # (3, 4), then (3, 8).
        ("demo:topk=1,basis=identity,beta=1", {0: 3 / 5, 1: 4 / math.sqrt(52)}),  # Then (6, 4).
        ("full:wire=sign", dict.fromkeys((0, 1), math.sqrt(0.5) / 5)),
        ("diloco:period=2,inner=sgd,compress=striding(fraction=1/2)", {1: 4 / 5}),
        ("nosync", {}),
    ],
)
def test_compression_error_is_the_share_that_did_not_arrive(scheme, errors):
    run = sim.train(one_vector([[3, 4]] * 64, size=2), scheme, steps=2, compression_error=True)
    assert run.compression_error["weight"].to_dict() == pytest.approx(errors, abs=1e-6)


@pytest.mark.parametrize(
    "scheme",
    ["demo:topk=4", "random", "powersgd:rank=1", "desloc:period=2,delay=1,compress=demo(topk=4)"],
)
def test_measuring_compression_changes_nothing(scheme):
    plain, measured = (
        sim.train(regression(), scheme, SLOW, steps=6, compression_error=on) for on in (False, True)
    )
    assert plain.compression_error is None
    assert measured.history.equals(plain.history)
    assert list(measured.compression_error) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert measured.compression_error["0.weight"].between(0.1, 1).all()


def test_a_run_that_ends_far_worse_than_it_began_has_diverged():
    with pytest.warns(UserWarning, match=r"\(lr 9\) has diverged") as caught:
        result = sim.compare(regression(), ["full"] * 3, steps=4, lr=[0.01, 0, 9])
    assert [run.diverged for run in result.values()] == [False, False, True]
    assert len(caught) == 1 and math.isfinite(result.table["val_loss"][2])
    assert result.table["speedup"].isna().tolist() == [False, False, True]


def test_a_run_shorter_than_its_cycle_shows_no_bytes_or_speed_up():
    schemes = ["full", "desloc:period=2", "diloco:period=8", "nosync"]
    with pytest.warns(
        UserWarning, match="desloc:period=2 is too short: .* takes 13 steps"
    ) as caught:
        result = sim.compare(regression(), schemes, SLOW, steps=8)
    assert len(caught) == 1
    assert result.table[["bytes_per_step", "compression", "speedup"]].loc[1].isna().all()
    _, short, steady, alone = (line.split()[4:] for line in str(result).splitlines()[2:])
    assert short == ["too", "short", "-", "-"]
    assert steady[2] == "8x" and alone[2] == "-"
    assert "too short" in repr(result["desloc:period=2"])


def test_a_device_that_is_not_here_is_refused():
    with pytest.raises(
        ValueError, match="unknown device on this machine 'cuda:99'; choose from cpu"
    ):
        sim.train(regression(), "full", device="cuda:99")


SCHEMES = ["demo:wire=sign", "random", "powersgd:rank=1", "diloco:period=2,delay=1,inner=muon"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_tensor_is_left_on_the_default_device(scheme):
    """What would keep a run from a GPU, shown without one: this default device has no values."""
    model = Irregular()
    workload = regression(lambda: model)
    options = {"steps": 4, "resize": {2: 3}, "clip_norm": 1.0, "compression_error": True}
    expected = sim.train(workload, scheme, SLOW, **options)
    with torch.device("meta"):
        assert sim.train(workload, scheme, SLOW, **options).history.equals(expected.history)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("vmap", [False, True])
def test_a_gpu_carries_many_ranks(vmap):
    scheme, cluster = dt.DiLoCo(period=2), sim.Cluster(nodes=16)
    cpu, gpu = (
        sim.train(regression(), scheme, cluster, steps=6, device=d, vmap=vmap)
        for d in ("cpu", "cuda")
    )
    assert next(gpu.model.parameters()).is_cuda
    assert gpu.history["loss"].tolist() == pytest.approx(cpu.history["loss"].tolist(), rel=1e-3)
