"""Connects the engine, which knows only flat shards, to a torch model's parameters."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from detonation.backend.assignment import SchemeAssignment, Trained
from detonation.backend.consensus import agreed_weights
from detonation.backend.hazards import ParameterCheck
from detonation.backend.placement import (
    LocalWeights,
    layout_of,
    local_gradients,
    local_part,
    sharded_modules,
)
from detonation.backend.stopwatch import Stopwatch
from detonation.backend.transport import GroupTransport
from detonation.core.engine import Engine, StepInput
from detonation.core.layout import convolution_weights
from detonation.core.scheme import Scheme
from detonation.core.shard import Shard
from detonation.settings.roles import Kind


class EngineRunner:
    """An EngineRunner holds one rank's engine, gives it its inputs, and times its waits.

    Which replicas take part, and when to wait for them, is left to the optimizer that owns it.

    Attributes:
        trained: Each parameter that the engine trains, with its scheme.
        modified: The tensors that training or a load has changed. Every save must hold them.
        sharded: The model's modules that FSDP manages.
    """

    def __init__(
        self,
        model: nn.Module,
        transport: GroupTransport,
        device: torch.device,
        *,
        nonfinite: str,
        is_elastic: bool,
        offload: bool,
    ) -> None:
        self.model, self.transport, self.offload = model, transport, offload
        self._device, self._nonfinite, self._is_elastic = device, nonfinite, is_elastic
        self.stopwatch = Stopwatch(device)
        self._seconds_waited = 0.0  # The part of the stopwatch's total that is in `traffic`.
        self.sharded = sharded_modules(model)
        self.reshard()
        self._parameter_check = ParameterCheck(model)
        self._local_weights = LocalWeights()
        is_first_rank = transport.replica == transport.shard == 0
        self.assignment = SchemeAssignment(model, is_first_rank)
        self.trained: Trained = []
        self.modified: set[Tensor] = set()
        self.engine = self.new_engine([])

    @property
    def shards(self) -> dict[Tensor, Shard]:
        """Return the engine's shard of each trained parameter."""
        return {p: shard for (p, _), shard in zip(self.trained, self.engine.shards, strict=True)}

    def weights(self) -> list[Tensor]:
        """Return this rank's part of each trained parameter."""
        return self._local_weights.of([parameter for parameter, _ in self.trained])

    def agreed_weights(self) -> dict[Tensor, Tensor]:
        """Return, for each parameter that has one, the copy that all replicas keep equal."""
        return agreed_weights(self.trained, self.engine.shards)

    def inputs(
        self,
        groups: Sequence[Mapping[str, Any]],
        state: Mapping[Tensor, Any],
        shard_group: dist.ProcessGroup | None,
        grad_scale: Tensor | None,
    ) -> StepInput:
        """Return a step's local weights, rates, and gradients without a `GradScaler`'s scale."""
        self._parameter_check.check(state)
        rates = [(float(group["lr"]), float(group["weight_decay"])) for group in groups]
        parameters = [parameter for parameter, _ in self.trained]
        weights = self._local_weights.of(parameters)
        gradients = local_gradients(parameters, self.engine.shards, shard_group)
        if grad_scale is not None:
            gradients = [g if g is None else g.div_(grad_scale) for g in gradients]
        return StepInput(weights, gradients, [rates[n] for n in self.assignment.group_numbers])

    def wait_for(self, handles: Iterator[Any]) -> None:
        """Run one of the engine's generators to its end, and time its waits for other replicas."""
        with torch.no_grad():
            for handle in handles:
                if handle.axis == "replica":
                    with self.stopwatch.during("wait_seconds"):
                        handle.wait()

    def count_waits(self, block: bool) -> None:
        """Add to the engine's traffic the waiting time that has been measured since last time."""
        waited = self.stopwatch.totals(block)["wait_seconds"]
        self.engine.traffic.wait_seconds += waited - self._seconds_waited
        self._seconds_waited = waited

    def reshard(self) -> None:
        """Make FSDP free the weights that it has gathered.

        After a forward pass with no backward, it would otherwise use them again.
        """
        for module in self.sharded:
            module.reshard()

    def new_engine(self, trained: Trained) -> Engine:
        """Return an engine for these parameters and schemes, with fresh state."""
        kernels = convolution_weights(self.model)
        return Engine(
            [local_part(parameter) for parameter, _ in trained],
            [layout_of(parameter, parameter not in kernels) for parameter, _ in trained],
            [scheme for _, scheme in trained],
            nonfinite=self._nonfinite,
            redoable=self._is_elastic,
            offload=self.offload,
        )

    def schemes_to_resume(self, kinds: Mapping[Tensor, Kind]) -> dict[Tensor, Scheme]:
        """Return each trained parameter's scheme, if a state with these kinds were loaded."""
        schemes = self.assignment.schemes_for(kinds)
        reassigned = [p for p, scheme in self.trained if scheme != schemes[p]]
        if self._is_elastic and reassigned:
            raise ValueError(
                f"the saved state made another choice for {self.assignment.describe(reassigned)},"
                " and the nodes of an elastic run have agreed on theirs; give every node the saved"
                " choice, as by MuLoCo's option hidden, and resume with detonation.load"
            )
        return schemes

    def switch_to(self, trained: Trained, state: MutableMapping[Tensor, Any]) -> None:
        """Train these parameters from now on, and enter their states in the optimizer's `state`.

        A parameter that keeps its scheme keeps its state.
        """
        old, engine = self.engine, self.new_engine(trained)
        engine.steps_taken, engine.traffic = old.steps_taken, old.traffic
        engine.nonfinite_gradients = old.nonfinite_gradients
        kept = {(id(p), scheme): state.pop(p) for p, scheme in self.trained}
        for (parameter, scheme), shard in zip(trained, engine.shards, strict=True):
            for name, held in kept.get((id(parameter), scheme), {}).items():
                shard.held[name].copy_(held)
            state[parameter] = shard.held
        self.engine, self.trained = engine, trained
        self.modified.update(parameter for parameter, _ in trained)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EngineRunner":
        """Return a copy on the same transport, whose times start from zero."""
        memo[id(self.transport)] = self.transport
        memo[id(self.stopwatch)] = Stopwatch(self._device)
        attributes = vars(self) | {"_local_weights": LocalWeights(), "_seconds_waited": 0.0}
        if self.sharded:  # FSDP cannot copy the model.
            attributes |= {"model": nn.Module(), "sharded": []}
            attributes["_parameter_check"] = ParameterCheck(nn.Module())
        copy = memo[id(self)] = object.__new__(type(self))
        vars(copy).update(deepcopy(attributes, memo))
        return copy
