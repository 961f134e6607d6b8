"""Tokenised data: every form gives the same examples, and none is loaded whole."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import simulator as sim
from simulator.costs.models.describe import describe
from simulator.workloads import token_files
from simulator.workloads.sampler import Sampler

IDS = np.random.default_rng(0).integers(0, 1000, 400)
RAGGED = [row.tolist() for row in np.split(IDS, [3, 3, 50, 51, 300])]
PADDED = {
    "input_ids": [[-1, *row, 5000] for row in RAGGED],
    "attention_mask": [[0, *[1] * len(row), 0] for row in RAGGED],
}


def write(path, content):
    if isinstance(content, np.ndarray) and path.suffix == ".npy":
        np.save(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.tobytes())
    return path


def llm_c(magic, version, ids):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()


def json_lines(columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows).encode()


def dataset(columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def load(data, **options):
    return sim.load_workload("lm", data, seq_len=9, **options)


def assert_examples(workload, ids):
    """Of 40 windows, four at even distances are held out. A worker's copy has the same."""
    windows, held = ids.reshape(40, 10), [5, 15, 25, 35]
    for own in (workload, pickle.loads(pickle.dumps(workload))):
        (train,) = own.fetch(own.train, np.arange(len(own.train))[::-1])
        assert np.array_equal(train, np.delete(windows, held, axis=0)[::-1])
        assert np.array_equal([row for (row,) in own.validation], windows[held])


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("a.bin", IDS.astype("<u2"), IDS),
        ("a.bin", (IDS % 65).astype("<u2"), IDS % 65),
        ("a.bin", (IDS * 65).astype("<u2"), IDS * 65),
        ("a.BIN", IDS.astype("<u4"), IDS),
        ("a.bin", (IDS * 150).astype("<u4"), IDS * 150),
        ("a.bin", llm_c(20240520, 1, IDS.astype("<u2")), IDS),
        ("a.bin", llm_c(20240801, 7, (IDS * 128).astype("<u4")), IDS * 128),
        ("a.npy", IDS, IDS),
        ("a.npy", IDS.astype(">u2").reshape(8, 50), IDS),
        ("a.npy", np.asfortranarray(IDS.reshape(8, 50)), IDS),
        ("a.jsonl", json_lines({"input_ids": RAGGED}), IDS),
        ("a.jsonl", json_lines(PADDED), IDS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_give_their_ids(tmp_path, name, content, ids):
    workload = load(write(tmp_path / name, content))
    assert_examples(workload, ids)
    assert workload.train.vocabulary - ids.max() in range(1, 65)


@pytest.mark.parametrize(
    "columns", [{"input_ids": IDS.reshape(8, 50)}, {"input_ids": RAGGED}, PADDED]
)
def test_datasets_give_their_ids_without_padding(columns):
    workload = load(dataset(columns).with_format("torch"))
    assert_examples(workload, IDS)
    assert workload.train.vocabulary == 1024


def test_a_dataset_is_read_in_its_selected_order():
    backwards = dataset({"input_ids": RAGGED[::-1]})
    assert_examples(load(backwards.select(range(len(RAGGED) - 1, -1, -1))), IDS)


def test_text_beside_ids_is_used_unless_the_ids_are_chosen():
    both = dataset({"text": ["some words"] * len(RAGGED), "input_ids": RAGGED})
    with pytest.warns(UserWarning, match="the text is used"):
        assert bytes(load(both).train[0][0]) == b"some words"
    assert_examples(load(both, columns="input_ids"), IDS)


@pytest.mark.parametrize(("ids", "dtype"), [(IDS % 4, "uint16"), (IDS, "int64")])
def test_a_type_in_doubt_must_be_stated(tmp_path, ids, dtype):
    path = write(tmp_path / "a.bin", ids.astype(dtype))
    with pytest.raises(ValueError, match="cannot be told; give token_dtype"):
        load(path)
    assert_examples(load(path, token_dtype=dtype), ids)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_bin_file_of_text_is_read_as_text(tmp_path, encoding):
    workload = load(write(tmp_path / "a.bin", ("Un café.\n" * 20).encode(encoding)))
    assert bytes(workload.train[0][0]).decode() == "Un café.\n"


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.bin", b"", {}, "a.bin is empty"),
        ("a.npy", b"", {}, "a.npy is empty"),
        ("a.npy", IDS[:0], {}, "0 tokens; at least 20"),
        ("a.npy", IDS / 1, {}, "holds float64"),
        ("a.bin", IDS.astype("<f4"), {}, "holds floats"),
        ("a.npy", IDS.reshape(2, 2, -1), {}, "one axis or two"),
        ("a.npy", IDS.tobytes(), {}, "no .npy file"),
        ("a.npy", IDS - 100, {}, "cannot be negative"),
        ("a.bin", (IDS - 100).astype("<i4"), {}, "cannot be negative"),
        ("a.bin", np.append(IDS, 2**30).astype("<u4").repeat(2), {}, "cannot be told"),
        ("a.bin", "Un café. ".encode("latin-1") * 20, {}, "not UTF-8 text"),
        ("a.npy", IDS << 30, {}, "must be below 2,097,152"),
        ("a.npy", IDS, {"vocabulary": 500}, "vocabulary has 500 ids"),
        ("a.npy", IDS, {"vocabulary": 0}, "vocabulary must be"),
        ("a.npy", IDS, {"token_dtype": "uint16"}, "holds int64, not uint16"),
        ("a.npy", IDS, {"columns": "text"}, "no columns"),
        ("a.bin", IDS, {"token_dtype": "float32"}, "choose from uint8, uint16"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], {}, "truncated"),
        ("a.bin", IDS.astype("<u4").tobytes()[:-2], {}, "truncated"),
        ("a.bin", llm_c(20240520, 1, IDS.astype("<u2"))[:-2], {}, "calls for 1,824"),
        ("a.txt", b"text " * 9, {"vocabulary": 500}, "only for lm on tokenised data"),
        ("a.jsonl", json_lines({"input_ids": [[1], [1.5]]}), {}, "row 2 must hold .* integer"),
        ("a.jsonl", json_lines({"input_ids": [[1]], "attention_mask": [[]]}), {}, "not as long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(tmp_path, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path / name, content), **options)


def test_a_file_that_is_cut_after_loading_is_refused(tmp_path):
    path = write(tmp_path / "a.npy", IDS)
    sent = pickle.dumps(load(path))
    write(path, path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="has changed since it was loaded"):
        pickle.loads(sent).train[0]
    with pytest.raises(ValueError, match="truncated"):
        load(path)


def test_an_id_that_the_sample_missed_is_named_when_it_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "CHUNK", 10)
    monkeypatch.setattr(token_files, "SAMPLED_CHUNKS", 2)
    path = write(tmp_path / "a.npy", np.append(IDS[:-1], 2000))
    assert load(path).train.vocabulary == 2048
    workload = load(path, vocabulary=1000)
    with pytest.raises(ValueError, match="the token id 2,000"):
        workload.train[-1]


