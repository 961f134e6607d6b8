"""A user's own methods, in the public names of release e9e681b alone.

This file is frozen. If a later release cannot run it, mend the release.
"""

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import pad

import detonation as dt
import reference as ref

options = dataclass(frozen=True, kw_only=True)


@options
class Damped(dt.Rule):
    """It has two states, reads their ages, and stays put in its first step."""

    beta: float = 0.75
    default_lr = 0.03

    @property
    def decays(self):
        return {"m": self.beta, "size": 0.5}

    @property
    def tunable(self):
        return {"beta": dt.Range(0.5, 0.9, "decay")}

    def direction(self, g, states, ages):
        m, size = states
        m.lerp_(g, 1 - self.beta)
        size.lerp_(g.abs(), 0.5)
        return m / (1 - self.beta ** (ages[0] + 1)) / (size + 0.25) if ages[1] else None


@options
class Softened(dt.Rule):
    """It treats each element alone, and has no state."""

    elementwise = True

    def direction(self, g, states, ages):
        return g / (g.abs() + 0.5)


@options
class Smoothed(dt.Rule):
    """It treats each element alone, and has a state."""

    elementwise = True

    @property
    def decays(self):
        return {"m": 0.5}

    def direction(self, g, states, ages):
        return states[0].lerp_(g, 0.5).tanh()


@options
class Centred(dt.Rule):
    """It sees which rows a shard holds, since it takes off their mean."""

    def direction(self, g, states, ages):
        return g - 0.5 * g.mean(0)


@options
class ColumnScaled(dt.Rule):
    """It needs the whole matrix, whose columns run through all the shards."""

    needs_whole_matrix = True

    @property
    def decays(self):
        return {"m": 0.5}

    def direction(self, g, states, ages):
        return states[0].mul_(0.5).add_(g) + g

    def on_whole_matrix(self, direction):
        return direction / (direction.square().sum(0).sqrt() + 0.5)


