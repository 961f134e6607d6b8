"""Defines the `torch.optim.Optimizer` that runs a scheme on real ranks.

Its `EngineRunner` does the work on one rank, and this file adds what involves the other replicas.
`ElasticOptimizer` overrides some of its private methods, and other packages reach its private side
only through `internals`.
"""

import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import ParamsT

from detonation.backend.agreement import gather_shares, nontrivial_groups, require_agreement
from detonation.backend.assignment import Trained
from detonation.backend.consensus import (
    agreed_tensors,
    leaving_weights,
    restoring_buffers,
    swapping_in_means,
    take_means,
    tensors_to_average,
)
from detonation.backend.ddp import forbid_ddp
from detonation.backend.facts import optimizer_facts, platform_facts
from detonation.backend.groups import checked_settings
from detonation.backend.hazards import (
    check_max_norm,
    is_time_to_compare,
    warn_if_diverged,
    warn_if_unordered,
)
from detonation.backend.member_log import Change
from detonation.backend.placement import groups_of, local_part, require_real
from detonation.backend.replication import Peers
from detonation.backend.runner import EngineRunner
from detonation.backend.state_dicts import CheckedState, complete_state_dict, stamp
from detonation.backend.stopwatch import Phase
from detonation.backend.transport import GroupTransport
from detonation.core.engine import Engine, StepInput, Traffic, Transport
from detonation.core.scheme import Scheme, parse_scheme, require_shares_taken
from detonation.core.shares import checked_share, is_weighted
from detonation.settings.checks import flag

Value = TypeVar("Value")


