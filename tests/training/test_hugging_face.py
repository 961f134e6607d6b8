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
