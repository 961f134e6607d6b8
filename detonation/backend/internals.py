"""Gives `checkpoint` and `integrations` what they need of an optimizer beyond its public members.

No code outside `backend` touches an optimizer's private fields. It goes through this file, which is
no part of the public interface.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from detonation.backend.agreement import Axes
from detonation.backend.assignment import Trained
from detonation.backend.optimizer import Optimizer
from detonation.backend.replication import Peers
from detonation.backend.state_dicts import stamp_with_kinds, unstored_kinds
from detonation.backend.transport import GroupTransport
from detonation.core.plan import Plan
from detonation.core.scheme import Scheme
from detonation.core.shard import Shard
from detonation.settings.roles import Kind


class Internals:
    """An Internals is a view of one optimizer. It has no state, so make one wherever it is needed.

    >>> import torch
    >>> opt = Optimizer([torch.zeros(3, requires_grad=True)], "demo")
    >>> Internals(opt).is_sharded
    False
    """

    def __init__(self, opt: Optimizer) -> None:
        self._opt = opt

    # The ranks. Here an elastic node counts as a whole run of one replica.

    @property
    def axes(self) -> Axes:
        """Return the process groups over which `gather` reaches every rank of the mesh."""
        return self._opt._axes

    @property
    def transport(self) -> GroupTransport:
        """Return the transport, which knows this rank's replica and shard, and the shares."""
        return self._opt._transport

    @property
    def replica_peers(self) -> Peers:
        """Return the ranks that hold this rank's shard, one in each replica."""
        return Peers(self._opt._transport, "replica", self._opt.device)

    # The parameters and their schemes.

    @property
    def is_sharded(self) -> bool:
        """Return whether FSDP manages any module of the model."""
        return bool(self._opt._runner.sharded)

    @property
    def trained(self) -> Trained:
        """Return each trained parameter with its scheme, in the engine's order."""
        return self._opt._runner.trained

    @property
    def shards(self) -> dict[Tensor, Shard]:
        """Return the engine's shard of each trained parameter."""
        return self._opt._runner.shards

    def plan(self) -> Plan:
        """Return the plan of messages between the replicas that take part now."""
        return self._opt._engine.plan(self._opt._link)

    def refresh(self) -> None:
        """Take up changes to the parameter groups now, as the next step would."""
        self._opt._refresh()

    def reshard(self) -> None:
        """Make FSDP free its gathered weights, so that the model's parameters are its shards."""
        self._opt._runner.reshard()

    def is_modified(self, tensor: Tensor) -> bool:
        """Return whether this run has trained the tensor, or has loaded other values into it."""
        return tensor in self._opt._runner.modified

    def mark_modified(self, tensor: Tensor) -> None:
        """Record that a frozen tensor has changed, so that no later save leaves it out."""
        self._opt._runner.modified.add(tensor)

    def disable_amp_scaling(self) -> None:
        """Stop declaring that `step` unscales the gradients of a `GradScaler` itself."""
        self._opt._step_supports_amp_scaling = False

    # The kinds of tensors, by which schemes choose. See `SchemeAssignment`.

    @property
    def kinds(self) -> dict[Tensor, Kind]:
        """Return the kinds that are in force."""
        return self._opt._runner.assignment.kinds

    def unstored_kinds(self) -> dict[Tensor, Kind]:
        """Return the kinds of a save in format 1 or 2, which did not store them."""
        return unstored_kinds(self._opt.param_groups, self._opt._runner.model)

    def schemes_to_resume(self, kinds: Mapping[Tensor, Kind]) -> dict[Tensor, Scheme]:
        """Return each trained parameter's scheme, if a state with these kinds were loaded."""
        return self._opt._runner.schemes_to_resume(kinds)

    def stamp(self, group: Mapping[str, Any], kinds: Mapping[Tensor, Kind]) -> dict[str, Any]:
        """Return the entries that mark a saved group as this rank's, and as having these kinds."""
        return stamp_with_kinds(self._opt._transport, group, kinds)

    # Saving and loading.

    @property
    def run_name(self) -> str:
        """Return the random name that tells this run's checkpoints from those of other runs."""
        return self._opt._run_name

    @run_name.setter
    def run_name(self, name: str) -> None:
        self._opt._run_name = name

    @property
    def is_elastic(self) -> bool:
        return self._opt._is_elastic

    @property
    def is_in_live_run(self) -> bool:
        """Return whether this node shares its state with an elastic run that has begun."""
        return self._opt._is_in_live_run

    @property
    def has_just_resumed(self) -> bool:
        """Return whether an elastic run has come back from its bucket, and has taken no step."""
        return self._opt._has_just_resumed

    @property
    def lock_timeout(self) -> float:
        """Return the seconds to wait while another node saves into the same folder."""
        return self._opt._lock_timeout

    def may_have_reached(self, step: int) -> bool:
        """Return whether another replica of this run can have reached this step by now."""
        return self._opt._may_have_reached(step)

    def require_usable(self, action: str) -> None:
        """Raise an error that names the action, unless the optimizer can save or load now."""
        self._opt._require_usable(action)

    def timed_as_other(self) -> AbstractContextManager[None]:
        """Return a context whose time counts as `other_seconds` in the optimizer's metrics."""
        return self._opt._runner.stopwatch.during("other_seconds")
