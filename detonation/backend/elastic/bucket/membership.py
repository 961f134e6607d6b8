"""Keeps a node in a run that meets in a bucket."""

import warnings
from collections.abc import Callable
from contextlib import suppress

from detonation.backend.elastic.bucket.journal import Entry, Journal, Stored
from detonation.backend.elastic.bucket.link import BucketLink
from detonation.backend.elastic.bucket.replay import Replayer
from detonation.backend.elastic.bucket.statuses import BucketStatuses
from detonation.backend.elastic.bucket.store import Bucket
from detonation.backend.elastic.bucket.uploader import StateUploader
from detonation.backend.elastic.heartbeat import StatusStore
from detonation.backend.elastic.link import GlooLink, Link
from detonation.backend.elastic.membership import Membership, first_difference
from detonation.backend.elastic.options import check_state
from detonation.backend.elastic.protocol import Purpose
from detonation.backend.elastic.quorum import BEAT_SECONDS, Limits
from detonation.backend.elastic.rank_state import Handover, RankState
from detonation.backend.elastic.records import Quorum
from detonation.backend.elastic.vote_schedule import LONGEST_SILENCE
from detonation.backend.member_log import Change, keep_log
from detonation.core.engine import StepInput
from detonation.core.gradients import not_finite

REQUESTS_IN_TURN = 5  # A message and a ballot, each up and down, and the journal's entry.
_SLOWEST_BEAT = 2.0  # Seconds.


class _Behind(Exception):
    """The run has gone on without this node."""


