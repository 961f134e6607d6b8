"""Work that all members finish or none does, and the change of members when one is lost.

Each piece of work ends in a roll call, at which a node says that it has finished. One that hears
all the others goes on. So if any survivor has gone on, all have finished, and they keep their work;
and if none has, all still hold what they need to take it back, and do it again without the lost.
"""

import logging
import time
import zlib
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from detonation.backend.elastic.cards import NO_STATE, Roster
from detonation.backend.elastic.gate import Gate, Wait
from detonation.backend.elastic.handover import tell
from detonation.backend.elastic.link import Link
from detonation.backend.elastic.node import Node
from detonation.backend.elastic.options import Elastic
from detonation.backend.elastic.pulse import Pulse
from detonation.backend.elastic.rendezvous import NETWORK_ERRORS, Line, meet
from detonation.backend.member_log import Change, write_log
from detonation.backend.transport import GroupTransport

Value = TypeVar("Value")
Undoing = Callable[[], None]

_LOOK_SECONDS = 0.1
_MISSED, _PASSED, _CALLED, _OUT_OF_STEP = range(4)  # How a roll call ends for a node.
_say = logging.getLogger("detonation").warning


class Holdings(Protocol):
    """This rank's part of the run."""

    step: int
    name: str  # The run's, by which its checkpoints are known.

    def mark(self) -> Undoing: ...

    def checksum(self) -> int: ...

    def redo(self, link: Link) -> None: ...

    def hand_over(self, link: Link, holders: list[int]) -> None: ...


