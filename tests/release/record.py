"""What a release must go on offering and opening, and the command that records it.

    PYTHONPATH=RELEASE:. python -P -m tests.release.record tests/release/COMMIT

RELEASE is an export of the released commit, without its tests. Only public names are used here.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
import typer

import detonation as dt
import simulator as sim
from simulator.cli import build_app

MODULES = ["detonation", "simulator", "simulator.verification", "reference"]
MODULES += ["reference.conformance"]
# Their methods were documented as internal.
ONLY_THESE_METHODS = {dt.Selector: ["count", "select", "shared"], dt.Scheme: []}
ONLY_THESE_METHODS |= dict.fromkeys([dt.Sign, dt.SGD, dt.AdamW, dt.Adopt, dt.Muon], ())

# One tensor for each, then one in 16 bits. At the save, the delayed exchanges are in flight.
SCHEMES = [
    "full:update=adopt,wire=fp16",
    "nosync:update=muon",
    "powersgd:rank=1",
    "demo:topk=2,chunk=2,update=sgd",
    "demo:topk=2,basis=random,wire=sign,update=sgd",
    "random:fraction=1/4,wire=bf16,update=adamw",
    "striding:fraction=1/3,wire=sign",
    "diloco:period=3,delay=2,mix=0.5",
    "diloco:period=3,delay=1,compress=demo(topk=1,chunk=2)",
    "desloc:period=2,state_periods=(3,reset)",
    "localadam:period=2",
    "localsgd:period=2,inner=sgd(momentum=0.5)",
    "full",
]
SAVED_AT, ENDS_AT = 3, 8
CLUSTER = {"nodes": 2, "gpus_per_node": 4, "bandwidth": ["1 Gbps", "250 Mbps"], "latency": "30 ms"}
CLUSTER |= {"device": "a100", "speed": [1.0, 0.5], "mtu": 9000, "host_bandwidth": "5 GB/s"}


def cluster():
    return sim.Cluster(**CLUSTER, stragglers=sim.Stragglers(probability=0.1, slowdown=2, seed=3))


def interface():
    """Each public name, with the arguments that it takes if it can be called."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _arguments(value)
            for member in _members(value):
                found[f"{module.__name__}.{name}.{member}"] = _arguments(getattr(value, member, 0))
    for name, command in typer.main.get_command(build_app()).commands.items():
        found[f"command {name}"] = [" ".join(sorted(p.opts)) for p in command.params]
    return found


def _members(value):
    if inspect.ismodule(value):
        return [name for name in ("SCHEMES", *value.SCHEMES) if hasattr(value, name)]
    if not inspect.isclass(value):
        return []
    options = [field.name for field in fields(value)] if is_dataclass(value) else []
    ours = [kind for kind in value.__mro__ if kind.__module__.split(".")[0] in MODULES]
    methods = [name for kind in ours for name in vars(kind)]
    for kind, listed in ONLY_THESE_METHODS.items():
        if value is kind or (
            kind is dt.Scheme and issubclass(value, kind) and value != dt.Selector
        ):
            methods = listed
    return sorted({name for name in (*options, *methods) if not name.startswith("_")})


def _arguments(value):
    """Those that may be given by position come first, in order. `*` follows them."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    listed = []
    for name, parameter in inspect.signature(value).parameters.items():
        if parameter.kind >= parameter.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        listed.append(f"{stars}{name}{default}".partition(" at 0x")[0])
    return listed


class Families(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(6, 4) for _ in SCHEMES[:-1])
        self.narrow = torch.nn.Linear(4, 6, bias=False, dtype=torch.bfloat16)
        torch.nn.init.ones_(self.narrow.weight)

    def forward(self, g):
        return sum((w * g).sum() for w in self.weights) + self.narrow(g.bfloat16()).sum()


def new_run(shards):
    model = Families()
    groups = [
        {"params": [p], "scheme": s} for p, s in zip(model.parameters(), SCHEMES, strict=True)
    ]
    return dt.prepare(model, "full", lr=0.125, weight_decay=0.5, shards=shards, param_groups=groups)


def train(model, opt, until):
    """This rank's weights at the end."""
    for step in range(opt.steps_taken, until):
        phases = torch.arange(24.0).square() + 7 * step + 3 * dist.get_rank()
        model(phases.sin().view(6, 4)).backward()
        opt.step()
        opt.zero_grad()
    return [own.clone() for own in local_weights(model)]


def local_weights(model):
    return [(p.to_local() if hasattr(p, "to_local") else p).detach() for p in model.parameters()]


def _record_on_rank(rank, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=4)
    model, opt = new_run(shards=2)
    weights = train(model, opt, SAVED_AT)
    schemes = [group["scheme"] for group in opt.param_groups]
    dt.save(scratch / "files/run", model, opt, {"schemes": schemes, "traffic": opt.traffic})
    torch.save((weights, opt.state_dict()), scratch / f"files/state-dict-{rank}.pt")
    ending = train(model, opt, ENDS_AT), opt.traffic.payload_bytes
    torch.save(ending, scratch / f"files/ending-{rank}.pt")
    dist.destroy_process_group()


def stacks_run():
    """Two stacks of experts. With alpha 0, DeMo's momentum after one step is the gradient."""
    model = torch.nn.ParameterList(torch.zeros(2, 16, 16) for _ in range(2))
    schemes = ["demo:alpha=0", "powersgd:rank=1,update=sgd"]
    groups = [{"params": [p], "scheme": s} for p, s in zip(model, schemes, strict=True)]
    return model, dt.Optimizer(groups, "full")


STACK_GRADIENT = (torch.arange(512.0) % 7).view(2, 16, 16)


def record_stacks(folder):
    model, opt = stacks_run()
    for weight in model:
        weight.grad = STACK_GRADIENT
    opt.step()
    with tempfile.TemporaryDirectory() as scratch:
        dt.save(Path(scratch, "stacks"), model, opt)
        torch.save(opt.state_dict(), Path(scratch, "stacks.pt"))
        shutil.make_archive(folder / "stacks", "xztar", scratch)


def record(folder):
    folder.mkdir()
    lines = [f"{json.dumps(name)}: {json.dumps(given)}" for name, given in interface().items()]
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    cluster().save(folder / "cluster.toml")
    record_stacks(folder)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_record_on_rank, (Path(scratch),), nprocs=4)
        shutil.make_archive(folder / "files", "xztar", Path(scratch, "files"))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
