"""What one rank does, step after step. The engine carries it out, and the cost model prices it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import torch

from detonation.core.exchange import Message, Stage, Timing
from detonation.core.layout import Layout
from detonation.core.rehearsal import StandIn, Trace, needing_values, rehearse
from detonation.core.scheme import Scheme
from detonation.core.shard import Shard

# Buckets, in elements of the model. A few let encoding overlap sending; more only add latency.
BUCKETS_WANTED = 4
SMALLEST_BUCKET = 2**22
LARGEST_DENSE_BUCKET = 2**26
LARGEST_COMPRESSED_BUCKET = 2**30

# A scheme's settings suggest what it sends for such a matrix. One as large should not be far off.
USUAL_MATRIX = Layout((1024, 1024))
FAR_MORE = 6


class Bucket(NamedTuple):
    """Tensors whose exchanges run side by side."""

    tensors: list[int]
    traces: list[Trace]  # Each tensor's own messages.
    rounds: list[tuple[Message, list[int]]]  # Each joint message, and the positions that it joins.

    @classmethod
    def of(cls, tensors: list[int], traces: list[Trace]) -> "Bucket":
        return cls(tensors, traces, _fuse(traces))

    def deadlines(self, delay: int) -> list[int]:
        """For each round, the steps after the stage's start at which its result is needed."""
        # Shards differ in their rounds, so those that wait for each other do so at one step.
        waits_inside = any(message.axis == "shard" for message, _ in self.rounds)
        count = len(self.rounds)
        return [delay if waits_inside else -(-delay * (n + 1) // count) for n in range(count)]

    def bundled(self, bundles: Mapping[int, Shard]) -> "Bucket":
        """With each bundle in the place of its tensors. `bundles` has them by their first."""
        traces = dict(zip(self.tensors, self.traces, strict=True))
        firsts, joint = [index for index in self.tensors if index in bundles], []
        for bundle in map(bundles.__getitem__, firsts):
            own = [traces[part.index] for part in bundle.parts]
            if len({tuple(message[:3] for message in trace.messages) for trace in own}) > 1:
                raise ValueError(f"{bundle.owner} bundles tensors that make different collectives")
            joint.append(Trace([message for message, _ in _fuse(own)], 0.0))
        return Bucket.of(firsts, joint)


@dataclass(frozen=True)
class PlannedStage:
    stage: Stage
    scheme: Scheme
    buckets: list[Bucket]
    messages: list[list[Message]]  # For each bucket, those that really travel.
    elements: int  # Of this rank's shards, in the tensors that the stage works on.
    replicas: int

    @property
    def timing(self) -> Timing:
        return self.stage.timing

    @cached_property
    def payload(self) -> list[int]:
        """The bytes of each of its collectives between replicas."""
        between = (m for bucket in self.messages for m in bucket if m.axis == "replica")
        return [message.payload(self.replicas) for message in between]

    @cached_property
    def legs(self) -> list["PlannedStage"]:
        """A delayed stage as one for each stretch of steps in which some of its messages travel."""
        if not self.stage.delay:
            return [self]
        legs: dict[tuple[int, int], list[list[Message]]] = {}
        for n, (bucket, sent) in enumerate(zip(self.buckets, self.messages, strict=True)):
            spans = pairwise([0, *bucket.deadlines(self.stage.delay)])
            for (message, _), span in zip(bucket.rounds, spans, strict=True):
                if message in sent:
                    legs.setdefault(span, [[] for _ in self.buckets])[n].append(message)
        first, stage = self.timing.first, self.stage
        return [
            replace(
                self, stage=replace(stage, first=first + start, delay=end - start), messages=own
            )
            for (start, end), own in legs.items()
        ]


@dataclass(frozen=True)
class Plan:
    stages: list[PlannedStage]
    state_bytes: int
    cautions: list[str]  # About large tensors that compress far less than one would expect.

    @cached_property
    def payload_bytes(self) -> float:
        """For a step, averaged over the scheme's cycle."""
        return math.fsum(sum(stage.payload) / stage.timing.period for stage in self.stages)

    @cached_property
    def flops(self) -> float:
        """Of rules that work on whole matrices, in the average step."""
        return sum(
            trace.flops / stage.timing.period
            for stage in self.stages
            for bucket in stage.buckets
            for trace in bucket.traces
        )

    def payload_bytes_at(self, step: int) -> int:
        return sum(sum(stage.payload) for stage in self.stages if stage.timing.due(step))


@torch.random.fork_rng(devices=[])
def make_plan(
    schemes: Sequence[Scheme],
    layouts: Sequence[Layout],
    dtypes: Sequence[torch.dtype],
    replicas: int,
    *,
    device: str = "cpu",
    meta_from: int = 0,
    most_values: float = math.inf,
) -> Plan:
    """Tensors of one scheme, shape and type share a stand-in, so the work is small for any model.

    From `meta_from` elements on, a stand-in has no values unless its scheme needs them, and it may
    then have `most_values` on the `device`.
    """
    traces: dict[Hashable, Trace] = {}

    @cache
    def stand_in(scheme: Scheme, layout: Layout, dtype: torch.dtype) -> StandIn:
        return StandIn(scheme, layout, dtype, device if layout.largest_size < meta_from else "meta")

    def trace(stage: Stage, index: int, layout: Layout) -> Trace:
        shard = stand_in(schemes[index], layout, dtypes[index])
        if (key := (stage.run, stage.delay, shard)) not in traces:
            try:
                traces[key] = rehearse(stage, shard, replicas)
            except (RuntimeError, TypeError) as error:
                with_values = needing_values(schemes[index], shard, device, most_values, error)
                traces[key] = rehearse(stage, with_values, replicas)
        return traces[key]

    ranks = {"replica": replicas, "shard": max((layout.shards for layout in layouts), default=1)}
    planned = []
    cautions: dict[Scheme, str] = {}
    for scheme, stage, dealt in dealt_stages(schemes, layouts):
        members = [index for tensors in dealt for index in tensors]
        buckets = [Bucket.of(own, [trace(stage, i, layouts[i]) for i in own]) for own in dealt]
        sent = [[m for m, _ in b.rounds if m.nbytes and ranks[m.axis] > 1] for b in buckets]
        elements = sum(math.prod(layouts[index].shape) for index in members)
        planned.append(PlannedStage(stage, scheme, buckets, sent, elements, replicas))
        if replicas > 1 and (caution := _caution(members, layouts, partial(trace, stage))):
            cautions.setdefault(scheme, f"{scheme} {caution}")
    stand_ins = list(map(stand_in, schemes, layouts, dtypes))
    held = {shard: sum(state.nbytes for state in shard.held.values()) for shard in set(stand_ins)}
    return Plan(planned, sum(held[shard] for shard in stand_ins), list(cautions.values()))


def dealt_stages(
    schemes: Sequence[Scheme], layouts: Sequence[Layout]
) -> Iterator[tuple[Scheme, Stage, list[list[int]]]]:
    """Every scheme's stages, each with its tensors in buckets."""
    for scheme in dict.fromkeys(schemes):
        indices = [index for index, own in enumerate(schemes) if own is scheme or own == scheme]
        stages = scheme.stages([math.prod(layouts[index].whole) for index in indices])
        if not isinstance(stages, Sequence) or not all(isinstance(s, Stage) for s in stages):
            raise ValueError(f"{type(scheme).__name__}.stages must return a list of Stages")
        for stage in stages:
            members = indices if stage.members is None else [indices[n] for n in stage.members]
            yield scheme, stage, _deal(members, layouts, stage.dense)


def _caution(
    members: Sequence[int], layouts: Sequence[Layout], trace: Callable[[int, Layout], Trace]
) -> str | None:
    """Only the first shard is judged, since the last may be a remnant."""

    @cache
    def bytes_a_value(layout: Layout) -> float:
        sent = [m.nbytes for m in trace(large[layout], layout).messages if m.axis == "replica"]
        return sum(sent) / layout.largest_size

    least = USUAL_MATRIX.largest_size
    large = {layouts[i]: i for i in members if math.prod(layouts[i].whole) >= least}
    if not large or any(layout.shard for layout in large):
        return None
    worst = max(large, key=bytes_a_value)
    large.setdefault(USUAL_MATRIX, large[worst])
    usual, actual = bytes_a_value(USUAL_MATRIX), bytes_a_value(worst)
    if not 0 < FAR_MORE * usual < actual:
        return None
    return (
        f"compresses tensors of shape {worst.whole} {actual / usual:.0f} times less than a matrix"
        f" of {USUAL_MATRIX.whole}, as it views a shard as {worst.matrices}; reshape them, use"
        " fewer shards, or give them another scheme in a parameter group"
    )


def _deal(indices: Sequence[int], layouts: Sequence[Layout], dense: bool) -> list[list[int]]:
    """Deal tensors into buckets, alike on every rank."""
    total = sum(layouts[index].largest_size for index in indices)
    largest = LARGEST_DENSE_BUCKET if dense else LARGEST_COMPRESSED_BUCKET
    target = min(max(total // BUCKETS_WANTED + 1, SMALLEST_BUCKET), largest)
    buckets: list[list[int]] = []
    filled = target
    for index in indices:
        if filled >= target:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += layouts[index].largest_size
    return buckets


def _fuse(traces: list[Trace]) -> list[tuple[Message, list[int]]]:
    """Join the tensors' next messages wherever they are of one kind, axis and type."""
    left = {n: trace.messages[::-1] for n, trace in enumerate(traces)}
    rounds = []
    while left := {n: messages for n, messages in left.items() if messages}:
        # Between replicas first: shards differ in how many such rounds they make, and would
        # otherwise deadlock inside the node.
        first = min((own[-1] for own in left.values()), key=lambda m: m.axis == "shard")
        joined = [n for n, messages in left.items() if messages[-1][:3] == first[:3]]
        rounds.append((first._replace(nbytes=sum(left[n].pop().nbytes for n in joined)), joined))
    return rounds
