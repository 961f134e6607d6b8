"""Defines the optimizer of a node that trains with whichever others are there."""

import weakref
from collections.abc import Callable, Mapping
from copy import deepcopy
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch

from detonation.backend.assignment import Trained
from detonation.backend.elastic.bucket.membership import BucketMembership
from detonation.backend.elastic.heartbeat import log_warning
from detonation.backend.elastic.membership import Membership
from detonation.backend.elastic.options import Elastic
from detonation.backend.elastic.rank_state import RankState
from detonation.backend.elastic.vote_schedule import arrivals, has_vote
from detonation.backend.facts import optimizer_facts
from detonation.backend.hazards import is_power_of_ten
from detonation.backend.member_log import Change
from detonation.backend.optimizer import Optimizer
from detonation.backend.replication import Peers
from detonation.core.engine import StepInput, Transport
from detonation.core.exchange import Timing

Value = TypeVar("Value")

PROTOCOL = "3"  # Nodes of releases that differ in this cannot train together.
_RESTORED = "This node's weights were changed after it had joined, so it takes the run's again."


class ElasticOptimizer(Optimizer):
    """An ElasticOptimizer takes its steps through a `Membership`, which repeats those that fail.

    To its base class, the node is the only replica. So a checkpoint is that of one node alone.
    """

    _is_elastic = True

    def join(self, elastic: Elastic, facts: Mapping[str, str], timeout: timedelta) -> None:
        """Return once this node is a member, and holds the run's weights and state."""
        facts = {
            "the version of the protocol": PROTOCOL,
            "the number of shards": str(self._transport.shards),
            "min_replicas": str(elastic.min_replicas),
            "max_replicas": str(elastic.max_replicas),
            **{str(name): str(value) for name, value in elastic.settings.items()},
            **facts,
            **optimizer_facts(self._runner.trained, replicated=True),
        }
        if ignoring := [scheme for _, scheme in self._runner.trained if not scheme.takes_shares]:
            facts[f"the share, which {ignoring[0]} would ignore,"] = f"{self._share:g}"
        self._arrivals: dict[int, set[Timing]] = {}  # By the number of replicas.
        self._rank_state, self._lock_timeout = RankState(self), elastic.timeout
        kind = BucketMembership if elastic.is_bucket else Membership
        self._membership: Membership = kind(elastic, facts, self._share, self._transport, timeout)
        weakref.finalize(self, self._membership.leave)
        with self._runner.stopwatch.during("other_seconds"), self._membership.leaving_on_error():
            self._membership.join(self._rank_state)

    @property
    def node(self) -> int:
        return self._membership.number

    @property
    def members(self) -> list[Change]:
        return list(self._membership.changes)

    def leave(self) -> None:
        self._membership.leave()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state as if all other nodes had left, since none is waited for."""
        if not self._engine.redo_points:
            return super().state_dict()
        undo = self._rank_state.snapshot([], [])
        try:
            self._runner.wait_for(self._engine.redo(self._transport))
            return deepcopy(super().state_dict())
        finally:
            undo()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_in_live_run:
            raise ValueError(
                f"this node holds the state of a live run, at step {self.steps_taken:,}, which a"
                " saved one must not replace; load before the run's first step"
            )
        super().load_state_dict(state_dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError("an elastic optimizer cannot be copied; copy its state_dict()")

    @property
    def _link(self) -> Transport:
        return self._membership.link

    @property
    def _is_in_live_run(self) -> bool:
        return self._membership.has_begun

    @property
    def _has_just_resumed(self) -> bool:
        return self._membership.has_just_resumed

    def _may_have_reached(self, step: int) -> bool:
        """Return whether another member can have reached this step by now.

        Other members cannot have passed the next vote, but may have taken the steps to it.
        """
        if self._has_just_resumed:  # No member was left to take them.
            return step <= self.steps_taken
        return not any(map(self._has_vote, range(self.steps_taken, step)))

    def _require_usable(self, action: str) -> None:
        super()._require_usable(action)
        if action != "step" and self._rank_state.restore_received(is_last_time=False):
            log_warning(_RESTORED)

    def _step_engine(self, inputs: StepInput) -> None:
        membership, rank_state, node = self._membership, self._rank_state, self._membership.node
        if membership.has_left:
            raise RuntimeError("this node has left the run; call prepare to join it again")
        # A node that is given the run's state drops its gradient, which was of other weights.
        if membership.is_new and any(node.gather(rank_state.restore_received(is_last_time=True))):
            if node.is_leader:
                log_warning(_RESTORED)
            return

        @self._runner.stopwatch.during("optimizer_seconds")
        def work() -> int | None:
            rank_state.begin_stepping(membership.elastic.state, self.node)
            membership.is_new = False
            rates, votes = hash((self.steps_taken, *inputs.rates)), self._has_vote(self.steps_taken)
            if votes and self.replica_count > 1:
                membership.undo_with(rank_state.snapshot_step(inputs.weights))
            membership.before_step(rank_state, inputs)
            self._runner.wait_for(self._engine.step(inputs, membership.link))
            if votes and is_power_of_ten(membership.commits + 1):
                self._warn_if_diverged(membership.link.peers)
            # This is the vote's digest, by which members find out that their rates differ.
            return rates if votes else None

        if membership.is_settled and not self._has_vote(self.steps_taken):
            with membership.leaving_on_error():
                work()
        else:
            # The wait is for votes, and for members to meet.
            with self._runner.stopwatch.during("wait_seconds"):
                membership.run_until_committed("step", rank_state, work)

    def _has_vote(self, step: int) -> bool:
        count = self.replica_count
        if count not in self._arrivals:  # A shard without rows sends less than the others.
            by_rank = self._membership.node.gather(list(arrivals(self._engine.plan(self._link))))
            self._arrivals[count] = {Timing(*timing) for timings in by_rank for timing in timings}
        return count == 1 or has_vote(self._arrivals[count], step)

    def _with_replicas(self, work: Callable[[Peers], Value]) -> Value | None:
        """Do `work` with the other members, and repeat it if one of them is lost.

        A node whose state is new gets None, since the others are then inside a step.
        """
        membership, results = self._membership, []

        def attempt() -> int:
            results.append(work(membership.link.peers))
            return 0

        if not membership.is_new and not membership.has_left:
            with torch.no_grad():
                membership.run_until_committed("other", self._rank_state, attempt)
        return None if membership.is_new or not results else results[-1]

    def _wait_pending(self) -> None:
        """Wait for nothing, since the other members may be gone."""

    def _rebuild(self, trained: Trained) -> None:
        if self._runner.trained:
            raise ValueError(
                "in an elastic run, parameters cannot be frozen, thawed, added or given another"
                " scheme after prepare, since a newcomer could not follow"
            )
        super()._rebuild(trained)