class BucketMembership(Membership):
    """A BucketMembership uses a bucket in place of both the rendezvous and gloo.

    Members write each commit into a journal, which a node follows before it asks to join.
    """

    link: BucketLink
    _uploader: StateUploader | None = None
    _rates: list[list[float]] | None = None  # Of the step that awaits its commit, if one does.
    _is_resumed = False  # Whether the present quorum began from the bucket, with no member left.

    def join(self, rank_state: RankState) -> None:
        address, limit = self.elastic.address, self._timeout.total_seconds()
        quick = Bucket(address, self.elastic.timeout, retry_seconds=self.elastic.timeout)
        request_seconds = quick.check()
        if (run_facts := quick.put_if_absent("run", self._facts)) != self._facts:
            fault = first_difference(run_facts, self._facts)
            raise ValueError(
                f"{address} holds another run, so choose another prefix: {fault}. A checkpoint"
                " can carry the weights over to it"
            )
        self._warn_if_every_step(rank_state, request_seconds)
        self._bucket = Bucket(address, self.elastic.timeout, retry_seconds=limit)
        self._journal = Journal(self._bucket, self._inside.shard, self._inside.shards)
        self._uploader = StateUploader(self._journal, self.node)
        self._catch_up(rank_state)
        super().join(rank_state)

    @property
    def has_just_resumed(self) -> bool:
        return self._is_resumed and self.is_new

    def before_step(self, rank_state: RankState, inputs: StepInput) -> None:
        """Note the step's rates for the journal, and refuse to send values that are not finite."""
        self._rates, engine = [list(rate) for rate in inputs.rates], rank_state.runner.engine
        # A coded message cannot be looked into, so what it is made from is checked instead.
        if engine.plan(self.link).payload_bytes_at(engine.steps_taken):
            states = [held for shard in engine.shards for held in shard.held.values()]
            on_host = [state for state in states if state.is_cpu]  # Such as offloaded ones.
            on_device = [*inputs.weights, *(state for state in states if not state.is_cpu)]
            if not_finite(on_host) or not_finite(on_device):
                raise FloatingPointError(
                    f"at step {engine.steps_taken:,} node {self.number} holds values that are not"
                    " finite, and leaves so as not to send them; start it again to catch up"
                )

    def leave(self) -> None:
        had_left = self.has_left
        super().leave()
        if self._uploader and not had_left:
            self._uploader.finish(self.elastic.timeout)

    def _limits(self) -> Limits:
        """Return slower limits than those for a rendezvous.

        Requests cost money, and no closed connection tells of a death before the time-out.
        """
        timeout = self.elastic.timeout
        beat = min(max(timeout / 15, BEAT_SECONDS), _SLOWEST_BEAT)
        usual = super()._limits()
        return usual._replace(is_durable=True, beat=beat, dead=timeout, founding=max(2, 3 * beat))

    def _statuses(self) -> StatusStore:
        return BucketStatuses(Bucket(self.elastic.address, self.elastic.timeout, retry_seconds=0))

    def _follow_actions(
        self, purpose: Purpose, rank_state: RankState, work: Callable[[], int | None]
    ) -> None:
        """Carry out the actions. If the run has gone on meanwhile, catch up and join it again."""
        while True:
            try:
                self._rates = None
                return super()._follow_actions(purpose, rank_state, work)
            except _Behind:
                self._stop()
                self.node.use("", [])
                self._roll_back()
            self._log("The run has gone on without this node, which catches up from the bucket.")
            self._catch_up(rank_state)
            self._start()
            purpose = "join"

    def _catch_up(self, rank_state: RankState) -> None:
        """Bring the node to the run's state as of `_position`, if any has been stored."""
        self._replayer: Replayer | None = None
        self.changes, self.is_new, self.is_settled = [], True, False
        # A state may be tidied away as it is read. If the last is damaged, the one before serves.
        for age in (1, 2, 1):
            self._position = self.node.gather(self._journal.last_position())[0]
            if not (stored := self.node.gather(self._journal.states()[-age:])[0]):
                return
            replayer = Replayer(self._journal, rank_state, self.node, self.elastic.timeout)
            if replayer.load(Stored(*stored[0])) and replayer.follow():
                self._replayer, self._position, self.has_begun = replayer, replayer.position, True
                return
        raise ConnectionError(
            f"cannot catch up from {self.elastic.address}: it is damaged, or this node reads more"
            " slowly than the members write"
        )

    def _links(self, quorum: Quorum) -> dict[str, Link]:
        groups = {"all": list(quorum.members), "holders": quorum.holders}
        groups |= {"votes": groups["all"]} if self.node.is_leader else {}
        bucket, member_id = self._bucket, self._id
        return {
            name: BucketLink(bucket, quorum, name, quorum.in_order(ids), member_id, self._inside)
            for name, ids in groups.items()
            if member_id in ids
        }

    def _connect(self, quorum: Quorum, links: dict[str, Link], rank_state: RankState) -> None:
        """Finish catching up, since the journal stands still while the members meet."""
        self._quorum, replayer, is_holder = quorum, self._replayer, self._id in quorum.holders
        if replayer:
            if not (replayer.follow() and replayer.reach(quorum.step)):
                raise _Behind
            self._position = replayer.position
            if is_holder:
                rank_state.runner.engine.abandon_pending()
        if is_holder and self.is_new:
            if self._position != self.node.gather(self._journal.last_position())[0]:
                raise _Behind
            if (last := self._journal.entry(self._position)) and last.step > quorum.step:
                self._log("The run ended before it had stored its state, and so begins again.")

    def _hand_over(self, quorum: Quorum, rank_state: RankState) -> Handover:
        replayer, order = self._replayer, quorum.in_order(quorum.members)
        by_member = self.link.peers.gather([self._position, replayer and replayer.source])
        position, source = by_member[order.index(quorum.holders[0])]
        self._first_position, self._is_resumed = position + 1, source is not None
        if replayer:
            if not replayer.redo(quorum, self._is_resumed):
                self.node.cut()
            replayer.finish()
        sources = [by_member[n][1] for n, id in enumerate(order) if id not in quorum.holders]
        state = replayer.state if replayer else self.elastic.state
        # Unless every newcomer has replayed, all take the holders' mean, as on a direct link.
        if not all(sources):
            sources = []
        return rank_state.hand_over(self.link, quorum, self.changes, state, sources)

    def _vote(self, ballot: list[int]) -> list[list[int]] | None:
        """Vote, and call for a new quorum if a state is due, since one is stored as that begins."""
        assert self._uploader is not None
        is_uploader = self._rates is not None and self._quorum.holders[0] == self._id
        is_due = is_uploader and self._uploader.is_due(self._position + 1)
        return super()._vote([ballot[0], int(ballot[1] or is_due)])

    def _commit(self, rank_state: RankState, has_begun: bool) -> None:
        is_first, rates, self._rates = self._on_commit is not None, self._rates, None
        super()._commit(rank_state, has_begun)
        if is_first:
            self._begin_quorum(rank_state)
        elif rates is not None:
            # A lone member commits every step, but a replay needs only those that change more
            # than the member's own state.
            is_needed = self.link.replicas > 1 or self.link.has_read
            is_needed |= any(
                scheme.weights_are == "equal" for scheme in rank_state.runner.engine.schemes
            )
            if self.node.gather(is_needed or not rank_state.opt.steps_taken % LONGEST_SILENCE)[0]:
                self._append(self._position + 1, rank_state, rates)

    def _roll_back(self) -> None:
        self._rates = None
        super()._roll_back()

    def _begin_quorum(self, rank_state: RankState) -> None:
        """Write a quorum's first entry. Its longest-standing member may then store the state."""
        assert self._uploader is not None
        replayer, self._replayer, quorum = self._replayer, None, self._quorum
        self._append(self._first_position, rank_state, None)
        if quorum.holders[0] != self._id:
            return
        if replayer:
            rank_state.finish_join(replayer.state, self.elastic.state, has_begun=True)
            self._log(
                "No member was left, so the run resumes at step %d. Inner moments and buffers, such"
                " as batch statistics, are those of step %d.",
                quorum.step,
                replayer.source[1],
            )
        if quorum.has_begun and quorum.step:
            self._uploader.store_if_due(self._position, quorum, rank_state)

    def _append(
        self, position: int, rank_state: RankState, rates: list[list[float]] | None
    ) -> None:
        """Write a commit into the journal, or raise `_Behind` if it cannot stand there."""
        assert self._uploader is not None
        link, is_kept = self.link, False
        # A lone member goes on even if its link has broken, and then its messages are missing.
        if self.node.is_leader and (link.is_intact or link.replicas > 1):
            state = "null" if self.elastic.state is None else check_state(self.elastic.state)
            entry = Entry(self._quorum, rank_state.opt.steps_taken, rates, state, self._is_resumed)
            is_kept = self._journal.append(position, entry, link.replica)
        if not self.node.gather(is_kept)[0]:
            raise _Behind
        self._uploader.message_bytes += link.replicas * link.written_bytes
        self._position, link.written_bytes, link.has_read = position, 0, False

    def _record(self, earlier: list[Change], change: Change) -> None:
        """Note a change of members. A resumed run begins a new log, and keeps the old one too."""
        if self._is_resumed and self.node.is_leader and self.elastic.log_file:
            with suppress(OSError):  # Writing the new log will fail too, and say why.
                keep_log(self.elastic.log_file, change.step)
        super()._record(earlier, change)

    def _warn_if_every_step(self, rank_state: RankState, request_seconds: float) -> None:
        plan = rank_state.runner.engine.plan(GlooLink(0, [1, 1], self._inside))
        if self.node.is_leader and any(s.payload and s.timing.period == 1 for s in plan.stages):
            warnings.warn(
                "this scheme meets at every step. Through a bucket, each step then waits for"
                f" {REQUESTS_IN_TURN} requests in turn, about"
                f" {REQUESTS_IN_TURN * request_seconds:.2g} s here, and each rank downloads"
                f" {plan.payload_bytes:,.0f} bytes from every other node; local steps, as in"
                " SparseLoCo, suit it better",
                RuntimeWarning,
                stacklevel=1,
            )

    def _error(self, kind: str, text: str) -> Exception:
        return _Behind() if kind == "behind" else super()._error(kind, text)
