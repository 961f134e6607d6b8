"""What ranks must have in common for their collectives to match and their replicas to agree."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detonation.backend.materialise import named_tensors
from detonation.compiled import kernels_for
from detonation.schemes.base import Scheme
from detonation.schemes.demo import DeMo


def model_facts(
    model: nn.Module, groups: Sequence[Mapping[str, Any]], blocks: Sequence[nn.Module]
) -> dict[str, str]:
    facts = {}
    for name, tensor in named_tensors(model).items():
        facts[f"the shape of {name}"] = str(tuple(tensor.shape))
        facts[f"the type of {name}"] = str(tensor.dtype)
        facts[f"whether {name} is trained"] = str(tensor.requires_grad)
        facts[f"whether {name} is on the meta device"] = str(tensor.is_meta)
    for group in groups:
        for setting in ("scheme", "lr", "weight_decay"):
            facts |= {f"the {setting} of {name}": str(group[setting]) for name in group["params"]}
    return facts | {"the blocks": str([name for name, m in model.named_modules() if m in blocks])}


def optimizer_facts(trained: Sequence[tuple[Tensor, Scheme]], replicated: bool) -> dict[str, str]:
    facts = {"the number of trained tensors": str(len(trained))}
    for index, (parameter, scheme) in enumerate(trained):
        facts[f"the scheme of tensor {index}"] = str(scheme)
        facts[f"the shape of tensor {index}"] = str(tuple(parameter.shape))
        facts[f"the type of tensor {index}"] = str(parameter.dtype)
    if replicated and any(isinstance(getattr(s, "compress", s), DeMo) for _, s in trained):
        # DeMo's two kernels round differently, so replicas on different ones would drift apart.
        remedy = "install the fast extra on every node, or set DETONATION_KERNEL=torch"
        compiled = kernels_for(torch.empty(0, device=trained[0][0].device))
        facts[f"DeMo's kernel ({remedy})"] = "compiled" if compiled else "torch"
    return facts
