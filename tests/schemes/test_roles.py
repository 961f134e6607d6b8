"""MuLoCo tells hidden matrices from embeddings and heads."""

import pytest
import torch
import transformers
from torch import nn

import detonation as dt
import simulator as sim
from detonation.core import scheme
from tests.backend.toys import Toy

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def hugging_face(name, **options):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**SMALL, **options))


def mlp(outputs):
    return lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, outputs))


def left_to_adamw(model, text="muloco"):
    opt = dt.Optimizer(model.parameters(), text, model=model)
    named = list(model.named_parameters())
    assert all("inner.v" in opt.state[p] for _, p in named if p.dim() < 2)
    return [name for name, p in named if "inner.v" in opt.state[p] and p.squeeze().dim() > 1]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (Toy, ["embedding.weight"]),
        (mlp(3), ["3.weight"]),
        (mlp(1), []),
        (hugging_face("LlamaForCausalLM"), ["model.embed_tokens.weight", "lm_head.weight"]),
        (hugging_face("GPT2LMHeadModel"), ["transformer.wte.weight", "transformer.wpe.weight"]),
        (
            hugging_face("ViTForImageClassification"),
            [
                "vit.embeddings.position_embeddings",
                "vit.embeddings.patch_embeddings.projection.weight",
                "classifier.weight",
            ],
        ),
    ],
)
def test_it_finds_the_embeddings_and_the_head(build, expected):
    assert left_to_adamw(build()) == expected


def test_the_user_may_choose_otherwise():
    assert left_to_adamw(mlp(3)(), "muloco:hidden=(2.*,3.*)") == ["0.weight"]
    with pytest.raises(ValueError, match=r"'blocks\.\*', which names none of 0\.weight"):
        left_to_adamw(mlp(3)(), "muloco:hidden=blocks.*")


def test_it_says_what_it_chose_once(caplog, monkeypatch):
    monkeypatch.setattr(scheme, "_SAID", set())
    for _ in range(2):
        left_to_adamw(mlp(3)())
    (said,) = caplog.messages
    assert "on 2 of 6 tensors, and adamw on 3.weight, 3 vectors" in said

    dt.Optimizer([torch.zeros(3, 3, requires_grad=True)], "muloco")
    assert "without the model, it cannot tell" in caplog.messages[-1]


def test_a_prediction_states_the_choice():
    assert "MuLoCo uses muon" in str(sim.predict("gpt2", "muloco", sim.Cluster(nodes=2)))
