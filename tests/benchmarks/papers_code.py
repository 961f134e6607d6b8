"""An adapter for DeToNATION's own code, `detonation` 0.5.2, on real ranks.

make .peer && detonation verify tests.benchmarks.papers_code:PapersCode
python -m tests.benchmarks.papers_code   # one case for each known difference

The adapter's limits rule out these differences from the specification, which would hide any other:

- A rate that changes: the code multiplies the rate into its momentum.
- One replica: it does not compress.
- An axis that `chunk` does not divide: it takes a smaller tile that does divide it.
- Three axes under DeMo or Random, a scalar under Random, decoupled weight decay under SGD, or a
  missing gradient: it raises an error.
- A NaN in one replica's gradient: it reaches every replica's weights.
"""

import contextlib
import importlib.util
import io
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from hypothesis import strategies as st

import reference as ref
from reference.conformance import Adapter, Case, Step, replay, strategies
from simulator.launch.team import Team, WorkerError

PEER = Path(__file__).parents[2] / ".peer"
STATES = {"exp_avg": "update.m", "exp_avg_sq": "update.v", "momentum_buffer": "update.m"}


def import_peer():
    """Under another name, since it has ours."""
    sys.path.append(str(PEER))
    spec = importlib.util.spec_from_file_location("peer", PEER / "detonation" / "__init__.py")
    sys.modules["peer"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Rank:
    def __init__(self):
        self.peer, self.alone = import_peer(), dist.new_subgroups(1)[0]

    def start(self, tensor, weights):
        self.weights = [torch.nn.Parameter(torch.tensor(w, dtype=torch.float32)) for w in weights]
        self.lr, rule, kind = tensor.lr, tensor.scheme.update, self.peer.DeToSGD
        options = {"lr": tensor.lr, "detonation_sign": rule == ref.Sign()}
        if isinstance(rule, ref.AdamW):
            kind = self.peer.DeToAdamW
            options |= {"betas": rule.betas, "eps": rule.eps, "weight_decay": tensor.weight_decay}
        else:
            options |= vars(rule) | {"detonation_weight_decay": tensor.weight_decay}
        with contextlib.redirect_stdout(io.StringIO()):
            self.opt = kind(
                self.weights,
                sharding_parallel_group=self.alone,
                replication_parallel_group=dist.group.WORLD,
                replicator=self.replicator(tensor.scheme),
                **options,
            )

    def replicator(self, scheme):
        match scheme:
            case ref.DeMo():
                return self.peer.DeMoReplicator(scheme.beta, scheme.topk, scheme.chunk)
            case ref.Random():
                return self.peer.RandomReplicator(scheme.beta, scheme.fraction, scheme.seed)
            case ref.Full():
                return self.peer.FullReplicator()
        return self.peer.NoReplicator()

    def step(self, gradients):
        for weight, g in zip(self.weights, gradients, strict=True):
            weight.grad = None if g is None else torch.tensor(g, dtype=torch.float32)
        self.opt.step()

    def state(self):
        return [self.export(weight, self.opt.state[weight]) for weight in self.weights]

    def export(self, weight, held):
        own = {ours: held[name].numpy() for name, ours in STATES.items() if name in held}
        if "demo_delta" in held:  # It holds the momentum times the rate.
            own["momentum"] = np.float64(held["demo_delta"].numpy()) / self.lr
        return own | {"x": weight.detach().numpy()}


RULES = strategies.rules.filter(
    lambda rule: isinstance(rule, ref.SGD | ref.Sign) or getattr(rule, "bias_correction", False)
)
COMPRESSING = {"wire": "fp32", "alpha": 1.0, "update": ref.Sign()}
COMPRESSING |= {"beta": st.sampled_from([0.999, 0.5, 0.9, 0.0])}


def is_alike(tensor):
    scheme, shape = tensor.scheme, tensor.shape
    if tensor.weight_decay and not isinstance(scheme.update, ref.AdamW):
        return False
    if isinstance(scheme, ref.DeMo) and any(n > scheme.chunk and n % scheme.chunk for n in shape):
        return False
    return len(shape) in (1, 2) or isinstance(scheme, ref.Full | ref.NoSync)


class PapersCode(Adapter):
    constant_lr, faults, meshes = True, (), ((2, 1), (3, 1), (9, 1))

    def __init__(self):
        self.teams = {}
        self.schemes = {
            "demo": strategies.demo(flat=False, basis="dct", average="senders", **COMPRESSING),
            "random": strategies.random(**COMPRESSING),
            "full": strategies.full(wire="fp32", update=RULES),
            "nosync": strategies.nosync(update=RULES),
        }

    def supports(self, setup):
        return all(map(is_alike, setup.tensors))

    def start(self, setup, weights):
        if setup.ranks not in self.teams or not self.teams[setup.ranks].is_alive:
            self.teams[setup.ranks] = Team(setup.ranks, Rank, timeout_seconds=60)
        self.team = self.teams[setup.ranks]
        self.team.call("start", setup.tensors[0], weights)

    def step(self, gradients, lrs):
        self.team.call("step", each=gradients)

    def state(self):
        return self.team.call("state")

    def close(self):
        for team in self.teams.values():
            team.close()


def case(scheme, shape=(4, 4), replicas=2, decay=0.0, **rest):
    return Case(ref.Setup((ref.Tensor(shape, scheme, 0.125, decay),), replicas), **rest)


DEMO = ref.DeMo(topk=1, chunk=4)
DIFFERENCES = {
    "none": case(DEMO, steps=4),
    "one replica": case(DEMO, replicas=1),
    "ragged tiles": case(DEMO, (6, 4)),
    "three axes": case(DEMO, (4, 2, 2)),
    "a scalar": case(ref.Random(), ()),
    "three axes under Random": case(ref.Random(fraction=0.5), (6, 2, 3)),
    "weight decay under SGD": case(DEMO, decay=0.1),
    "a missing gradient": case(DEMO, pattern=(Step(faults=(("missing", 0, 0),)),)),
    "a NaN": case(ref.Full(), pattern=(Step(faults=(("nan", 0, 0),)),)),
}

if __name__ == "__main__":
    from tests.benchmarks import papers_code  # The ranks cannot import from __main__.

    with papers_code.PapersCode() as adapter:
        for name, example in DIFFERENCES.items():
            try:
                replay(adapter, "oracle", example)
                print(f"{name}: as specified")
            except (AssertionError, WorkerError) as error:
                print(f"{name}: {str(error).splitlines()[-1]}")
