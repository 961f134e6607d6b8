import hashlib
import pickle

import pytest
import torch

import simulator as sim
from simulator.workloads import standard


@pytest.fixture(scope="module")
def workload():
    return sim.load_workload("standard")


def test_both_splits_have_the_bytes_on_which_the_tables_were_measured(workload):
    splits = (workload.train.tensors[0], workload.validation.tensors[0])
    digests = [hashlib.sha256(split.numpy()).hexdigest()[:16] for split in splits]
    assert digests == ["225323e57052784a", "ba8c204ac814bc67"]


def test_a_run_of_four_times_the_standard_length_sees_no_window_twice(workload):
    rows = torch.cat([workload.train.tensors[0], workload.validation.tensors[0]]).numpy()
    assert len({row.tobytes() for row in rows}) == len(rows)
    assert len(workload.train) * workload.seq_len > 4 * 1_720_000
    assert len(workload.validation) == 2048


def test_the_default_sizes_reach_another_process(workload):
    copy = pickle.loads(pickle.dumps(workload))
    assert (copy.name, copy.seq_len, copy.batch_size) == ("standard", 32, 4)
    assert copy.build_model(0).sizes == (64, 1)


def test_sizes_can_be_changed():
    workload = sim.load_workload("standard", width=128, layers=2, seq_len=64)
    assert workload.build_model(0).sizes == (128, 2)
    assert workload.validation.tensors[0].shape == (2048, 65)


@pytest.mark.parametrize("option", ["data", "columns", "model"])
def test_other_data_and_models_are_sent_to_lm(option):
    with pytest.raises(ValueError, match="give data, columns or model to lm"):
        sim.load_workload("standard", **{option: "other"})


def test_another_text_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(standard, "sympy_source", lambda: b"another version")
    with pytest.raises(ValueError, match=r"pip install .* sympy==1\.14\.0"):
        sim.load_workload("standard")
