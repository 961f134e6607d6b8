"""What the adapters for virtual and for real ranks share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st

import detonation as dt
import reference
from detonation.driver import Layout, one_of
from reference import Setup
from reference.conformance import Adapter, strategies
from reference.conformance.promises import Promises
from reference.options import is_authored
from reference.wire import Array
from simulator.costs import Cluster, predict
from simulator.drivers.dry_run import dry_run
from simulator.verification.rank import DTYPES
from simulator.verification.twins import Twins, checked_twins, translate


class OurAdapter(Adapter):
    """Checks the `schemes` given, or all of ours. A bare name, as "demo", has generated options.

    `twins` maps a user's classes to their twins in NumPy, which then serve as their oracle.
    `device` is "cpu" or "cuda".
    """

    schemes: Mapping[str, st.SearchStrategy[Any]] = strategies.ALL_SCHEMES
    takes_any_options = True
    dtypes = tuple(DTYPES)

    def __init__(
        self,
        *schemes: dt.Scheme | str,
        meshes: Sequence[tuple[int, int]] | None = None,
        twins: Twins | None = None,
        device: str = "cpu",
    ) -> None:
        self.device = one_of("device", device, ("cpu", "cuda"))
        if device == "cuda" and not torch.cuda.device_count():
            raise ValueError("device is cuda, but torch finds no GPU here")
        self._twins = checked_twins(twins or {})
        if schemes:
            self.schemes = dict(map(self._row, schemes))
        if meshes is not None:
            if not meshes or not all(len(mesh) == 2 and min(mesh) >= 1 for mesh in meshes):
                raise ValueError(f"meshes must list (replicas, shards) pairs, not {meshes!r}")
            self.meshes = tuple(meshes)

    def start(self, setup: Setup, weights: Sequence[Array]) -> None:
        self.setup = setup
        self.backend_schemes = [self._as_backend(tensor.scheme) for tensor in setup.tensors]

    def promises(self, setup: Setup, i: int) -> Promises:
        """The specification's, or for a user's scheme what it declares."""
        usual, tensor = super().promises(setup, i), setup.tensors[i]
        if isinstance(tensor.scheme, reference.Scheme) and not is_authored(tensor.scheme):
            return usual
        scheme, layout = self._as_backend(tensor.scheme), Layout.of(tensor.shape, 0, setup.shards)
        states = dt.Shard(i, layout, torch.zeros(layout.shape), scheme).declared
        copies = [
            name for name, state in states.items() if state.agreed and state.start == "weights"
        ]
        agreed = {name for name, state in states.items() if state.agreed}
        agreed |= {"x"} if scheme.weights_are == "equal" else set()
        sizes = [own.size for own in setup.tensors if own.scheme == tensor.scheme]
        timings = [stage.timing for stage in scheme.stages(sizes)]
        return replace(
            usual,
            agreed=(lambda name, steps: name in agreed) if agreed else None,
            moving=("x", *copies),
            period=max((max(t.period, t.first + 1) for t in timings), default=1),
            cycle=math.lcm(*(timing.period for timing in timings)),
            warm_up=max((t.first + 1 - t.period + t.delay for t in timings), default=0),
            ledger=usual.ledger if usual.ledger and usual.ledger.state in states else None,
        )

    def predicted_bytes(self) -> Mapping[str, float]:
        R, S = self.setup.replicas, self.setup.shards
        shapes, schemes = [tensor.shape for tensor in self.setup.tensors], self.backend_schemes
        plans = [dry_run(shapes, schemes, replicas=R, shards=S, shard=s) for s in range(S)]
        return {
            "the dry run": max(plan.payload_bytes for plan in plans),
            "predict": predict(shapes, schemes, Cluster(nodes=R, gpus_per_node=S)).payload_bytes,
        }

    def _row(self, scheme: dt.Scheme | str) -> tuple[str, st.SearchStrategy[Any]]:
        if isinstance(scheme, str) and scheme in strategies.ALL_SCHEMES:
            return scheme, strategies.ALL_SCHEMES[scheme]
        scheme = dt.parse_scheme(scheme)
        return str(scheme), st.just(translate(scheme, dt, reference, self._twins))

    def _as_backend(self, scheme: object) -> dt.Scheme:
        return translate(scheme, reference, dt, {twin: ours for ours, twin in self._twins.items()})
