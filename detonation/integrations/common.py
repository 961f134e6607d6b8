"""What every trainer needs: the replicas' mean, figures for its logs, and two refusals."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from detonation.backend.optimizer import Optimizer
from detonation.backend.placement import is_distributed, local_part
from detonation.core.rule import Rule
from detonation.core.scheme import Scheme

NO_LOSS_SCALING = "the trainer would give every replica the loss scale of the first; use bf16"


def traffic_logs(opt: Optimizer) -> dict[str, float]:
    """This rank's running totals."""
    return {"payload_bytes": opt.traffic.payload_bytes, "wait_seconds": opt.traffic.wait_seconds}


def mean_state_dict(model: nn.Module, opt: Optimizer, keep: bool) -> dict[str, Any]:
    """The replicas' mean, whole and on the CPU, with tied tensors tied. Every rank calls this, and
    one that does not `keep` it gets its own shards."""
    with opt.consensus():
        state = model.state_dict(keep_vars=True)
        copies = {}
        for tensor in dict.fromkeys(v for v in state.values() if isinstance(v, Tensor)):
            own = tensor.detach()
            whole = own.full_tensor() if is_distributed(own) else own
            copies[id(tensor)] = whole.to("cpu", copy=True) if keep else own
    state.update({name: copies.get(id(value), value) for name, value in state.items()})
    return state


def take_mean(model: nn.Module, opt: Optimizer) -> None:
    """As `consensus`, but for good."""
    with opt.consensus():
        means = [local_part(t).clone() for t in (*model.parameters(), *model.buffers())]
    for tensor, mean in zip((*model.parameters(), *model.buffers()), means, strict=True):
        local_part(tensor).copy_(mean)


def require_rule_has(scheme: Scheme, options: Mapping[str, Any], source: str) -> None:
    """The scheme's rule takes the place of the trainer's optimizer, whose options would be lost."""
    parts = [getattr(scheme, field.name) for field in fields(scheme)]
    rule = next((part for part in parts if isinstance(part, Rule)), None)
    for name, value in options.items():
        if getattr(rule, name, None) != (tuple(value) if isinstance(value, list) else value):
            raise ValueError(
                f"{source} sets {name} to {value}, but {scheme} brings its own update rule; set it"
                ' there instead, as in "diloco:inner=adamw(betas=(0.9,0.95))"'
            )


def require_same_ranks(opt: Optimizer, ranks: int, device: torch.device) -> None:
    """A trainer that has not noticed the other ranks would give them all the same data."""
    if (ranks, device.type) != (dist.get_world_size(), opt.device.type):
        raise ValueError(
            f"the trainer runs {ranks} ranks on {device.type}, and detonation finds"
            f" {dist.get_world_size()} on {opt.device.type}; to train on the CPU, give the trainer"
            ' use_cpu=True or cpu=True, and set CUDA_VISIBLE_DEVICES=""'
        )
