"""Stamps an optimizer's state dict, and checks that it belongs to this rank before it is used."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

from torch import Tensor, nn

from detonation.backend.former_kinds import former_kinds
from detonation.backend.resharding import reshard_state
from detonation.backend.runner import EngineRunner
from detonation.backend.transport import GroupTransport
from detonation.core.engine import Traffic
from detonation.core.layout import Layout
from detonation.core.scheme import Scheme, parse_scheme
from detonation.core.shard import Shard
from detonation.settings.roles import Kind
from detonation.settings.text import bare_text, portable_text, warn_if_ambiguous

STATE_FORMAT = 3
BARE_NAMES_FORMAT = 2  # The last whose texts did not tell a user's class from a built-in.
# A group's "shard" goes on to list its tensors' kinds. With a key of their own, torch's helpers
# would ask every older state for that key, and fail.
_KINDS = ", kinds "
_UNKNOWN = "-"  # Such as that of a frozen tensor.


def stamp(transport: GroupTransport) -> dict[str, Any]:
    """Return the entries by which a parameter group says which rank and format it is from."""
    shard = f"{transport.shard} of {transport.shards}"
    return {"format": STATE_FORMAT, "shard": shard, "replica": transport.replica}


def stamp_with_kinds(
    transport: GroupTransport, group: Mapping[str, Any], kinds: Mapping[Tensor, Kind]
) -> dict[str, Any]:
    """Return a group's stamp, with its tensors' kinds if its scheme may choose by them."""
    entries = stamp(transport)
    if _chooses(group):
        entries["shard"] += _KINDS + " ".join(kinds.get(p, _UNKNOWN) for p in group["params"])
    return entries


def complete_state_dict(
    saved: dict[str, Any], groups: Sequence[Mapping[str, Any]], runner: EngineRunner
) -> dict[str, Any]:
    """Add the step, the counters and each group's stamp to torch's state dict, and return it."""
    engine, kinds = runner.engine, runner.assignment.kinds
    step = {"step": engine.steps_taken}
    saved["state"] = {number: state | step for number, state in saved["state"].items()}
    # In the groups, because torch's state-dict helpers drop any other top-level entry.
    counters = step | {"nonfinite_gradients": engine.nonfinite_gradients}
    for group, live in zip(saved["param_groups"], groups, strict=True):
        group |= stamp_with_kinds(runner.transport, live, kinds)
        group["scheme"] = portable_text(parse_scheme(group["scheme"]))
        group["counters"] = counters | asdict(engine.traffic)
    return saved


class CheckedState:
    """A CheckedState is a state dict that has been found to fit a rank, and is ready to load.

    Making one changes nothing, so a state that is refused leaves the optimizer as it was.
    """

    def __init__(
        self, saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], runner: EngineRunner
    ) -> None:
        self._runner = runner
        self._kinds = _saved_kinds(saved["param_groups"], groups, runner.model)
        schemes = runner.schemes_to_resume(self._kinds)
        self._trained = list(schemes.items())
        self._reassigned = [p for p, scheme in runner.trained if scheme != schemes[p]]
        # Unlike a change of groups, this sends nothing, and leaves loaded weights alone.
        self._engine = runner.new_engine(self._trained) if self._reassigned else runner.engine
        shards = dict(zip(schemes, self._engine.shards, strict=True))
        self._states = _matching_states(saved, groups, shards, schemes, stamp(runner.transport))
        self._step, self._counters = _saved_counters(saved)

    def load_into(self, state: MutableMapping[Tensor, Any]) -> None:
        """Overwrite the rank's states and counters, and enter them in the optimizer's `state`."""
        runner, engine = self._runner, self._engine
        runner.engine, runner.trained = engine, self._trained
        runner.assignment.load_kinds(self._kinds, self._reassigned)
        for parameter, shard in runner.shards.items():
            state[parameter] = shard.held
            for name, held in shard.held.items():
                held.copy_(self._states[parameter][name])
        engine.steps_taken = self._step
        engine.nonfinite_gradients = self._counters.pop("nonfinite_gradients")
        runner.count_waits(block=True)  # Earlier waits must not be added to the saved traffic.
        engine.traffic = Traffic(**self._counters)


def _saved_kinds(
    saved_groups: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, Any]], model: nn.Module
) -> dict[Tensor, Kind]:
    """Return the kinds by which the schemes of a saved state chose."""
    if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
        raise ValueError("the saved state has other parameter groups than this optimizer")
    kinds: dict[Tensor, Any] = {}
    for saved, live in zip(saved_groups, groups, strict=True):
        if saved.get("format") in (1, 2):
            kinds |= unstored_kinds([live], model)
        elif saved.get("format") != STATE_FORMAT:
            raise ValueError(
                f"the saved state has format {saved.get('format')}, not {STATE_FORMAT} or earlier"
            )
        elif words := str(saved.get("shard")).partition(_KINDS)[2].split():
            if len(words) != len(live["params"]) or set(words) - {*get_args(Kind), _UNKNOWN}:
                raise ValueError(f"the saved state does not give each tensor a kind: {words}")
            kinds |= dict(zip(live["params"], words, strict=True))
    return {parameter: kind for parameter, kind in kinds.items() if kind != _UNKNOWN}


def _saved_counters(state_dict: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """Return the step at which a state was saved, and its other counters."""
    counters = dict(state_dict["param_groups"][0]["counters"])
    # Flattening drops the step from the states, and format 1 has it only there.
    first_state: Mapping[str, Any] = next(iter(state_dict["state"].values()), {})
    step = first_state.get("step", counters.pop("step", None))
    if step is None:
        raise ValueError("the saved state does not say at which step it was saved")
    return int(step), counters


def unstored_kinds(groups: Sequence[Mapping[str, Any]], model: nn.Module) -> dict[Tensor, Kind]:
    """Return the kinds by which these groups' schemes chose in formats 1 and 2."""
    trained = [p for group in filter(_chooses, groups) for p in group["params"] if p.requires_grad]
    kinds = former_kinds(model) if trained else {}
    return {parameter: kinds[parameter] for parameter in trained if parameter in kinds}


