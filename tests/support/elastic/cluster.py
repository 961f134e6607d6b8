"""Nodes that train a small model in an elastic run, and that a test can kill, stop and start."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import detonation as dt
import simulator as sim
from detonation.backend.elastic import quorum
from detonation.driver import serve
from simulator.workloads.sampler import Sampler
from tests.support.processes import FORKSERVER

SEATS, LR, PATIENCE = 4, 0.01, 120
GENERATOR = threading.Lock()  # Tests run in threads, which share torch's random generator.
FORKSERVER.set_forkserver_preload(["simulator.launch.warm_up", __name__])


class Network(nn.Module):
    """Several side by side, so that each may have a scheme of its own."""

    def __init__(self, width, branches):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3))
            for _ in range(branches)
        )
        # A newcomer of another seed must be given these too.
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("offset", torch.randn(3))

    def forward(self, inputs, targets):
        targets = self.frozen(targets) + self.offset
        return sum((branch(inputs) - targets).square().mean() for branch in self.branches)


def workload(schemes, width=16):
    inputs = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(inputs, inputs[:, :3].sin() + inputs[:, 3:6] * 0.5)
    return sim.Workload(
        model=lambda: Network(width, len(schemes)),
        train=data,
        validation=data,
        loss=lambda model, batch: model(*batch),
        batch_size=8,
    )


def groups(schemes):
    return [{"params": [f"branches.{n}.*"], "scheme": own} for n, own in enumerate(schemes)]


def rate(step):
    return 1 / (1 + step / 50)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def wait_for_founders(count):
    """As `min_replicas` would, but only at the start."""
    founding = quorum.founding

    def all_or_none(*arguments):
        found = founding(*arguments)
        return found if isinstance(found, str) or len(found.members) >= count else ""

    quorum.founding = all_or_none


class Trainee:
    """One rank. `before_step(self)` is a test's way in, and `options` are those of `Elastic`."""

    def __init__(self, file, address, schemes, steps, *, width=16, seed=0, **options):
        self.file, self.steps, self.rate = file, steps, rate
        self.before_step, self.pace = options.pop("before_step", None), options.pop("pace", 0.02)
        self.work, saved = workload(schemes, width), options.pop("load", None)
        accumulate, offload = options.pop("accumulate", 1), options.pop("offload", False)
        self.sampler = Sampler(self.work, shards=dist.get_world_size(), accumulate=accumulate)
        options = {"max_replicas": SEATS, "on_wait": self.on_wait} | options
        wait_for_founders(options.pop("founders", 1))
        options.pop("before_joining", bool)()
        limit, after_joining = options.pop("limit", PATIENCE), options.pop("after_joining", bool)
        self.state = options.get("state")
        self.model, self.opt = dt.prepare(
            self.work.build_model(seed),
            schemes[0],
            LR,
            param_groups=groups(schemes),
            blocks=[],
            elastic=dt.Elastic(address, **options),
            timeout=limit,
            share=self.sampler.accumulate_of(options.get("node")),
            offload=offload,
        )
        after_joining(self)
        if saved:
            dt.load(saved, self.model, self.opt)

    def say(self, **event):
        if not dist.get_rank():
            with self.file.open("a") as lines:
                lines.write(json.dumps(event | {"at": time.monotonic()}) + "\n")

    def on_wait(self):
        dt.save(self.file.with_suffix(".saved"), self.model, self.opt)
        self.say(waits=self.opt.steps_taken)

    def last_step(self):
        """A test may name the last step late, in a file, once all that it waits for is over."""
        end = self.file.with_name("end")
        return int(end.read_text()) if end.exists() else self.steps

    def train(self):
        opt, shards = self.opt, dist.get_world_size()
        while opt.steps_taken < self.last_step():
            self.say(step=opt.steps_taken, count=opt.replica_count, node=opt.node)
            if self.before_step:
                self.before_step(self)
            rank, step = opt.node * shards + dist.get_rank(), opt.steps_taken
            batches = self.sampler.batches(step, rank, SEATS * shards)
            for batch in batches:
                (self.work.loss(self.model, batch) / len(batches)).backward()
            time.sleep(self.pace)
            for group in opt.param_groups:
                group["lr"] = LR * self.rate(step)
            opt.step()
            opt.zero_grad()
        result = {"own": [whole(p) for p in self.model.parameters()], "agree": opt.replicas_agree()}
        result["shared"] = [t.clone() for t in opt._runner.agreed_weights().values()]
        with opt.consensus():
            result["mean"] = [whole(p) for p in self.model.parameters()]
        result |= {"members": [tuple(change) for change in opt.members], "node": opt.node}
        if not dist.get_rank():
            torch.save(result, self.file.with_suffix(".pt"))
        opt.leave()


