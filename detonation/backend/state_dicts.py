"""Checks that an optimizer's state dict belongs to this rank, before any of it is used."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from detonation.backend.transport import GroupTransport
from detonation.core.inheritance import inherited
from detonation.core.layout import Layout
from detonation.core.scheme import Scheme
from detonation.core.shard import Shard

STATE_FORMAT = 2


def stamp(transport: GroupTransport) -> dict[str, Any]:
    """What each parameter group says about where it came from."""
    shard = f"{transport.shard} of {transport.shards}"
    return {"format": STATE_FORMAT, "shard": shard, "replica": transport.replica}


def as_saved(layout: Layout, version: int) -> Layout:
    """Format 1 viewed a stack as one matrix."""
    return replace(layout, may_stack=False) if version == 1 and layout.is_stack else layout


def matching_states(
    state_dict: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    shards: Mapping[Tensor, Shard],
    schemes: Mapping[Tensor, Scheme],
    own_stamp: Mapping[str, Any],
) -> dict[Tensor, Mapping[str, Tensor]]:
    """Each trained parameter's saved state, in today's format."""
    saved_groups = state_dict["param_groups"]
    if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
        raise ValueError("the saved state has other parameter groups than this optimizer")
    states = {}
    for saved, live in zip(saved_groups, groups, strict=True):
        if saved.get("format") not in range(1, STATE_FORMAT + 1):
            raise ValueError(
                f"the saved state has format {saved.get('format')}, not {STATE_FORMAT} or earlier"
            )
        for key, own in {"shard": own_stamp["shard"], "scheme": str(live["scheme"])}.items():
            if saved.get(key) != own:
                raise ValueError(f"the saved state has {key} {saved.get(key)}, not {own}")
        for number, parameter in zip(saved["params"], live["params"], strict=True):
            if shard := shards.get(parameter):
                scheme = schemes[parameter]
                _require_own_replica(saved.get("replica"), own_stamp["replica"], shard, scheme)
                if (state := state_dict["state"].get(number)) is None:
                    raise ValueError(f"the saved state has nothing for tensor {shard.index}")
                states[parameter] = _matching(state, shard, scheme, saved["format"])
    return states


def _require_own_replica(saved: int | None, own: int, shard: Shard, scheme: Scheme) -> None:
    """Format 1 names no replica. State on which all replicas agree may come from any."""
    agreed = {name for name, state in shard.declared.items() if state.agreed}
    agreed |= {shard.residual} if shard.residual and scheme.weights_are == "equal" else set()
    if saved not in (None, own) and (others := sorted(shard.held.keys() - agreed)):
        raise ValueError(
            f"the saved state is replica {saved}'s and this is replica {own}, and under {scheme}"
            f" each has its own {others[0]}; save every rank's state, as detonation.save and the"
            " trainers in detonation.integrations do"
        )


def _matching(
    state: Mapping[str, Tensor], shard: Shard, scheme: Scheme, version: int
) -> Mapping[str, Tensor]:
    if (layout := as_saved(shard.layout, version)) != shard.layout:
        weight = shard.zeros().to(shard.weight_dtype)
        old = Shard(shard.index, layout, weight, scheme)
        pieces = [(layout, weight, _matching(state, old, scheme, STATE_FORMAT))]
        return inherited(shard.index, shard.layout, weight, scheme, pieces)
    for name, held in shard.held.items():
        if getattr(state.get(name), "shape", None) != held.shape:
            raise ValueError(
                f"the saved state has no {name} of shape {tuple(held.shape)}"
                f" for tensor {shard.index}"
            )
    return state