def _chooses(group: Mapping[str, Any]) -> bool:
    """Return whether the group's scheme may give some of its tensors another scheme."""
    return type(parse_scheme(group["scheme"])).for_tensors is not Scheme.for_tensors


def as_saved(layout: Layout, version: int) -> Layout:
    """Return the layout that a save of this format used. Format 1 viewed a stack as one matrix."""
    return replace(layout, may_stack=False) if version == 1 and layout.is_stack else layout


def _matching_states(
    state_dict: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    shards: Mapping[Tensor, Shard],
    schemes: Mapping[Tensor, Scheme],
    live_stamp: Mapping[str, Any],
) -> dict[Tensor, Mapping[str, Tensor]]:
    """Return each trained parameter's saved state, checked and in today's format.

    Call `_saved_kinds` first, which checks the format and the sizes of the groups.
    """
    states = {}
    for saved, live in zip(state_dict["param_groups"], groups, strict=True):
        if (saved_shard := str(saved.get("shard")).partition(_KINDS)[0]) != live_stamp["shard"]:
            raise ValueError(f"the saved state has shard {saved_shard}, not {live_stamp['shard']}")
        _require_same_scheme(saved, live["scheme"])
        for number, parameter in zip(saved["params"], live["params"], strict=True):
            if shard := shards.get(parameter):
                scheme = schemes[parameter]
                _require_same_replica(saved.get("replica"), live_stamp["replica"], shard, scheme)
                # torch's helpers may drop the entry of a tensor that keeps no state.
                state = state_dict["state"].get(number, {})
                if shard.held and number not in state_dict["state"]:
                    raise ValueError(f"the saved state has nothing for tensor {shard.index}")
                states[parameter] = _matching(state, shard, scheme, saved["format"])
    return states


def _require_same_scheme(saved: Mapping[str, Any], live: Scheme | str) -> None:
    text, scheme = saved.get("scheme"), parse_scheme(live)
    is_bare = saved["format"] <= BARE_NAMES_FORMAT
    # A group's scheme may have been set as text, which earlier formats stored as it was typed.
    if is_bare and text in (live, bare_text(scheme)):
        warn_if_ambiguous(scheme)
    elif text != portable_text(scheme):
        raise ValueError(f"the saved state has scheme {text}, not {portable_text(scheme)}")


def _require_same_replica(saved: int | None, replica: int, shard: Shard, scheme: Scheme) -> None:
    """Refuse another replica's state, if the scheme has state that differs between replicas.

    Format 1 names no replica. State on which all replicas agree may come from any.
    """
    agreed = {name for name, state in shard.declared.items() if state.agreed}
    agreed |= {shard.residual} if shard.residual and scheme.weights_are == "equal" else set()
    if saved not in (None, replica) and (others := sorted(shard.held.keys() - agreed)):
        raise ValueError(
            f"the saved state is replica {saved}'s and this is replica {replica}, and under"
            f" {scheme} each has its own {others[0]}; save every rank's state, as detonation.save"
            " and the trainers in detonation.integrations do"
        )


def _matching(
    state: Mapping[str, Tensor], shard: Shard, scheme: Scheme, version: int
) -> Mapping[str, Tensor]:
    """Return one tensor's saved state in today's layout, after checking its shapes."""
    if (layout := as_saved(shard.layout, version)) != shard.layout:
        weight = shard.zeros().to(shard.weight_dtype)
        old = Shard(shard.index, layout, weight, scheme)
        pieces = [(layout, weight, _matching(state, old, scheme, STATE_FORMAT))]
        return reshard_state(shard.index, shard.layout, weight, scheme, pieces)
    for name, held in shard.held.items():
        if getattr(state.get(name), "shape", None) != held.shape:
            raise ValueError(
                f"the saved state has no {name} of shape {tuple(held.shape)}"
                f" for tensor {shard.index}"
            )
    return state