def enter(namespace):
    if namespace:
        import ctypes  # `os.setns` needs Python 3.12.

        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def _rank(file, rank, shards, namespace, arguments, options):
    enter(namespace)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(options.pop("environment", {}))
    os.dup2(os.open(file.with_suffix(".err"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    try:
        store = file.with_suffix(".store").as_uri()
        dist.init_process_group("gloo", store, world_size=shards, rank=rank)
        Trainee(file, *arguments, **options).train()
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def _rendezvous(host, port, namespace, pipe):
    enter(namespace)
    store = serve(host, port)
    pipe.send(store.port)
    multiprocessing.parent_process().join()


def until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


class Node:
    def __init__(self, file, shards, namespace, arguments, options):
        self.file, self._read, self._events = file, 0, []
        self.ranks = [
            FORKSERVER.Process(
                target=_rank, args=(file, rank, shards, namespace, arguments, options)
            )
            for rank in range(shards)
        ]
        file.touch()
        for rank in self.ranks:
            rank.start()

    @property
    def events(self):
        with self.file.open("rb") as lines:
            lines.seek(self._read)
            for line in lines:
                if line.endswith(b"\n"):
                    self._events.append(json.loads(line))
                    self._read += len(line)
        return self._events

    @property
    def steps(self):
        return [event for event in self.events if "step" in event]

    @property
    def step(self):
        return next((e["step"] for e in reversed(self.events) if "step" in e), -1)

    @property
    def errors(self):
        file = self.file.with_suffix(".err")
        return file.read_text() if file.exists() else ""

    @property
    def is_alive(self):
        return any(rank.is_alive() for rank in self.ranks)

    def reaches(self, step=0, count=None, after=0.0):
        """Wait until it begins a step of at least this number, with so many members."""

        def has():
            steps = self.steps
            found = any(
                e["step"] >= step and count in (None, e["count"]) and e["at"] > after for e in steps
            )
            assert found or self.is_alive or len(self.steps) > len(steps), self.errors
            return found

        until(has, f"{self.file.name} to reach step {step} with {count} members")

    def signal(self, number, ranks=slice(None)):
        for rank in self.ranks[ranks]:
            if rank.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)

    def ends(self):
        until(lambda: not self.is_alive, f"{self.file.name} to end")
        return self.errors

    def result(self):
        self.ends()
        assert [rank.exitcode for rank in self.ranks] == [0] * len(self.ranks), self.errors
        return torch.load(self.file.with_suffix(".pt"))


class Cluster:
    """A rendezvous, and nodes whose options default to the cluster's."""

    def __init__(
        self, folder, scheme, steps=10**6, shards=1, host="127.0.0.1", namespace=None, **options
    ):
        self.folder, self.steps, self.shards = folder, steps, shards
        self.schemes = [scheme] if isinstance(scheme, str) else scheme
        self.options, self.nodes = options, []
        self._host, self._port, self._namespace = host, 0, namespace
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        self.start_rendezvous()
        return self

    def __exit__(self, *exception):
        self.kill_rendezvous()
        for node in self.nodes:
            node.kill()
            for rank in node.ranks:
                rank.join()
            if exception[0]:
                print(node.file.name, node.events[-1:], node.errors[-3000:])

    @property
    def address(self):
        return f"{self._host}:{self._port}"

    def start_rendezvous(self):
        ours, theirs = FORKSERVER.Pipe()
        arguments = self._host, self._port, self._namespace, theirs
        self._rendezvous = FORKSERVER.Process(target=_rendezvous, args=arguments)
        self._rendezvous.start()
        theirs.close()
        self._port = ours.recv()

    def kill_rendezvous(self):
        self._rendezvous.kill()
        self._rendezvous.join()

    def start(self, scheme=None, namespace=None, **options):
        arguments = self.address, [scheme] if scheme else self.schemes, self.steps
        file = self.folder / f"node-{len(self.nodes)}.jsonl"
        self.nodes.append(Node(file, self.shards, namespace, arguments, self.options | options))
        return self.nodes[-1]

    def found(self, count, namespaces=None):
        """Start so many nodes, all of which are in the run from its first step."""
        return [self.start(namespace=own, founders=count) for own in namespaces or [None] * count]

    def finish(self, *nodes, more=40):
        """Let these nodes take some more steps, and return their results."""
        self.steps = max(node.step for node in nodes) + more
        (self.folder / "draft").write_text(str(self.steps))
        (self.folder / "draft").replace(self.folder / "end")
        return [node.result() for node in nodes]

    def replay(self, members):
        with GENERATOR:
            return self._replay(members)

    def _replay(self, members):
        """The simulator's mean weights after the same steps with the same members."""
        run = sim.train(
            workload(self.schemes, self.options.get("width", 16)),
            self.schemes[0],
            sim.Cluster(nodes=SEATS, gpus_per_node=self.shards),
            steps=self.steps,
            lr=LR,
            schedule=rate,
            members=members,
            accumulate=self.options.get("accumulate", 1),
            param_groups=groups(self.schemes),
            progress=False,
        )
        return [parameter.detach() for parameter in run.model.parameters()]


class BucketCluster(Cluster):
    """Its nodes meet in a folder, unless it is given another `address`."""

    address = None

    def __init__(self, folder, scheme, address=None, timeout=5, **options):
        super().__init__(folder, scheme, timeout=timeout, **options)
        self.address = address or (folder / "run").as_uri()

    def start_rendezvous(self):
        pass

    def kill_rendezvous(self):
        pass
