"""Unmodified models from `transformers`, built tiny from their configurations."""

import pytest
import torch

import simulator as sim

transformers = pytest.importorskip("transformers")

TOKENS = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(4, 8)]
IMAGES = [{"pixel_values": torch.full((3, 8, 8), label - 0.5), "labels": label} for label in (0, 1)]


def gpt2():
    size = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **size)
    )


def t5():
    size = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 32}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(decoder_start_token_id=0, **size)
    )


def vit():
    size = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **size)
    )


@pytest.mark.parametrize(("model", "data"), [(gpt2, TOKENS), (t5, TOKENS), (vit, IMAGES)])
def test_it_learns_and_exports(model, data, tmp_path):
    workload = sim.Workload(
        model=model, train=data, validation=data, loss=lambda m, batch: m(**batch).loss
    )
    cluster = sim.Cluster(nodes=2, gpus_per_node=2)
    run = sim.train(workload, "demo", cluster, steps=12, lr=0.02, batch_size=2)
    assert run.val_loss < 0.8 * workload.validation_loss(workload.build_model(0))

    run.model.save_pretrained(tmp_path)
    loaded = type(run.model).from_pretrained(tmp_path)
    assert workload.validation_loss(loaded) == pytest.approx(run.val_loss)


LINES = [f"Line {n} holds the square {n * n}." for n in range(200)]


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def test_a_dataset_of_text_reads_as_its_file_does(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    expected = sim.load_workload("lm", tmp_path / "text.txt").train.tensors[0]
    for data in (dataset(text=[*LINES, "", None], id=list(range(202))), dataset(content=LINES)):
        assert torch.equal(sim.load_workload("lm", data).train.tensors[0], expected)


def test_a_dataset_of_pairs_is_read_by_its_column_names():
    workload = sim.load_workload("seq2seq", dataset(target=["b"] * 9, source=["a"] * 9))
    assert [bytes(side[:1].tolist()) for side in workload.train[0]] == [b"a", b"b"]


def test_a_dataset_of_tokens_trains_as_a_list_does():
    data = dataset(**{key: [row[key].tolist() for row in TOKENS] for key in TOKENS[0]})
    runs = [
        sim.train(
            sim.Workload(
                model=gpt2, train=own, validation=own, loss=lambda m, batch: m(**batch).loss
            ),
            "full",
            steps=2,
        )
        for own in (TOKENS, data)
    ]
    assert runs[0].history.equals(runs[1].history)


def test_a_dataset_that_is_not_plain_is_refused():
    datasets, text = pytest.importorskip("datasets"), dataset(text=LINES)
    for name, data, message in [
        ("lm", dataset(title=LINES, body=LINES), "from 1 'title', 2 'body'"),
        ("lm", dataset(text=[1, 2]), "must hold text"),
        ("lm", datasets.DatasetDict(train=text, test=text), "splits: train, test"),
        ("lm", text.to_iterable_dataset(), "streamed"),
        ("lm", LINES, "a path or a datasets.Dataset, not a list"),
        ("vit", text, "give a dataset of images to simulator.Workload"),
    ]:
        with pytest.raises(ValueError, match=message):
            sim.load_workload(name, data)


def test_a_pretrained_model_trains_by_name_and_from_a_folder(tmp_path):
    name, text = "distilbert/distilgpt2", dataset(text=LINES[:20])
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    by_name = sim.load_workload("lm", text, model=name, seq_len=16)
    assert by_name.validation_loss(by_name.build_model(0)) < 7  # An untrained one has 10.8.

    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=16)
    for part in (transformers.GPT2LMHeadModel(config), tokenizer):
        part.save_pretrained(tmp_path)
    workload = sim.load_workload("lm", text, model=tmp_path, seq_len=16)
    run = sim.train(workload, "random:fraction=1/2", steps=4, lr=0.05)
    assert run.val_loss < workload.validation_loss(workload.build_model(0)) - 0.1
    with pytest.raises(ValueError, match="seq_len must be a whole number from 2 to 16"):
        sim.load_workload("lm", text, model=tmp_path)
    with pytest.raises(ValueError, match="cannot load the model"):
        sim.load_workload("lm", text, model=tmp_path / "absent")
