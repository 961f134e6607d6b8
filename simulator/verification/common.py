"""What the adapters for virtual and for real ranks share."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import ModuleType
from typing import Any

from hypothesis import strategies as st

import detonation as dt
import reference
from reference import Setup
from reference.conformance import Adapter, strategies
from reference.wire import Array
from simulator.costs import Cluster, predict
from simulator.drivers.dry_run import dry_run


def translate(value: Any, source: ModuleType, target: ModuleType) -> Any:
    """A scheme or rule of one package as the other's. Anything else, such as a user's, stays.

    >>> print(translate(reference.DiLoCo(compress=reference.DeMo(topk=8)), reference, dt))
    diloco:compress=demo(topk=8)
    """
    name = type(value).__name__
    if type(value) is not getattr(source, name, None):
        return value
    defaults = type(value)()
    changed = {
        field.name: translate(getattr(value, field.name), source, target)
        for field in fields(value)
        if getattr(value, field.name) != getattr(defaults, field.name)
    }
    return getattr(target, name)(**changed)


def _row(scheme: dt.Scheme | str) -> tuple[str, st.SearchStrategy[Any]]:
    if isinstance(scheme, str) and scheme in strategies.SCHEMES:
        return scheme, strategies.SCHEMES[scheme]
    scheme = dt.parse_scheme(scheme)
    return str(scheme), st.just(translate(scheme, dt, reference))


class OurAdapter(Adapter):
    """Checks the `schemes` given, or all of ours. A bare name, as "demo", has generated options."""

    takes_any_options = True

    def __init__(
        self, *schemes: dt.Scheme | str, meshes: Sequence[tuple[int, int]] | None = None
    ) -> None:
        if schemes:
            self.schemes = dict(map(_row, schemes))
        if meshes is not None:
            if not meshes or not all(len(mesh) == 2 and min(mesh) >= 1 for mesh in meshes):
                raise ValueError(f"meshes must list (replicas, shards) pairs, not {meshes!r}")
            self.meshes = tuple(meshes)

    def start(self, setup: Setup, weights: Sequence[Array]) -> None:
        self.setup = setup
        self.backend_schemes = [translate(t.scheme, reference, dt) for t in setup.tensors]

    def predicted_bytes(self) -> Mapping[str, float]:
        R, S = self.setup.replicas, self.setup.shards
        shapes, schemes = [tensor.shape for tensor in self.setup.tensors], self.backend_schemes
        plans = [dry_run(shapes, schemes, replicas=R, shards=S, shard=s) for s in range(S)]
        return {
            "the dry run": max(plan.payload_bytes for plan in plans),
            "predict": predict(shapes, schemes, Cluster(nodes=R, gpus_per_node=S)).payload_bytes,
        }