class Membership:
    def __init__(
        self, elastic: Elastic, facts: Mapping[str, str], inside: GroupTransport, timeout: timedelta
    ) -> None:
        self.elastic, self._inside, self._timeout = elastic, inside, timeout
        self.node = node = Node(timeout)
        self.link = self._control = Link(0, 1, inside)
        self.changes: list[Change] = []
        self.has_begun = False  # Whether the run has been asked for a step.
        self.is_new = True  # Whether this node has been asked for none since it took the state.
        self.must_meet, self.has_left = True, False
        self._passed, self._line = NO_STATE, Line(elastic)
        self._line.open_early()
        if node.is_leader:
            meet(dist.HashStore(), "rehearsal", "{}", 1, 5)  # A first meeting is slow to load.
            self._pulse = Pulse(elastic, facts, node.is_whole, lambda lost: node.cut(_name(lost)))
            self._gate = Gate(self._pulse, self._line, timeout.total_seconds())
        self._id = node.ask_leader(lambda: self._pulse.card.id)

    @property
    def number(self) -> int:
        return self._roster.nodes[self._id]

    def gather_members(self, own: Holdings, admits: bool, begins: bool) -> bool:
        """Meet if need be, until there are links that work. False if the node's state is new."""
        while True:
            if begins and not self.has_begun and not self.must_meet:
                self._begin(own)
            is_short = admits and self.link.replicas < self.elastic.min_replicas
            if not self.must_meet and not is_short:
                return True
            roster = self._next_roster(own, admits)
            newcomers = [id for id in roster.nodes if id not in roster.holders]
            if self._welcome(own, roster, begins):
                if self._id in newcomers:
                    return False
            elif self.node.is_leader:
                self._gate.put_off(newcomers)

    def attempt(
        self, own: Holdings, work: Callable[[], object], undo: Undoing | None = None, rates: int = 0
    ) -> bool:
        """Do `work` over `link`. If this is False, it has been taken back, and all must meet."""
        node, outcome = self.node, _MISSED
        try:
            answer = self._control.roll_call(2)
            work()
            if self.link.replicas == 1:  # Alone, it has finished whatever has become of the run.
                is_called = not node.is_linked or (node.is_leader and self._gate.someone_knocks())
                outcome = _CALLED if node.sum(is_called)[0] else _PASSED
            elif not node.sum(not node.is_linked)[0]:
                if node.is_leader:
                    outcome = self._outcome(answer([rates, self._gate.someone_knocks()]).tolist())
                (outcome,) = node.sum(outcome)
                if outcome == _MISSED:
                    outcome = self._outcome_elsewhere()
        finally:
            if outcome not in (_PASSED, _CALLED):
                node.cut()
                if undo:
                    undo()
        self.must_meet = outcome != _PASSED
        if outcome == _OUT_OF_STEP:
            raise ValueError(
                f"at step {own.step:,} this node's learning rates or weight decays are not those of"
                " the run; set them from opt.steps_taken, which jumps when a node joins or returns"
            )
        self._passed += outcome != _MISSED
        self._post(passed=self._passed, called=outcome == _CALLED, step=own.step)
        return outcome != _MISSED

    def leave(self) -> None:
        if not self.has_left:
            self.has_left = True
            if self.node.is_leader:
                self._pulse.stop()
            self.node.stop()

    def _begin(self, own: Holdings) -> None:
        """Since they met, the founders may have loaded checkpoints, and not the same ones."""
        standing = torch.tensor([own.step, self._checksum(own), zlib.crc32(own.name.encode())])
        rows = []
        if self.attempt(own, lambda: rows.append(self.link.gather(standing))):
            if (rows[0] == standing).all():
                self.has_begun, self.changes = True, []
                self._record(Change.of(own.step, list(self._roster.nodes.values())))
            else:
                self.must_meet = True

    def _checksum(self, own: Holdings) -> int:
        return hash(tuple(self.node.gather(own.checksum())))

    def _outcome(self, rows: list[list[int]]) -> int:
        if not self._control.is_intact:
            return _MISSED
        rates, knocks = zip(*rows, strict=True)
        if len(set(rates)) > 1:
            senior = self._roster.replica(self._roster.holders[0])
            return _MISSED if rates[self._control.replica] == rates[senior] else _OUT_OF_STEP
        return _CALLED if any(knocks) else _PASSED

    def _outcome_elsewhere(self) -> int:
        self.node.cut()
        self._post(finished=self._passed + 1)
        witness = self._wait_for(lambda: self._gate.witness())
        return _MISSED if witness is None else _CALLED if witness.called else _PASSED

    def _next_roster(self, own: Holdings, admits: bool) -> Roster:
        weights = None if self.has_begun else self._checksum(own)
        self._post(step=own.step, weights=weights)
        self.node.use("", [])
        # One that has been dropped can only come back as a newcomer.
        roster = self._roster = self._wait_for(lambda: self._gate.next_roster(admits))
        if not roster.number:
            self._passed = 0
        elif self._id not in roster.holders:
            self._passed = NO_STATE
        self._post(passed=self._passed)
        if self.node.is_leader:
            self._pulse.roster = roster
        return roster

    def _welcome(self, own: Holdings, roster: Roster, begins: bool) -> bool:
        among_holders, was = self._connect(roster), self._passed
        holders = [roster.replica(id) for id in roster.holders]
        news: dict[str, Any] = {"step": own.step, "name": own.name, "changes": self.changes}
        news |= {"passed": was, "has_begun": self.has_begun, "begins": begins}
        back, name = own.mark(), own.name

        def work() -> None:
            if among_holders:
                own.redo(among_holders)
            news.update(tell(self.link, news, holders[0]))
            own.step, own.name, self._passed = news["step"], news["name"], news["passed"]
            if len(holders) < len(roster.nodes):
                own.hand_over(self.link, holders)

        def undo() -> None:
            back()
            own.name, self._passed = name, was

        if not self.attempt(own, work, undo):
            return False
        joined = [roster.nodes[id] for id in roster.nodes if id not in roster.holders]
        goes_on = roster.number > 0 and news["has_begun"]
        has_past = goes_on and own.step > 0  # Until the first step, all who come are founders.
        self.changes = [Change.of(*change) for change in news["changes"] if has_past]
        self._record(Change.of(own.step, list(roster.nodes.values()), joined if has_past else ()))
        self.has_begun, self.must_meet = goes_on or (roster.number > 0 and news["begins"]), False
        self.is_new |= self._id not in roster.holders
        return True

    def _connect(self, roster: Roster) -> Link | None:
        """Link this rank to its peers. The link that is returned leaves out the newcomers."""

        def link(among: list[str]) -> Link:
            return Link(roster.replica(self._id, among), len(among), self._inside)

        everybody, holders, name = list(roster.nodes), roster.holders, _name(roster)
        self.link = link(everybody)
        # Roll calls have connections of their own, or they would queue behind a delayed exchange.
        self._control = link(everybody) if self.node.is_leader else Link(0, 1, self._inside)
        links = {"all": self.link, "control": self._control}
        if self._id in holders and len(holders) < len(everybody):
            links["holders"] = link(holders)
        self.node.use(name, [])
        patience = self.node.ask_leader(lambda: self._gate.patience(len(everybody)))
        try:
            for purpose, own in links.items():
                if own.replicas > 1 and all(other.is_intact for other in links.values()):
                    store = self._line.store(patience)
                    place = dist.PrefixStore(f"{name}/{purpose}/{self.node.rank}", store)
                    own.connect(place, self._line.here, patience, self._timeout)
        except NETWORK_ERRORS:
            self.link.cut()
        self.node.use(name, list(links.values()))
        if not self.node.is_linked:
            self.node.cut()
        return links.get("holders", self.link) if self._id in holders else None

    def _wait_for(self, question: Callable[[], Value | Wait]) -> Value:
        started, said = time.monotonic(), ""
        self.node.ask_leader(lambda: self._gate.enter())

        def ask() -> Value | Wait:
            time.sleep(_LOOK_SECONDS)
            answer, limit = question(), self._timeout.total_seconds()
            if isinstance(answer, Wait) and time.monotonic() - started > limit:
                reason = answer.reason or "the members have not met"
                raise TimeoutError(f"gave up after {limit:g} seconds: {reason}")
            return answer

        while isinstance(answer := self.node.ask_leader(ask), Wait):
            self._line.open_early()
            if answer.reason not in ("", said):
                if self.node.is_leader:
                    _say("Waiting: %s.", answer.reason)
                if not said and self.has_begun and self.elastic.on_wait:
                    self.elastic.on_wait()
                said = answer.reason
        return answer

    def _post(self, **changes: object) -> None:
        """Any news means that this node has stopped waiting."""
        if self.node.is_leader:
            self._pulse.post(**{"waits_after": None, "finished": None} | changes)

    def _record(self, change: Change) -> None:
        before, self.changes = self.changes[-1:], [*self.changes, change]
        if not self.node.is_leader:
            return
        if self.elastic.log_file:
            write_log(self.elastic.log_file, self.changes)
        for last in before:
            left = sorted(set(last.nodes) - (set(change.nodes) - set(change.joined)))
            news = [f"node {n} left" for n in left] + [f"node {n} joined" for n in change.joined]
            if news:
                _say(
                    "At step %d %s; this is node %d of %s.",
                    *(change.step, " and ".join(news), self.number, list(change.nodes)),
                )


def _name(roster: Roster) -> str:
    return f"{roster.run}/{roster.number}"
