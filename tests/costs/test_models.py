import json
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from simulator.costs.models.describe import describe
from simulator.workloads import load_workload

PUBLISHED = {
    "olmo-300m": 319_946_752,
    "olmo-1b": 1_176_764_416,
    "olmo2-1b": 1_484_916_736,
    "t5-small": 60_506_624,
    "t5-base": 222_903_552,
    "vit-b": 86_567_656,
    "gpt2": 124_439_808,
    "llama-7b": 6_738_415_616,
    "llama-8b": 8_030_261_248,
    "llama-13b": 13_015_864_320,
    "70B": 68_976_648_192,
}
# transformers' defaults for these families are the published models.
CONFIGS = {
    "gpt2": {"model_type": "gpt2"},
    "t5-small": {"model_type": "t5"},
    "llama-7b": {"model_type": "llama", "max_position_embeddings": 131072},
    "vit-b": {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "num_labels": 1000,
    },
}


@pytest.fixture
def config(tmp_path):
    def write(settings, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(settings), encoding=encoding)
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize(("name", "parameters"), PUBLISHED.items())
def test_presets_have_the_published_counts(name, parameters):
    assert describe(name).parameters == parameters


@pytest.mark.parametrize("name", CONFIGS)
def test_presets_match_what_transformers_builds(name, config):
    pytest.importorskip("transformers")
    built, preset = describe(config(CONFIGS[name], "utf-16").parent), describe(name)
    assert Counter(built.shapes) == Counter(preset.shapes)
    assert len(built.blocks) == len(preset.blocks)
    n = preset.seq_len
    assert built.flops_per_token(n) == pytest.approx(preset.flops_per_token(n), rel=0.015)
    kept = built.kept_bytes_per_token(n, 2)
    assert preset.kept_bytes_per_token(n, 2) == pytest.approx(kept, rel=0.1)


def test_idle_experts_cost_memory_but_no_flops(config):
    pytest.importorskip("transformers")
    one, two = (describe(config({"model_type": "mixtral", "num_hidden_layers": n})) for n in (1, 2))
    # Mixtral has 32 such layers, and a token meets 2 of each one's 8 experts.
    assert 31 * two.parameters - 30 * one.parameters == pytest.approx(46.7e9, rel=0.01)
    assert 31 * two.multiplied - 30 * one.multiplied == pytest.approx(12.8e9, rel=0.01)


def test_flops_match_torchs_count():
    workload = load_workload("lm")
    with torch.device("meta"):
        model, tokens = workload.model(), torch.zeros(1, workload.seq_len, dtype=torch.long)
        with FlopCounterMode(display=False) as counter:
            model(tokens).sum().backward()
    ours = describe("lm").flops_per_token(workload.seq_len) * workload.seq_len
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_tied_weights_count_once_and_frozen_ones_are_not_trained():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10, bias=False))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    architecture = describe(model)
    assert architecture.shapes == ((10, 4),)
    assert (architecture.parameters, architecture.multiplied) == (60, 60)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("gpt5", "unknown model 'gpt5'; choose from olmo-300m"),
        (7e9, "must be a preset's"),
        ([768, 768], "shape 0 must be a tuple"),
        ([(4, -1)], "each size in shape 0"),
        ([], "no parameters"),
        (nn.ReLU(), "no trainable parameters"),
    ],
)
def test_bad_models_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        describe(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([1], "no model_type"),
        ({"model_type": "nonesuch"}, "has no model_type 'nonesuch'"),
        ({"model_type": "gpt2", "n_embd": 7}, "not describe a valid gpt2"),
        ({"model_type": "llama", "num_hidden_layers": 0}, "num_hidden_layers must .*, not 0"),
        ({"model_type": "gpt2", "n_layer": -3}, "n_layer must .*, not -3"),
        ({"model_type": "t5", "num_decoder_layers": 0}, "num_decoder_layers must"),
        ({"model_type": "llama", "intermediate_size": 0}, "intermediate_size must"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 0}}, "layers must"),
        ({"model_type": "gpt2", "n_layer": 10**9}, "from 1 to 2,000"),
    ],
)
def test_bad_configs_are_refused(settings, message, config):
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match=message):
        describe(config(settings))


def test_a_config_nested_too_deeply_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match=r"config\.json is nested too deeply"):
        describe(tmp_path)


def test_a_size_that_the_config_lacks_is_said_to_be_a_default(config):
    pytest.importorskip("transformers")
    sizes = {"model_type": "gpt2", "n_embd": 8, "num_attention_heads": 2, "vocab_size": 9}
    assert describe(config(sizes | {"num_layers": 1})).notes[0].endswith("defaults: n_layer = 12")
    assert "default" not in str(describe(config(sizes | {"n_layer": 1})).notes)


def test_blocks_are_those_that_prepare_would_shard():
    layers = [nn.Sequential(nn.Linear(4, 4, bias=False)) for _ in range(3)]
    layers[2][0].weight = layers[1][0].weight  # Tied, so both stay with the rest of the model.
    assert describe(nn.Sequential(nn.Embedding(9, 4), *layers)).blocks == (16,)
