"""Checks that an optimizer's state dict belongs to this rank, before any of it is used."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from detonation.core.shard import Shard

STATE_FORMAT = 1


def stamp(shard_group: dist.ProcessGroup | None) -> dict[str, Any]:
    """What each saved parameter group says about where it came from."""
    shard = f"{shard_group.rank()} of {shard_group.size()}" if shard_group else "0 of 1"
    return {"format": STATE_FORMAT, "shard": shard}


def matching_states(
    state_dict: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    shards: Mapping[Tensor, Shard],
    own_stamp: Mapping[str, Any],
) -> dict[Tensor, dict[str, Any]]:
    """Each parameter's saved state."""
    saved_groups = state_dict["param_groups"]
    if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
        raise ValueError("the saved state has other parameter groups than this optimizer")
    states = {}
    for saved, live in zip(saved_groups, groups, strict=True):
        for key, own in {**own_stamp, "scheme": str(live["scheme"])}.items():
            if saved.get(key) != own:
                raise ValueError(f"the saved state has {key} {saved.get(key)}, not {own}")
        for number, parameter in zip(saved["params"], live["params"], strict=True):
            states[parameter] = state_dict["state"].get(number, {})
    for parameter, shard in shards.items():
        if "step" not in states[parameter]:
            raise ValueError(f"the saved state has nothing for tensor {shard.index}")
        for name, held in shard.held.items():
            if getattr(states[parameter].get(name), "shape", None) != held.shape:
                raise ValueError(
                    f"the saved state has no {name} of shape {tuple(held.shape)}"
                    f" for tensor {shard.index}"
                )
    return states
