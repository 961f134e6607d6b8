import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import simulator as sim
from simulator.workloads.lm import python_manual
from simulator.workloads.models import FIRST_SENTINEL, PAD
from simulator.workloads.seq2seq import encode_pairs, mask_spans, target_loss
from simulator.workloads.workload import seeded, to_device


@pytest.fixture(scope="module", params=["lm", "vit", "seq2seq"])
def workload(request):
    return sim.load_workload(request.param)


def test_the_seed_alone_fixes_the_model(workload):
    state = torch.get_rng_state()
    first, again, other = (workload.build_model(seed).head.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_blocks_have_full_tiles_and_every_weight_is_used(workload):
    model = workload.build_model(0)
    workload.loss(model, workload.fetch(workload.train, np.arange(4))).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    stacks = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    assert {size % 64 for stack in stacks for p in stack.parameters() for size in p.shape} == {0}


def test_held_out_examples_are_not_trained_on(workload):
    def distinct(dataset):
        return {row.numpy().tobytes() for row in dataset.tensors[0]}

    held_out = distinct(workload.validation)
    assert len(workload.validation) == pytest.approx(len(workload.train) / 9, abs=1)
    # Rules of asterisks and table borders do repeat in the manual.
    assert len(held_out & distinct(workload.train)) < 0.03 * len(held_out)


def test_a_workload_can_be_sent_to_another_process(workload):
    copy = pickle.loads(pickle.dumps(workload))
    assert torch.equal(copy.build_model(0).head.weight, workload.build_model(0).head.weight)


def test_the_manual_repeats_no_paragraph():
    paragraphs = python_manual().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_the_decoder_cannot_see_ahead():
    model = sim.load_workload("lm").build_model(0)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


def test_targets_fill_the_gaps_in_their_sources():
    rows = torch.arange(72, dtype=torch.uint8).view(2, 36)
    for row, source, target in zip(rows, *mask_spans(rows), strict=True):
        spans = {span[0]: span[1:] for span in target.view(3, 5).tolist()}
        assert list(spans) == [FIRST_SENTINEL, FIRST_SENTINEL + 1, FIRST_SENTINEL + 2]
        assert [b for token in source.tolist() for b in spans.get(token, [token])] == row.tolist()


def test_padding_does_not_change_a_pairs_loss():
    model = sim.load_workload("seq2seq").build_model(0)
    sources, targets = encode_pairs([("hi", "salut à toi"), ("good morning", "bon")], 128)
    assert (sources == PAD).any()
    alone = [target_loss(model, [sources[[row]], targets[[row]]]) for row in (0, 1)]
    torch.testing.assert_close(target_loss(model, [sources, targets]), sum(alone) / 2)


def test_long_sentences_are_cut_with_a_warning():
    with pytest.warns(UserWarning, match="1 sentences were cut to 4 bytes"):
        sources, _ = encode_pairs([("abcdefgh", "x"), ("a", "y")], 4)
    assert sources.shape == (2, 5)


def custom(**changes):
    data = TensorDataset(torch.arange(100.0)[:, None])
    options = {"model": lambda: nn.Dropout(0.9), "train": data, "validation": data}
    return sim.Workload(**{**options, "loss": lambda m, batch: m(batch[0]).mean(), **changes})


def test_validation_weighs_every_example_equally_and_restores_the_mode():
    model = nn.Sequential(nn.Dropout(0.9), nn.Identity().eval())
    assert custom().validation_loss(model) == pytest.approx(49.5)
    assert [module.training for module in model.modules()] == [True, True, False]


def test_batches_are_what_a_data_loader_makes():
    tensors = TensorDataset(torch.rand(5, 2), torch.arange(5))
    for dataset in (tensors, [{"x": x, "y": int(y)} for x, y in tensors]):
        expected = next(iter(DataLoader(dataset, batch_sampler=[[3, 0]])))
        torch.testing.assert_close(custom().fetch(dataset, np.array([3, 0])), expected)
    assert custom(collate=sum).fetch([5, 6, 7], np.array([0, 2])) == 12


@pytest.mark.parametrize(
    ("example", "tokens"),
    [({"input_ids": torch.arange(9), "label": 1}, 9), ([1, 2, 3], 3), ((torch.ones(5), 1), 1)],
)
def test_the_sequence_length_is_read_off_the_token_ids(example, tokens):
    assert custom(train=[example]).seq_len == tokens


def test_nested_batches_move_to_a_device():
    moved = to_device({"x": (torch.ones(1), "text")}, "meta")
    assert moved["x"][0].is_meta
    assert moved["x"][1] == "text"


def test_seeding_leaves_the_callers_generators_as_they_were():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with seeded(1):
        expected = [draw(), draw()]
    with seeded(1):
        first = draw()
        with seeded(2):
            draw()
        assert [first, draw()] == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sim.load_workload("gpt"), "choose from lm, vit, seq2seq"),
        (lambda: sim.load_workload("vit", seq_len=3), "choose from width, layers"),
        (lambda: sim.load_workload("lm", width=100), "multiple of 64"),
        (lambda: sim.load_workload("lm", layers=0), "layers must be a whole number"),
        (lambda: custom(model=nn.Linear(1, 1)), "function that builds one"),
        (lambda: custom(loss=nn.MSELoss()), r"function of \(model, batch\)"),
        (lambda: custom(train=DataLoader([1])), "not a DataLoader"),
        (lambda: custom(validation=[]), "validation dataset is empty"),
        (lambda: custom(labels=[1]), "1 labels for 100"),
        (lambda: custom().build_model(-1), "seed must be"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