@options
class Sevenths(dt.Wire):
    """Runs of values share a scale, so the order and the bounds of a message matter."""

    run: int = 4

    def encode(self, values):
        runs = pad(values, (0, -len(values) % self.run)).view(-1, self.run)
        scales = runs.abs().amax(1, keepdim=True).clamp(min=1e-30) / 7
        codes = ((runs / scales).round() + 8).to(torch.uint8).view(-1, 2)
        return torch.cat([scales.view(torch.uint8).flatten(), 16 * codes[:, 0] + codes[:, 1]])

    def decode(self, message, count):
        head = 4 * -(-count // self.run)
        scales, pairs = message[:head].view(torch.float32), message[head:]
        codes = torch.stack([pairs // 16, pairs % 16], dim=1).view(-1, self.run)
        return ((codes - 8.0) * scales[:, None]).flatten()[:count]


@options
class LossySevenths(Sevenths):
    """What it rounds away is lost."""

    keeps_error = False


@options
class Strongest(dt.Selector):
    """Each replica sends its own largest elements."""

    topk: int = 3

    def count(self, size):
        return min(self.topk, size)

    def select(self, momentum, step, tensor):
        return momentum.abs().topk(self.count(len(momentum))).indices


@options
class Rotating(dt.Selector):
    """All replicas send the same elements, which are at times fewer than `count` says."""

    shared = True

    def count(self, size):
        return -(-size // 3)

    def select(self, momentum, step, tensor):
        return torch.arange(len(momentum))[(step + tensor) % 3 :: 3]


def partner(replica, replicas, step):
    order = random.Random(step).sample(range(replicas), replicas)
    return order[min(order.index(replica) ^ 1, replicas - 1)]


@options
class Swapping(dt.Scheme):
    """This is the guide's gossip, with a stage for each tensor."""

    period: int = 3
    inner: dt.Rule = "adamw"

    def states(self, shard):
        own = {"anchor": dt.State(start="weights"), "v": dt.State(newcomer="start")}
        return own | self.inner.states("inner")

    def stages(self, sizes):
        return [dt.Stage(self.learn), dt.Stage(self.meet, period=self.period)]

    def learn(self, shard, step):
        yield from self.inner.descend(shard, shard.gradient, "inner")

    def meet(self, shard, step):
        other = partner(shard.replica, shard.replicas, step)
        theirs = yield dt.Collective("swap", shard.weight, other)
        state = shard.state
        state["v"] = 0.5 * state["v"] + 0.7 * (state["anchor"] - (shard.weight + theirs) / 2)
        state["anchor"] -= state["v"]
        shard.weight = state["anchor"]


@options
class Flattened(dt.Scheme):
    """Its stages are bundled, but for one that tells the tensors apart."""

    inner: dt.Rule = "damped"
    wire: dt.Wire = "fp32"

    def states(self, shard):
        own = {"anchor": dt.State(start="weights", agreed=True), "error": dt.State()}
        return own | self.inner.states("inner") | Smoothed().states("outer", agreed=True)

    def stages(self, sizes):
        meet = dt.Stage(self.meet, period=3, bundled=True)
        return [dt.Stage(self.learn, bundled=True), dt.Stage(self.nudge), meet]

    def learn(self, shard, step):
        yield from self.inner.descend(shard, shard.gradient, "inner", lr_factor=0.5)
        shard.weight -= shard.lr * (shard.gradient + shard.weight_decay * shard.weight)

    def nudge(self, shard, step):
        shard.weight.add_(0.01 * (shard.index % 5 - shard.replica))

    def meet(self, shard, step):
        anchor = shard.state["anchor"]
        drift = yield from self.wire.mean(shard, anchor - shard.weight, shard.state["error"])
        yield from Smoothed().descend(shard, drift, "outer", x=anchor, lr=1 + 1 / (1 + shard.age))
        shard.weight = anchor


@options
class Lagging(dt.Scheme):
    """Each step applies the mean gradient of the one before, which travels meanwhile."""

    weights_are = "equal"
    update: dt.Rule = "damped"
    wire: dt.Wire = "fp32"

    def states(self, shard):
        own = {"mean": dt.State(agreed=True), "error": dt.State()}
        return own | self.update.states("update", agreed=True)

    def stages(self, sizes):
        return [dt.Stage(self.apply), dt.Stage(self.send, delay=1, name="late mean")]

    def apply(self, shard, step):
        ages = [step + 1] * len(self.update.decays)
        yield from self.update.descend(shard, shard.state["mean"], "update", ages=ages)

    def send(self, shard, step):
        state = shard.state
        state["mean"] = yield from self.wire.mean(shard, shard.gradient, state["error"])


@options
class Thinned(dt.Scheme):
    """It sends every few elements, notes what that drops, and has a knob."""

    weights_are = "equal"
    stride: int = 2
    default_lr = 0.07

    @property
    def knob(self):
        return dt.Knob("stride", least=64, most=1, turn=lambda value: replace(self, stride=value))

    def stages(self, sizes):
        return [dt.Stage(self.descend, dense=False)]

    def descend(self, shard, step):
        g = shard.gradient.flatten()
        columns = pad(g, (0, -len(g) % self.stride)).unflatten(0, (-1, self.stride))
        arrived, column = torch.zeros_like(columns), shard.age % self.stride
        sent = columns[:, column].clone()
        total = yield dt.Collective("all_reduce", sent, zero_copy=True)
        arrived[:, column] = total / shard.replicas
        mean = arrived.flatten()[: len(g)].view(shard.shape)
        if shard.notes is not None:
            shard.notes.append((shard.gradient.clone(), mean))
        shard.weight -= shard.lr * mean


@options
class Scattering(dt.Scheme):
    """It uses the other collectives, states of other shapes, and a stage for only some tensors."""

    weights_are = "own"
    wire: dt.Wire = "bf16"

    def states(self, shard):
        return {
            "rows": dt.State(shape=shard.shape[:1], reshard="rows", start=1.0),
            "count": dt.State(shape=(1,), reshard="copy"),
            "ramp": dt.State(shape=(2,), reshard="start", start=lambda: torch.tensor([1.0, 2.0])),
        }

    def stages(self, sizes):
        largest = [sizes.index(max(sizes))]
        return [dt.Stage(self.average), dt.Stage(self.mix, period=3, first=1, members=largest)]

    def average(self, shard, step):
        g, replicas, state = shard.gradient.flatten(), shard.replicas, shard.state
        rows = pad(g, (0, -len(g) % replicas)).view(replicas, -(-len(g) // replicas))
        slices = yield dt.Collective("all_to_all", rows)
        means = yield dt.Collective("all_gather", slices.mean(0))
        size = yield dt.Collective("all_reduce", g.square().sum()[None], axis="shard")
        mean = means.flatten()[: len(g)].view(shard.shape)
        state["rows"] += mean[..., None].flatten(1).abs().sum(1)
        state["count"] += 1
        state["ramp"] *= 0.9
        scale = (state["count"] + state["ramp"].sum()) / (1 + size.sqrt())
        by_row = state["rows"].view(shard.shape[0], *[1] * (len(shard.shape) - 1))
        shard.weight -= shard.lr * (scale * mean / by_row + shard.gradient)

    def mix(self, shard, step):
        other = partner(shard.replica, shard.replicas, step)
        there, here = yield from self.wire.swap(shard, shard.weight, other)
        shard.weight += (here - there) / (3 + shard.age)


@options
class ByKind(dt.Scheme):
    """It hands its tensors to other schemes, by their kinds, names and shapes."""

    def stages(self, sizes):
        return []

    def for_tensors(self, tensors):
        def choice(tensor):
            if tensor.kind == "vector":
                return dt.Full(update=Softened())
            return Thinned(stride=tensor.shape[0] - 2) if tensor.name else dt.NoSync()

        return [choice(tensor) for tensor in tensors], ""


SCHEMES = [
    dt.DeMo(topk=3, chunk=4, update=Damped()),
    dt.DeMo(topk=3, chunk=4, update=Softened()),
    dt.DeMo(topk=3, chunk=4, update=ColumnScaled()),
    dt.Random(fraction=0.5, update=Centred()),
    dt.Striding(fraction=0.5, update=Softened()),
    dt.Full(update=Smoothed()),
    dt.Full(update=ColumnScaled()),
    dt.DiLoCo(period=3, inner=Damped(), outer=Smoothed()),
    dt.DiLoCo(period=3, inner=Centred(), outer=ColumnScaled(), outer_lr=0.25),
    dt.DesLoc(period=2, state_periods=(3, "reset"), inner=Damped(beta=0.5)),
    dt.Full(update="sgd", wire=Sevenths()),
    dt.Full(update="sgd", wire=LossySevenths(run=6)),
    dt.DeMo(topk=3, chunk=4, update="sgd", alpha=0.5, wire=Sevenths()),
    dt.DiLoCo(period=2, delay=1, inner="sgd", wire=Sevenths()),
    Strongest(update="sgd", beta=0.9, alpha=0.5),
    Strongest(wire=Sevenths(), update=Softened()),
    Rotating(),
    dt.DiLoCo(period=3, inner="sgd", compress=Strongest()),
    Swapping(),
    Swapping(inner=ColumnScaled()),
    Flattened(),
    Flattened(inner=Smoothed(), wire=Sevenths()),
    Lagging(wire="sevenths(run=2)"),
    Thinned(),
    Scattering(),
    ByKind(),
]
SCHEMES_FOR_STACKS = [dt.Full(update=ColumnScaled())]
SCHEMES_FOR_BF16 = [Flattened(), Swapping()]


@options
class DampedTwin(ref.Rule):
    beta: float

    @property
    def decays(self):
        return {"m": self.beta, "size": 0.5}

    def direction(self, g, states, ages):
        m, size = self.beta * states[0] + (1 - self.beta) * g, 0.5 * states[1] + 0.5 * abs(g)
        direction = m / (1 - self.beta ** (ages[0] + 1)) / (size + 0.25)
        return direction if ages[1] else None, [m, size]


@options
class SeventhsTwin(ref.Wire):
    run: int

    def round(self, values):
        runs = np.pad(values, (0, -len(values) % self.run)).reshape(-1, self.run)
        scales = np.maximum(abs(runs).max(axis=1, keepdims=True), 1e-30) / 7
        return (np.rint(runs / scales) * scales).ravel()[: len(values)]


@options
class SwappingTwin(ref.Scheme):
    period: int
    inner: ref.Rule

    def initial_state(self, x):
        return {"anchor": x, "v": 0 * x, **self.inner.states("inner", x)}

    def step(self, step):
        step.descend(self.inner, step.g, "inner")
        state, replicas = step.state, len(step.g)
        if (step.t + 1) % self.period == 0:
            others = [partner(replica, replicas, step.t) for replica in range(replicas)]
            mean = (state["x"] + state["x"][others]) / 2
            state["v"] = 0.5 * state["v"] + 0.7 * (state["anchor"] - mean)
            state["x"] = state["anchor"] = state["anchor"] - state["v"]


TWINS = {Damped: DampedTwin, Sevenths: SeventhsTwin, Swapping: SwappingTwin}
SCHEMES_WITH_TWINS = [Swapping(period=2, inner=Damped()), dt.Full(update="sgd", wire=Sevenths())]