def test_a_huge_file_needs_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "SAMPLED_CHUNKS", 2)
    path = tmp_path / "a.bin"
    with path.open("wb") as file:
        file.write(IDS.astype("<u2").tobytes())
        file.truncate(40 * 10**9)  # A hole, which takes no room on the disk.
    tracemalloc.start()
    try:
        workload = load(path, vocabulary=1000)
        sampler = Sampler(workload)
        sampler.parts(8)
        ((batch,),) = sampler.batches(10**6, 7, 8)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(workload.train), batch.shape) == (2 * 10**9 - 2048, (16, 10))
    assert peak < 30e6
    assert len(pickle.dumps(workload)) < 30e3
    with pytest.raises(ValueError, match="skew takes up to 100,000,000 examples"):
        Sampler(workload, skew=1)


def test_a_decoder_on_the_vocabulary_learns_and_is_priced_and_saved(tmp_path):
    workload = load(write(tmp_path / "a.npy", np.tile(IDS[:20], 20)), layers=1, vocabulary=1001)
    run = sim.train(workload, "demo", steps=10, lr=0.01)
    assert run.val_loss < workload.validation_loss(workload.build_model(0)) / 2
    assert describe(workload).tensors["head.weight"] == (1001, 64)
    run.save(tmp_path / "run.safetensors")
    loaded = sim.Run.load(tmp_path / "run.safetensors")
    assert torch.equal(loaded.model.head.weight, run.model.head.weight)


def test_a_large_vocabulary_is_evaluated_in_small_batches(tmp_path):
    path = write(tmp_path / "a.npy", np.tile(IDS, 6))
    assert sim.load_workload("lm", path, seq_len=1024, vocabulary=50257).validation_batch_size == 1


def test_a_pretrained_model_takes_the_ids_as_they_are(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=1000)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    workload = sim.load_workload("lm", write(tmp_path / "a.npy", IDS), model=tmp_path, seq_len=10)
    assert_examples(workload, IDS)
    assert workload.validation_loss(workload.build_model(0)) == pytest.approx(np.log(1000), abs=0.1)
    with pytest.raises(ValueError, match="vocabulary has 1,000 ids"):
        load(write(tmp_path / "b.npy", IDS + 500), model=tmp_path)
