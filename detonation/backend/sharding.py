"""Applies FSDP2 inside the node."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves

from detonation.backend.blocks import self_contained, split_by_type

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Precision = str | torch.dtype | MixedPrecisionPolicy


def as_policy(precision: Precision | None) -> MixedPrecisionPolicy:
    if precision is None or isinstance(precision, MixedPrecisionPolicy):
        return precision or MixedPrecisionPolicy()
    for name, dtype in PRECISIONS.items():
        if precision in (name, dtype):
            return MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    raise ValueError(
        f"precision must be one of {', '.join(PRECISIONS)} or a MixedPrecisionPolicy,"
        f" not {precision!r}"
    )


def shard(
    model: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, policy: MixedPrecisionPolicy
) -> None:
    """Shard each block, then the rest. Scalars, and types that no block can take, stay whole."""
    # FSDP does not cast running statistics, and torch wants them in the type of their weights.
    norms: list[nn.Module] = [m for m in model.modules() if isinstance(m, _NormBase)]
    uncast = self_contained(model, norms) if policy.param_dtype else []
    others, whole = split_by_type(model, blocks + uncast)
    units = {model, *blocks, *uncast, *others}
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    for unit in _innermost_first(model):
        if unit in units:
            own_policy = MixedPrecisionPolicy() if unit in uncast else policy
            fully_shard(unit, mesh=mesh, mp_policy=own_policy, ignored_params=whole)
    assert isinstance(model, FSDPModule)
    model.set_reduce_scatter_unused_params(True)


def describe_whole_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """Make the gradients of whole parameters DTensors that await their mean over the node.

    `clip_grad_norm_` and `GradScaler` fail on a mixture of DTensors and plain tensors.
    """
    whole = [p for p in model.parameters() if not isinstance(p, DTensor) and p.is_floating_point()]
    for parameter in whole:
        trained = parameter.requires_grad  # A frozen one may thaw.
        parameter.requires_grad_().register_hook(partial(_awaiting_mean, mesh))
        parameter.requires_grad_(trained)
    if whole:
        model.register_forward_hook(partial(_zero_missing_in_backward, whole, mesh))


def _awaiting_mean(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    return DTensor.from_local(gradient, mesh, [Partial("avg")])


def _zero_missing_in_backward(
    whole: Collection[nn.Parameter], mesh: DeviceMesh, model: nn.Module, inputs: Any, output: Any
) -> None:
    """A rank that lacked one of these gradients would skip a collective when it clips."""

    def fill(_: Any) -> None:
        for parameter in whole:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = _awaiting_mean(mesh, torch.zeros_like(parameter))

    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn:
            leaf.register_hook(fill)


def _innermost_first(model: nn.Module) -> list[nn.Module]:
    order: list[nn.Module] = []
    model.apply(order.append)
    return list(dict.fromkeys(order))