class Optimizer(torch.optim.Optimizer):
    """Runs `scheme` between the ranks that hold the same shard of `params`.

    `prepare` builds one. Build it yourself if you shard the model yourself, or not at all. Replicas
    must then start from equal weights, and must not be wrapped in DDP, which would average the
    whole gradient first.

    Args:
        params: Plain tensors or FSDP2's, or groups of them. A group may carry its own `scheme`.
        scheme: A `Scheme`, or its text form.
        lr: The learning rate.
        weight_decay: It is decoupled, as in AdamW.
        replicas: The process group to replicate over. Default: the ranks that hold the same shard.
        nonfinite: "zero" counts a gradient with a NaN or an infinity as zero; "raise" raises.
        model: If it is given, tensors are numbered in its order whatever the groups, `consensus`
            covers its buffers, and a replaced parameter is noticed.
        mesh: In place of `replicas`, a mesh whose axes are named "replica" and "shard".
        share, offload: As for `prepare`.

    Attributes:
        mesh, device: For building a sampler and placing batches.

    >>> weight = torch.zeros(3, requires_grad=True)
    >>> opt = Optimizer([weight], "demo", lr=0.5)
    >>> weight.grad = torch.tensor([2.0, -3.0, 1.0])
    >>> opt.step()
    >>> weight.detach()
    tensor([-0.5000,  0.5000, -0.5000])
    """

    # Without this, GradScaler would skip the step on the one rank that overflowed.
    _step_supports_amp_scaling = True
    _is_elastic = False
    _lock_timeout = 0.0  # While another saves into the same folder.

    def __init__(
        self,
        params: ParamsT,
        scheme: Scheme | str,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        replicas: dist.ProcessGroup | None = None,
        *,
        nonfinite: str = "zero",
        model: nn.Module | None = None,
        mesh: DeviceMesh | None = None,
        share: float = 1,
        offload: bool = False,
    ) -> None:
        kinds = {"replicas": dist.ProcessGroup, "model": nn.Module, "mesh": DeviceMesh}
        for (name, kind), value in zip(kinds.items(), (replicas, model, mesh), strict=True):
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be a {kind.__name__}, not {value!r}")
        self._share, offload = checked_share(share), flag("offload", offload)
        defaults = {"scheme": parse_scheme(scheme), "lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults)
        parameters = [p for group in self.param_groups for p in group["params"]]
        self.mesh, self.device = mesh, parameters[0].device
        self._shard_group, self._replica_group = groups_of(parameters, replicas, mesh)
        self._transport = GroupTransport(self._replica_group, self._shard_group)
        self._transport.shares = gather_shares(self._share, self._transport.replica, self._axes)
        self._runner = EngineRunner(
            nn.Module() if model is None else model,
            self._transport,
            self.device,
            nonfinite=nonfinite,
            is_elastic=self._is_elastic,
            offload=offload,
        )
        self._is_in_consensus = False
        self._run_name = secrets.token_hex(8)  # Kept by whatever goes on from its checkpoints.
        self._refresh()
        forbid_ddp(self, self._axes)
        if mesh is None and not self.replicas_agree():
            warnings.warn(
                "the replicas' weights differ, and most schemes never bring them together; seed"
                " the ranks alike, load a checkpoint, or use detonation.prepare",
                RuntimeWarning,
                stacklevel=2,
            )

    @property
    def traffic(self) -> Traffic:
        """Return this rank's totals. On a GPU, this waits for the steps that have been queued."""
        self._runner.count_waits(block=True)
        return self._engine.traffic

    def metrics(self) -> dict[str, float]:
        """Return this rank's totals since the optimizer was built, as a plain dict for any logger.

        It waits for neither the device nor other replicas, so on a GPU the totals may lack the
        latest steps. `simulator.Prediction.compare` sets them beside a prediction.

        | Key                 | Value                                                        |
        |---------------------|--------------------------------------------------------------|
        | `steps`             | The steps that the totals cover                              |
        | `compute_seconds`   | Between steps: the passes, and whatever else the loop does   |
        | `optimizer_seconds` | In `step`, apart from waiting                                |
        | `wait_seconds`      | Waiting for other replicas                                   |
        | `other_seconds`     | In `save`, `consensus` and `reconcile`, and in joining a run |
        | `payload_bytes`     | What those steps handed to collectives between replicas      |
        | `replicas`          | How many take part now                                       |

        >>> opt = Optimizer([torch.zeros(3, requires_grad=True)], "demo")
        >>> opt.step()
        >>> opt.metrics()["steps"], opt.metrics()["replicas"]
        (1, 1)
        """
        totals = self._runner.stopwatch.totals(block=False)
        names = ("steps", *get_args(Phase), "payload_bytes")
        return {name: totals[name] for name in names} | {"replicas": self.replica_count}

    @property
    def steps_taken(self) -> int:
        return self._engine.steps_taken

    @property
    def replica_count(self) -> int:
        """Return how many replicas take part now."""
        return self._link.replicas

    @property
    def node(self) -> int:
        """Return this replica's number.

        In an elastic run no other member has it, and it stays the same for as long as the node is a
        member, so data that is chosen by it stays apart.
        """
        return self._transport.replica

    @property
    def members(self) -> list[Change]:
        """Return who took part in which step.

        Each entry has a `step`, the `nodes` from then on, and those of them that `joined`. Only an
        elastic run has more than one.
        """
        return [Change.of(0, range(self.replica_count))]

    def leave(self) -> None:
        """Tell an elastic run that this node goes, as the end of its process does.

        In any other run it does nothing.
        """

    @property
    def nonfinite_gradients(self) -> int:
        """Return how often a tensor's gradient on this rank was not finite, and counted as zero."""
        return self._engine.nonfinite_gradients

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(checked_settings(self.defaults | param_group))

    # Under torch.compile it runs as it is. The public form of this is slow to import.
    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._require_usable("step")
        runner, sent = self._runner, self._engine.traffic.payload_bytes
        with runner.stopwatch.during("optimizer_seconds"):
            self._refresh()
            scale = getattr(self, "grad_scale", None)  # A `GradScaler` sets it.
            inputs = runner.inputs(self.param_groups, self.state, self._shard_group, scale)
            self._step_engine(inputs)
            runner.stopwatch.count(steps=1, payload_bytes=self._engine.traffic.payload_bytes - sent)
        runner.count_waits(block=False)
        return loss

    def _step_engine(self, inputs: StepInput) -> None:
        """Take one step of the engine, and now and then check that the replicas still agree."""
        plan, traffic = self._engine.plan(self._transport), self._engine.traffic
        before = traffic.collectives
        if not before:
            warn_if_unordered(plan, self._axes)
        self._runner.wait_for(self._engine.step(inputs, self._transport))
        if is_time_to_compare(plan, before, traffic.collectives):
            self._with_replicas(self._warn_if_diverged)

    def _warn_if_diverged(self, replicas: Peers) -> None:
        agreed, shards = self._runner.agreed_weights(), self._runner.shards
        named = {f"tensor {s.index}": agreed[p] for p, s in shards.items() if p in agreed}
        warn_if_diverged(named, replicas, self.steps_taken)

    def _with_replicas(self, work: Callable[[Peers], Value]) -> Value | None:
        """Do `work` with the other replicas. An elastic run repeats it if one of them is lost."""
        return work(Peers(self._transport, "replica", self.device))

    @contextmanager
    def consensus(self) -> Iterator[None]:
        """Give the model the replicas' mean weights and buffers, until the context ends.

        Every rank must enter. Only tensors that differ are sent, and they do not count as traffic.
        """
        runner = self._runner
        runner.reshard()
        parameters = [p for group in self.param_groups for p in group["params"]]
        weights, residuals, buffers = tensors_to_average(parameters, runner.shards, runner.model)
        # Unlike its weights, a replica's buffers differ from one shard to the next.
        means = Peers(self._transport, "shard", self.device).means(buffers)
        values = weights | buffers | means
        with ExitStack() as stack:
            stack.enter_context(runner.stopwatch.during("other_seconds"))
            means |= self._with_replicas(lambda replicas: replicas.means(values, residuals)) or {}
            stack.enter_context(restoring_buffers(runner.model))
            stack.enter_context(swapping_in_means(weights | buffers, means))
            stack.callback(runner.reshard)
            stack.callback(setattr, self, "_is_in_consensus", self._is_in_consensus)
            self._is_in_consensus = True
            yield

    def replicas_agree(self) -> bool:
        """Return whether all replicas hold the same weights, bit for bit, by their checksums.

        Where weights part by design, the copy of them that the scheme declares as agreed is
        compared: the anchor, under local steps. Every rank must call this, and gets one answer.
        """
        self._refresh()
        agreed, shards = self._runner.agreed_weights(), self._runner.shards
        shared = {str(s.index): agreed.get(p, local_part(p)) for p, s in shards.items()}
        unequal = self._with_replicas(lambda replicas: replicas.differing(shared))
        return not any(Peers(self._transport, "shard", self.device).gather(bool(unequal)))

    def reconcile(self) -> int:
        """Make the replicas equal again in all that their schemes keep equal, by taking its mean.

        Unlike GPUs round differently, and most schemes never undo that. Every rank must call this
        at the same step. Only tensors that differ are sent, and it returns how many this rank had.
        """
        self._require_usable("reconcile")
        self._refresh()
        self._wait_pending()
        agreed, residuals = agreed_tensors(self._runner.trained, self._engine.shards)
        with self._runner.stopwatch.during("other_seconds"):
            means = self._with_replicas(lambda replicas: replicas.means(agreed, residuals)) or {}
            take_means(agreed, residuals, means)
        return len(means)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state. Exchanges in flight are waited for, and saved unapplied."""
        self._refresh()
        self._wait_pending()
        self._runner.count_waits(block=True)
        return complete_state_dict(super().state_dict(), self.param_groups, self._runner)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's state. Unlike torch's, this keeps its type, and checks it all first.

        Where a scheme has chosen among its tensors, as `MuLoCo` does, the saved choice holds.
        """
        self._refresh()
        checked = CheckedState(state_dict, self.param_groups, self._runner)
        self._wait_pending()
        groups = [
            saved | self._bookkeeping | {"scheme": live["scheme"]}
            for saved, live in zip(state_dict["param_groups"], self.param_groups, strict=True)
        ]
        super().load_state_dict({"state": {}, "param_groups": groups})
        checked.load_into(self.state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimizer":
        """Return a copy that can step, on the same process groups. torch's would lack an engine."""
        self._wait_pending()
        memo |= {id(shared): shared for shared in (self.mesh, self._transport, *self._axes)}
        attributes = vars(self) | {"_run_name": secrets.token_hex(8)}
        attributes.pop("step", None)  # A scheduler's wrapper, which is bound to this optimizer.
        copy = memo[id(self)] = object.__new__(type(self))
        vars(copy).update(deepcopy(attributes, memo))
        forbid_ddp(copy, self._axes)
        return copy

    @property
    def _bookkeeping(self) -> dict[str, Any]:
        """Return the keys that a saved group has beyond its settings.

        Live groups must have them too, since only their keys come back from a flattened dict.
        """
        return stamp(self._transport) | {"counters": None}

    @property
    def _is_in_live_run(self) -> bool:
        """Return whether other nodes share this state, so that a load must not replace it."""
        return False

    @property
    def _has_just_resumed(self) -> bool:
        return False

    def _may_have_reached(self, step: int) -> bool:
        """Return whether another replica of this run can have reached this step by now."""
        return step <= self.steps_taken

    @property
    def _link(self) -> Transport:
        """Return the transport to the replicas that take part now."""
        return self._transport

    @property
    def _axes(self) -> list[dist.ProcessGroup | None]:
        return [self._shard_group, self._replica_group]

    @property
    def _engine(self) -> Engine:
        return self._runner.engine

    def _require_usable(self, action: str) -> None:
        """Refuse the action after unpickling or inside `consensus`, and otherwise reshard."""
        if "_runner" not in vars(self):
            raise RuntimeError(f"an unpickled optimizer cannot {action}; store its state_dict()")
        if self._is_in_consensus:
            raise RuntimeError(f"cannot {action} inside consensus(), where weights are borrowed")
        self._runner.reshard()

    def _refresh(self) -> None:
        """Follow frozen, thawed and added parameters, and changes of a group's scheme."""
        runner, bookkeeping = self._runner, self._bookkeeping
        for group in self.param_groups:
            group |= bookkeeping
        runner.assignment.update(self.param_groups, runner.model, runner.trained, self._rebuild)

    def _rebuild(self, trained: Trained) -> None:
        """Replace the engine by one for these parameters and schemes. Every rank must call this."""
        runner = self._runner
        self._wait_pending()
        require_real(parameter for parameter, _ in trained)
        replicated = bool(nontrivial_groups([self._replica_group]))
        platform = platform_facts(self.device) if replicated else None
        require_agreement(optimizer_facts(trained, replicated), self._axes, platform)
        if is_weighted(self._transport.shares):
            require_shares_taken(scheme for _, scheme in trained)

        # A tensor that leaves its scheme between two exchanges would otherwise stay apart.
        if leaving := leaving_weights(runner.trained, trained):
            means = self._with_replicas(lambda replicas: replicas.means(leaving)) or {}
            take_means(leaving, {}, means)

        runner.switch_to(trained, self.state)
        check_max_norm(runner.model, runner.agreed_weights() if replicated else ())

    def _wait_pending(self) -> None:
        """Wait for the delayed exchanges that are in flight, without applying them."""
        self._runner.wait_for(self._engine.wait_pending())
