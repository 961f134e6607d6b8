"""Brings a node up to date from a bucket, while the members train on.

It loads a member's stored state, and then takes each later step with no gradient, on the messages
that the members received. That gives it the bits of all that they keep equal. What each member
keeps for itself, such as inner moments, stays as it was stored.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from detonation.backend.elastic.bucket.journal import Journal, Stored
from detonation.backend.elastic.bucket.link import BucketLink
from detonation.backend.elastic.node import Node
from detonation.backend.elastic.rank_state import RankState
from detonation.backend.elastic.records import Quorum
from detonation.backend.placement import local_part
from detonation.core.engine import StepInput
from detonation.core.newcomer import local_states, start_from_agreed_copy
from detonation.core.plan import PlannedStage


class Replayer:
    """A Replayer loads a stored state, and replays the journal's later entries on it.

    All ranks of the node make the same calls. A call returns False if the bucket lacks something
    that it needs, which has then been tidied away or damaged.
    """

    def __init__(self, journal: Journal, rank_state: RankState, node: Node, timeout: float) -> None:
        self._journal, self._rank_state = journal, rank_state
        self._runner, self._node, self._timeout = rank_state.runner, node, timeout
        self.position = -1  # Of the last entry that it has followed.
        self.source = (0, 0)  # The node whose state was stored, and at which step.
        self.state: Any = None  # The user's.

    def load(self, stored: Stored) -> bool:
        """Overwrite this rank's weights and states with a stored state."""
        rank_state, engine = self._rank_state, self._runner.engine
        contents = self._journal.read_state(stored, rank_state.frozen())
        entry = self._journal.entry(stored.position)
        if not all(self._node.gather(bool(contents and entry))):
            return False
        assert contents and entry
        tensors, (rank_state.opt._run_name, node) = contents
        engine.abandon_pending()
        for name, held in (rank_state.weights() | rank_state.states()).items():
            held.copy_(tensors.get(name, held))
        self._per_replica_states = [
            (shard, name, tensors[f"{shard.index} {name}"])
            for shard in engine.shards
            for name in local_states(shard)
        ]
        engine.steps_taken, self.source = entry.step, (node, entry.step)
        self.position, self.state = stored.position, json.loads(entry.state)
        self._link = self._link_in(entry.quorum, "all", list(entry.quorum.members))
        return True

    def follow(self) -> bool:
        """Replay all the entries that there are."""
        while True:
            entry = self._journal.entry(self.position + 1)
            if not all(self._node.gather(entry is not None)):
                # This is the end, unless the last entry is gone too and both have been tidied away.
                return all(self._node.gather(self._journal.entry(self.position) is not None))
            assert entry is not None
            if not self.reach(entry.step, entry.rates):
                return False
            if entry.rates is None:
                self._link = self._link_in(entry.quorum, "all", list(entry.quorum.members))
                if not self.redo(entry.quorum, entry.is_resumed):
                    return False
            self.position, self.state = self.position + 1, json.loads(entry.state)

    @torch.no_grad()
    def reach(self, step: int, rates: Sequence[Sequence[float]] | None = None) -> bool:
        """Take the steps before this one. `rates` are those of the last."""
        engine, weights = self._runner.engine, self._runner.weights()
        traffic = replace(engine.traffic)
        # Weights that are a replica's own must not move along a stale momentum.
        moving = [
            (rate[0], rate[1]) if scheme.weights_are == "equal" else (0.0, 0.0)
            for scheme, rate in zip(engine.schemes, rates or [[0, 0]] * len(weights), strict=True)
        ]
        while engine.steps_taken < step:
            if engine.local_work(self._link, _changes_nothing_shared) is None:
                inputs = StepInput(weights, [None] * len(weights), moving)
                self._runner.wait_for(engine.step(inputs, self._link))
            else:
                engine.steps_taken += 1
        engine.traffic = traffic
        return all(self._node.gather(self._link.is_intact and engine.steps_taken == step))

    def redo(self, quorum: Quorum, is_resumed: bool) -> bool:
        """Replay the exchanges that were in flight when this quorum began, as its holders redid."""
        if is_resumed:
            self._runner.engine.abandon_pending()
        link = self._link_in(quorum, "holders", quorum.holders)
        self._rank_state.redo(link)
        return all(self._node.gather(link.is_intact))

    @torch.no_grad()
    def finish(self) -> None:
        """Undo what steps without gradients have done to the states that are a member's own."""
        for shard, name, stored in self._per_replica_states:
            shard.held[name].copy_(stored)
        for parameter, shard in self._runner.shards.items():
            start_from_agreed_copy(shard, local_part(parameter).data)

    def _link_in(self, quorum: Quorum, name: str, among: list[str]) -> BucketLink:
        ids, inside = quorum.in_order(among), self._runner.transport
        return BucketLink(self._journal.bucket, quorum, name, ids, ids[0], inside, self._timeout)


def _changes_nothing_shared(stage: PlannedStage) -> bool:
    """Return whether a stage is a local step, which a replay can skip."""
    sends = any(m.axis == "replica" for bucket in stage.buckets for m in bucket.messages)
    return stage.timing.period == 1 and stage.scheme.weights_are != "equal" and not sends
