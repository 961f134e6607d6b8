"""The dry run: the schemes' own code on shapes alone, to list the collectives that it asks for."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch._dynamo  # The first meta operation would import it, and seem to take over a second.

from detonation import Scheme
from detonation.engine import new_shard, schedule
from detonation.exchange import Axis, Exchange, Kind, Stage, Timing, advance, next_channel
from detonation.shard import Layout, Shard
from detonation.wire import message_format

_CACHE_ENTRIES = 4096


class Message(NamedTuple):
    """One collective, with the bytes that one rank hands to it."""

    kind: Kind
    axis: Axis
    dtype: torch.dtype
    nbytes: int


@dataclass(frozen=True)
class PlannedStage:
    """A stage of a step. Each bucket lists its collectives in order; local work has none."""

    name: str
    timing: Timing
    buckets: tuple[tuple[Message, ...], ...]
    elements: int  # Of this rank's shards, in the tensors that the stage works on.
    scheme: Scheme

    @cached_property
    def payload(self) -> list[int]:
        """The bytes of each of its collectives between replicas."""
        return [m.nbytes for bucket in self.buckets for m in bucket if m.axis == "replica"]


@dataclass(frozen=True)
class Plan:
    """What one rank does, step after step."""

    stages: tuple[PlannedStage, ...]
    state_bytes: int

    @cached_property
    def payload_bytes(self) -> float:
        """For a step, averaged over the scheme's cycle."""
        return math.fsum(sum(stage.payload) / stage.timing.period for stage in self.stages)

    def payload_bytes_at(self, step: int) -> int:
        return sum(sum(stage.payload) for stage in self.stages if stage.timing.due(step))


_plans: dict[Hashable, Plan] = {}


def dry_run(
    shapes: Sequence[tuple[int, ...]],
    schemes: Scheme | Sequence[Scheme],
    *,
    replicas: int,
    shards: int = 1,
    shard: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Plan:
    """The plan of the ranks that hold `shard`. Shard 0 is never smaller than another.

    >>> from detonation import DeMo
    >>> dry_run([(64, 128)], DeMo(topk=8), replicas=2).payload_bytes
    88.0
    """
    schemes = schemes if isinstance(schemes, Scheme) else tuple(schemes)
    key = (tuple(shapes), schemes, replicas > 1, message_format(replicas), shards, shard, dtype)
    if key not in _plans:
        if len(_plans) >= _CACHE_ENTRIES:
            _plans.clear()
        each = [schemes] * len(shapes) if isinstance(schemes, Scheme) else schemes
        layouts = {shape: Layout.of(shape, shard, shards) for shape in set(shapes)}
        _plans[key] = _plan([layouts[shape] for shape in shapes], each, replicas, shards, dtype)
    return _plans[key]


def _plan(
    layouts: list[Layout], schemes: Sequence[Scheme], replicas: int, shards: int, dtype: torch.dtype
) -> Plan:
    # Meta operations are slow, so tensors of one shape and scheme share a stand-in and its traces.
    distinct = {
        pair: _stand_in(*pair, replicas, dtype) for pair in set(zip(layouts, schemes, strict=True))
    }
    stand_ins = [distinct[pair] for pair in zip(layouts, schemes, strict=True)]
    ranks = {"replica": replicas, "shard": shards}
    traces: dict[tuple[str, Shard], list[Message]] = {}

    def trace(stage: Stage, shard: Shard) -> list[Message]:
        if (stage.name, shard) not in traces:
            traces[stage.name, shard] = _trace(stage.run(shard, stage.timing.first), ranks)
        return traces[stage.name, shard]

    stages = []
    for stage, buckets in schedule(schemes, layouts):
        fused = [_fuse([trace(stage, stand_ins[i]) for i in bucket]) for bucket in buckets]
        travelling = tuple(tuple(m for m in ms if m.nbytes and ranks[m.axis] > 1) for ms in fused)
        elements = sum(math.prod(layouts[i].shape) for bucket in buckets for i in bucket)
        scheme = schemes[buckets[0][0]]
        stages.append(PlannedStage(stage.name, stage.timing, travelling, elements, scheme))
    held = {shard: sum(t.nbytes for t in shard.state.values()) for shard in distinct.values()}
    return Plan(tuple(stages), sum(held[shard] for shard in stand_ins))


def _stand_in(layout: Layout, scheme: Scheme, replicas: int, dtype: torch.dtype) -> Shard:
    weight = torch.empty(layout.shape, dtype=dtype, device="meta")
    shard = new_shard(0, layout, replicas, weight, scheme)
    shard.gradient = shard.zeros()
    return shard


def _trace(exchange: Exchange[None], ranks: dict[str, int]) -> list[Message]:
    messages, reply = [], None
    while collective := advance(exchange, reply):
        messages.append(Message(*collective.channel, collective.tensor.nbytes))
        reply = collective.echo(ranks[collective.axis])
    return messages


def _fuse(traces: list[list[Message]]) -> list[Message]:
    """What `detonation.exchange.fuse` makes of these tensors' messages."""
    fused = []
    while traces := [trace for trace in traces if trace]:
        channel = next_channel(trace[0][:3] for trace in traces)
        fused.append(Message(*channel, sum(t[0].nbytes for t in traces if t[0][:3] == channel)))
        traces = [trace[1:] if trace[0][:3] == channel else trace for trace in traces]
    return fused
