"""The optimizer of a node that trains with whichever others are there."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from detonation.backend.elastic import handover
from detonation.backend.elastic.calendar import arrivals, is_roll_call
from detonation.backend.elastic.link import Link
from detonation.backend.elastic.membership import Membership
from detonation.backend.elastic.options import Elastic
from detonation.backend.elastic.undo import Undo, states_of
from detonation.backend.facts import optimizer_facts
from detonation.backend.materialise import named_tensors
from detonation.backend.member_log import Change
from detonation.backend.optimizer import Optimizer
from detonation.backend.placement import local_part
from detonation.backend.replication import checksum
from detonation.core.engine import StepInput
from detonation.core.exchange import Timing
from detonation.core.scheme import Scheme

Value = TypeVar("Value")

PROTOCOL = "2"  # Nodes of releases that differ in this cannot train together.


class ElasticOptimizer(Optimizer):
    """To its base class, the node is the only replica. So a checkpoint is one node's own."""

    _is_elastic = True
    _membership: Membership

    def join(self, elastic: Elastic, facts: Mapping[str, str], timeout: timedelta) -> None:
        """Return once this node is a member, and holds the run's weights and state."""
        facts = {
            "the version of the protocol": PROTOCOL,
            "the number of shards": str(self._transport.shards),
            "min_replicas": str(elastic.min_replicas),
            "max_replicas": str(elastic.max_replicas),
            **{str(name): str(value) for name, value in elastic.settings.items()},
            **facts,
            **optimizer_facts(self._trained, replicated=True),
        }
        self._undo, self._names = Undo(self._engine), list(named_tensors(self._model))
        self._arrivals: dict[int, set[Timing]] = {}  # By the number of replicas.
        self._membership = Membership(elastic, facts, self._transport, timeout)
        weakref.finalize(self, self._membership.leave)
        with self._leaving_on_error():
            self._membership.gather_members(_Holdings(self), admits=True, begins=False)

    @property
    def replica_count(self) -> int:
        return self._membership.link.replicas

    @property
    def node(self) -> int:
        return self._membership.number

    @property
    def members(self) -> list[Change]:
        return list(self._membership.changes)

    def leave(self) -> None:
        self._membership.leave()

    @contextmanager
    def consensus(self) -> Iterator[None]:
        self._reshard()
        residuals = {p: s.held[s.residual] for p, s in self._shards.items() if s.residual}
        floating = [t for t in self._model_tensors() if t.is_floating_point()]
        exact = {
            local_part(t) + residuals[t] if t in residuals else local_part(t): t for t in floating
        }
        means = self._together(lambda link: handover.means(link, list(exact))) or {}
        lent = [local_part(exact[tensor]).data for tensor in means]
        own = [tensor.clone() for tensor in lent]
        try:
            for tensor, mean in zip(lent, means.values(), strict=True):
                tensor.copy_(mean)
            with super().consensus():
                yield
        finally:
            for tensor, values in zip(lent, own, strict=True):
                tensor.copy_(values)

    def replicas_agree(self) -> bool:
        agreed = self._agreed_weights()
        tensors = [agreed.get(parameter, local_part(parameter)) for parameter in self._shards]
        sums = self._together(lambda link: handover.checksums(link, tensors)) or []
        return not self._membership.node.sum(any(len(set(own or ())) != 1 for own in sums))[0]

    def state_dict(self) -> dict[str, Any]:
        """As if all other nodes had left, since none is waited for."""
        if not self._engine.launches:
            return super().state_dict()
        undo = Undo(self._engine).mark([])
        try:
            self._drive(self._engine.redo(self._transport))
            return deepcopy(super().state_dict())
        finally:
            undo()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._follows_a_live_run:
            raise ValueError(
                f"this node holds the state of a live run, at step {self.steps_taken:,}, which a"
                " saved one must not replace; load before the run's first step"
            )
        super().load_state_dict(state_dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError("an elastic optimizer cannot be copied; copy its state_dict()")

    @property
    def _follows_a_live_run(self) -> bool:
        return self._membership.has_begun

    def _advance(self, inputs: StepInput) -> None:
        membership, own = self._membership, _Holdings(self)
        if membership.has_left:
            raise RuntimeError("this node has left the run; call prepare to join it again")
        rates = hash((self.steps_taken, *inputs.rates))

        def work() -> None:
            self._drive(self._engine.step(inputs, membership.link))

        with self._leaving_on_error():
            # A node that is given the run's state drops its gradient, which was of other weights.
            while membership.gather_members(own, admits=True, begins=True):
                membership.is_new = False
                if not self._has_roll_call():
                    work()
                    return
                undo = self._undo.mark(inputs.weights) if self.replica_count > 1 else None
                if membership.attempt(own, work, undo, rates):
                    return

    def _has_roll_call(self) -> bool:
        count = self.replica_count
        if count not in self._arrivals:  # A shard without rows sends less than the others.
            each = self._membership.node.gather(arrivals(self._engine.plan(count)))
            self._arrivals[count] = set().union(*each)
        return count == 1 or is_roll_call(self._arrivals[count], self.steps_taken)

    def _together(self, work: Callable[[Link], Value]) -> Value | None:
        """None for a node whose state is new, since the others are then inside a step."""
        membership, own, results = self._membership, _Holdings(self), []
        if membership.is_new or membership.has_left:
            return None
        with self._leaving_on_error(), torch.no_grad():
            # A meeting that was called for a newcomer is left to the next step.
            is_called, membership.must_meet = membership.must_meet, False
            while membership.gather_members(own, admits=False, begins=False):
                if membership.attempt(own, lambda: results.append(work(membership.link))):
                    membership.must_meet |= is_called
                    return results[-1]
        return None

    @contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """The others must not wait for a node that has caught the error and does something else."""
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _model_tensors(self) -> list[Tensor]:
        """Those that the model had at first, since members must list the same."""
        now = named_tensors(self._model)
        return [now.get(name, torch.empty(0)) for name in self._names]

    def _wait_pending(self) -> None:
        pass

    def _rebuild(self, trained: list[tuple[Tensor, Scheme]]) -> None:
        if self._trained:
            raise ValueError(
                "in an elastic run, parameters cannot be frozen, thawed, added or given another"
                " scheme after prepare, since a newcomer could not follow"
            )
        super()._rebuild(trained)


class _Holdings:
    def __init__(self, opt: ElasticOptimizer) -> None:
        self._opt, self._engine = opt, opt._engine

    @property
    def step(self) -> int:
        return self._engine.steps_taken

    @step.setter
    def step(self, step: int) -> None:
        self._engine.steps_taken = step

    @property
    def name(self) -> str:
        return self._opt._run_name

    @name.setter
    def name(self, name: str) -> None:
        self._opt._run_name = name

    def mark(self) -> Callable[[], None]:
        self._opt._undo = Undo(self._engine)  # Frees the steps' copy, so that there is only one.
        return Undo(self._engine).mark(self._weights())

    def checksum(self) -> int:
        """Of what must be alike on nodes that go on together without any download."""
        opt = self._opt
        apart = {p for p, scheme in opt._trained if self.step and scheme.weights_are != "equal"}
        weights = [local_part(p) for p in opt._model.parameters() if p not in apart]
        agreed = [s.held[n] for s in self._engine.shards for n in s.held if s.declared[n].agreed]
        return hash(tuple(int(checksum(tensor)) for tensor in [*weights, *agreed]))

    def redo(self, link: Link) -> None:
        self._opt._drive(self._engine.redo(link))

    def hand_over(self, link: Link, holders: list[int]) -> None:
        with torch.no_grad():
            handover.hand_over(link, [*self._weights(), *states_of(self._engine)], holders)
        if link.replica not in holders:
            self._engine.forget()
            for parameter, shard in self._opt._shards.items():
                shard.join(local_part(parameter))

    def _weights(self) -> list[Tensor]:
        return [local_part(tensor).data for tensor in self._opt._model_tensors()]
