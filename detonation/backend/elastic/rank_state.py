"""Copies one rank's weights and states so that work can be undone, and hands them to newcomers."""

import json
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detonation.backend.elastic.link import Link
from detonation.backend.elastic.options import check_state
from detonation.backend.elastic.records import Quorum, parse
from detonation.backend.generators import fork_generators
from detonation.backend.materialise import named_tensors
from detonation.backend.member_log import Change, Source
from detonation.backend.optimizer import Optimizer
from detonation.backend.placement import local_part
from detonation.backend.replication import checksum, in_buckets
from detonation.backend.runner import EngineRunner
from detonation.core.layout import working_dtype
from detonation.core.newcomer import agreed_copy, local_states, start_from_agreed_copy
from detonation.core.shard import HOST
from detonation.core.shares import relative_shares

Undo = Callable[[], None]


class Handover(NamedTuple):
    """A Handover is what a newcomer is told, beside the tensors."""

    name: str  # The run's, by which its checkpoints are known.
    changes: list[Change]
    state: dict[str, Any] | None  # The user's.
    sources: Sequence[Source]  # Each newcomer's, if they have caught up from a bucket.


class RankState:
    """A RankState gives the protocol access to one rank's weights and optimizer state.

    It keeps one spare copy of them, and uses that memory again at every step.
    """

    def __init__(self, opt: Optimizer) -> None:
        # Weak, so that a dropped optimizer leaves at once, even if its model refers to it.
        self.opt: Optimizer = weakref.proxy(opt)
        self.runner: EngineRunner = weakref.proxy(opt._runner)
        self._joined: tuple[int, Any] | None = None  # A newcomer's step, and the user's state.
        self._step_copies: list[Tensor] = []
        # The checksum of the weights that a newcomer was given, and a way back to them.
        self._received: tuple[int, Undo] | None = None

    def snapshot(self, weights: Sequence[Tensor], copies: list[Tensor]) -> Undo:
        """Return a function that puts the engine and these weights back as they are now.

        It uses the memory of `copies`, or fills that list if it is empty.
        """
        opt, name, go_back = self.opt, self.opt._run_name, self.runner.engine.snapshot()

        def live() -> list[Tensor]:  # A first step replaces the states by views of its bundles'.
            shards = self.runner.engine.shards
            return [*weights, *(held for shard in shards for held in shard.held.values())]

        if copies:
            torch._foreach_copy_(copies, live())
        else:
            copies += [t.to(HOST, copy=True) if self.runner.offload else t.clone() for t in live()]

        def undo() -> None:
            if copies:
                torch._foreach_copy_(live(), copies)
            go_back()
            opt._run_name = name

        return undo

    def snapshot_step(self, weights: Sequence[Tensor]) -> Undo:
        """Take a snapshot before a step, into the memory that the last step used."""
        return self.snapshot(weights, self._step_copies)

    def snapshot_all(self) -> Undo:
        """Take a snapshot that includes frozen weights and buffers, as a hand-over changes them."""
        self._step_copies = []  # So that there is only one copy.
        return self.snapshot(list(self.weights().values()), [])

    def checksum(self) -> int:
        """Return a checksum of the step, the run's name, and all that replicas keep equal.

        Founders whose checksums are equal can go on together without any download.
        """
        runner, step, name = self.runner, self.opt.steps_taken, self.opt._run_name
        apart = {p for p, scheme in runner.trained if step and scheme.weights_are != "equal"}
        weights = [local_part(p) for p in runner.model.parameters() if p not in apart]
        agreed = [s.held[n] for s in runner.engine.shards for n in s.held if s.declared[n].agreed]
        return hash((step, zlib.crc32(name.encode()), _checksum([*weights, *agreed])))

    def redo(self, link: Link) -> None:
        """Do the exchanges that are in flight again, over another link."""
        self.runner.wait_for(self.runner.engine.redo(link))

    def hand_over(
        self, link: Link, quorum: Quorum, log: list[Change], state: Any, sources: Sequence[Source]
    ) -> Handover:
        """Give all other members the holders' state. Every member calls this.

        Newcomers with `sources` have caught up from a bucket, and are given only what they still
        lack.
        """
        holders = [quorum.in_order(quorum.members).index(id) for id in quorum.holders]
        opt, newcomers = self.opt, [peer for peer in range(link.replicas) if peer not in holders]
        text = ""
        if newcomers and link.replica == holders[0] and state is not None:
            try:
                text = check_state(state)
            except ValueError as error:  # It is the newcomer that must not go on.
                text = json.dumps(str(error))
        message = link.broadcast_json([opt._run_name, json.dumps(log), text], holders[0])
        name, changes, text = parse(list[str], message)
        if isinstance(state := json.loads(text or "null"), str) and link.replica in newcomers:
            raise ValueError(f"a member cannot hand over its state: {state}")
        opt._run_name, self.runner.engine.steps_taken = name, quorum.step
        if newcomers:
            with torch.no_grad():
                tensors = self._common_tensors() if sources else self.weights() | self.states()
                _pass_tensors(link, tensors, holders, newcomers)
        if link.replica in newcomers:
            self.runner.engine.abandon_pending()
            for parameter, shard in self.runner.shards.items():
                if sources:
                    start_from_agreed_copy(shard, local_part(parameter).data)
                shard.join(local_part(parameter))
        return Handover(
            name, [Change.of(*change) for change in json.loads(changes)], state, sources
        )

    def finish_join(self, received: Any, state: dict[str, Any] | None, has_begun: bool) -> None:
        """Give a newcomer the user's state, and keep a copy of a live run's weights."""
        _replace(state, received)
        self._joined = (self.opt.steps_taken, received) if self.opt.steps_taken else None
        self._received = (self._weights_checksum(), self.snapshot_all()) if has_begun else None

    def begin_stepping(self, state: dict[str, Any] | None, node: int) -> None:
        """Set a newcomer's generators apart from the others', before its first step.

        The user's loop may have advanced its `state` since the hand-over without taking a step, so
        that is set again.
        """
        opt, joined, self._joined = self.opt, self._joined, None
        if joined and joined[0] == opt.steps_taken:
            fork_generators(opt.device, node, self.runner.transport.shard, opt.steps_taken)
            _replace(state, joined[1])

    def restore_received(self, is_last_time: bool) -> bool:
        """Put the run's weights back if a newcomer has loaded others, and return whether it has."""
        if self._received is None:
            return False
        expected, undo = self._received
        if is_last_time:
            self._received = None
        if is_changed := self._weights_checksum() != expected:
            undo()
        return is_changed

    def weights(self) -> dict[str, Tensor]:
        return {name: local_part(t).data for name, t in named_tensors(self.runner.model).items()}

    def frozen(self) -> dict[str, Tensor]:
        named = self.runner.model.named_parameters()
        return {name: local_part(p).data for name, p in named if not p.requires_grad}

    def states(self) -> dict[str, Tensor]:
        shards = self.runner.engine.shards
        return {f"{s.index} {name}": held for s in shards for name, held in s.held.items()}

    def _common_tensors(self) -> dict[str, Tensor]:
        """Return all tensors but per-replica states, and weights that have an agreed copy."""
        names = {tensor: name for name, tensor in named_tensors(self.runner.model).items()}
        left_out = set()
        for parameter, shard in self.runner.shards.items():
            left_out |= {f"{shard.index} {name}" for name in local_states(shard)}
            if agreed_copy(shard):
                left_out |= {names[parameter], f"{shard.index} {shard.residual}"}
        return {n: t for n, t in (self.weights() | self.states()).items() if n not in left_out}

    def _weights_checksum(self) -> int:
        return _checksum([local_part(parameter) for parameter in self.runner.model.parameters()])


