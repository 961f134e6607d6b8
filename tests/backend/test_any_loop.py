"""Whatever a loop does, in whatever order, sharded ranks do as one plain process does.

A seeded programme runs on a plain model with the rows of all ranks, and then on each rank's sharded
copy with its own rows of a batch. Replicas get the same rows, since each clips alone.
"""

import copy
import random
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import detonation as dt
from tests.support.ranks import run_on
from tests.support.rotation import one_in
from tests.support.toys import assert_same, weights, whole

LENGTH = 60
SCHEME, LR = "full:update=sgd(momentum=0.5)", 0.02


class Net(nn.Module):
    """An encoder that `generate` calls by itself, blocks, tied weights, a scalar and a head."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.encoder = nn.Sequential(nn.Embedding(5, 6), self.block())
        self.blocks = nn.ModuleList(self.block() for _ in range(2))
        self.head, self.tied = nn.Linear(6, 6), nn.Linear(6, 5, bias=False)
        self.tied.weight = self.encoder[0].weight

    @staticmethod
    def block():
        return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))

    def forward(self, tokens, hidden=None, recompute=False):
        hidden = self.encoder(tokens) if hidden is None else hidden
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if recompute else block(hidden)
            hidden = hidden.relu_()
        return self.tied(self.head(hidden)) * self.scale

    @torch.no_grad()
    def generate(self, tokens):
        hidden = self.encoder(tokens)
        return torch.stack([self(None, hidden + turn) for turn in range(2)])


PARTS = ["encoder", "encoder.1", "blocks", "blocks.0", "blocks.1.0", "head", "tied"]
MODES = [torch.no_grad, torch.inference_mode, nullcontext]


class Loop:
    """Each action draws its arguments from `draw`, and returns what the user would see."""

    def __init__(self, model, opt, rows, folder, seed):
        self.model, self.opt, self.rows, self.folder = model, opt, rows, folder
        self.draw, self.pending, self.saved, self.kept = random.Random(seed), [], None, None

    def tokens(self, rows=slice(None)):
        generator = torch.Generator().manual_seed(self.draw.randrange(99))
        return torch.randint(5, (4, 3), generator=generator)[rows]

    def forward(self):
        """The backward pass comes later, so that anything may fall between the two."""
        tokens, kind, hidden = self.tokens(self.rows), self.draw.randrange(4), []
        with self.model.blocks[1][0].register_forward_hook(lambda *seen: hidden.append(seen[2])):
            if kind == 0:
                output = self.model.head(self.model.encoder(tokens))
            else:
                output = self.model(tokens, recompute=kind == 1)
        self.pending.append((hidden[0] if kind == 2 else output).tanh().square().mean())

    def backward(self):
        if not self.pending:
            self.forward()
        while self.pending:
            if (loss := self.pending.pop()).requires_grad:
                loss.backward()

    def evaluate(self):
        with self.draw.choice(MODES)():
            return self.draw.choice([self.model, self.model.encoder])(self.tokens())

    def fail_to_evaluate(self):
        with suppress(RuntimeError), self.draw.choice(MODES)():
            self.model(None, torch.ones(1, 9))

    def generate(self):
        return self.model.generate(self.tokens())

    def clip(self):
        self.backward()
        return nn.utils.clip_grad_norm_(self.model.parameters(), self.draw.choice([0.01, 10]))

    def zero(self):
        self.draw.choice([self.model, self.opt]).zero_grad(set_to_none=self.draw.random() < 0.5)

    def step(self):
        self.backward()
        self.opt.step()

    def freeze_or_thaw(self):
        self.backward()
        self.model.get_submodule(self.draw.choice(PARTS)).requires_grad_(self.draw.random() < 0.5)

    def save(self):
        self.backward()
        dt.save(self.folder, self.model, self.opt)
        self.saved = [p.requires_grad for p in self.model.parameters()]

    def load(self):
        self.backward()
        if self.saved:
            for parameter, trained in zip(self.model.parameters(), self.saved, strict=True):
                parameter.requires_grad_(trained)
            dt.load(self.folder, self.model, self.opt)

    def keep_weights(self):
        self.kept = copy.deepcopy(self.model.state_dict())

    def restore_weights(self):
        self.backward()
        if self.kept:
            self.model.load_state_dict(self.kept)

    def look_at_the_mean(self):
        self.backward()
        with self.opt.consensus():
            return self.evaluate()


ACTIONS = [name for name in vars(Loop) if not name.startswith("_") and name != "tokens"]
ACTIONS += ["evaluate", "forward", "step", "step"]


def plain_run(model, actions, folder, seed):
    """What each action returns with the gradients after it, and then the weights and the steps."""
    opt = dt.Optimizer(model.parameters(), SCHEME, LR)
    loop, history = Loop(model, opt, slice(None), folder, seed), []
    for action in actions:
        seen = [getattr(loop, action)(), *(p.grad for p in model.parameters())]
        history.append([0 if tensor is None else whole(tensor) for tensor in seen])
    return history, weights(model), opt.steps_taken


def own_rows(tensor, expected, shards):
    """Of both, since gathering every gradient after every action would take most of the time."""
    if getattr(tensor, "placements", None) != (Shard(0),) or not np.ndim(expected):
        return 0 if tensor is None else whole(tensor), expected
    assert tensor.shape == expected.shape
    rows, shard = -(-len(expected) // shards), dist.get_rank() % shards
    return whole(tensor.to_local()), expected[shard * rows : (shard + 1) * rows]


def follow(model, shards, actions, folder, seed, history, last_weights, steps):
    model, opt = dt.prepare(model, SCHEME, LR, shards=shards)
    loop = Loop(model, opt, slice(dist.get_rank() % shards, None, shards), folder, seed)
    for done, (action, expected) in enumerate(zip(actions, history, strict=True), start=1):
        seen = [getattr(loop, action)(), *(p.grad for p in model.parameters())]
        for pair in zip(seen, expected, strict=True):
            np.testing.assert_allclose(
                *own_rows(*pair, shards), rtol=1e-4, atol=1e-5, err_msg=str(actions[:done])
            )
    assert_same(weights(model), last_weights, tolerance=1e-5)
    assert opt.steps_taken == steps
    assert opt.replicas_agree()


@pytest.mark.parametrize("seed", one_in(3, range(12), turn=0))
def test_sharded_ranks_follow_a_plain_process(seed, tmp_path):
    draw = random.Random(seed)
    shards = draw.choice([2, 2, 4])
    torch.manual_seed(seed)
    model = Net()
    model.get_submodule(draw.choice(PARTS)).requires_grad_(False)
    actions = draw.choices(ACTIONS, k=LENGTH)
    expected = plain_run(copy.deepcopy(model), actions, tmp_path / "plain", seed)
    run_on(4, follow, model, shards, actions, tmp_path / "sharded", seed, *expected)