def _replace(state: dict[str, Any] | None, contents: dict[str, Any] | None) -> None:
    """Replace the contents of the user's dict in place, since the user's loop holds it."""
    if state is not None and contents is not None:
        state.clear()
        state.update(deepcopy(contents))


def _checksum(tensors: Sequence[Tensor]) -> int:
    return hash(tuple(int(checksum(tensor)) for tensor in tensors))


def _pass_tensors(
    link: Link, tensors: Mapping[str, Tensor], holders: list[int], newcomers: list[int]
) -> None:
    """Give the newcomers the holders' weighted mean, which is exact where the holders agree."""
    copied: list[Tensor] = []
    averaged: list[Tensor] = []
    for name, sums in link.peers.differing(tensors).items():
        is_agreed = len({sums[holder] for holder in holders}) == 1
        is_copied = is_agreed or not tensors[name].is_floating_point()
        (copied if is_copied else averaged).append(tensors[name])
    in_buckets(copied, HOST, lambda flat: link.send_to(flat, holders[0], newcomers))
    shares = relative_shares([link.shares[holder] for holder in holders])

    def average(flat: Tensor) -> None:
        term = flat.to(working_dtype(flat.dtype), copy=True)
        if link.replica in holders:
            link.peers.sum(term.div_(len(holders) / shares[holders.index(link.replica)]))
        else:
            flat.copy_(link.peers.sum(term.zero_()))

    in_buckets(averaged, HOST, average)
