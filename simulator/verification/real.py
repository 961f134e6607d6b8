"""The adapter for real ranks: processes that talk through gloo and shard with FSDP2."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import detonation as dt
from reference import Setup
from reference.conformance.adapter import Shards
from reference.oracle import Gradients
from reference.wire import Array
from simulator.launch.team import Team
from simulator.verification.common import OurAdapter
from simulator.verification.rank import Rank
from simulator.verification.twins import Twins

MAX_RANKS = 16
_FORWARDED = ("DETONATION_KERNEL",)


class OnRealRanks(OurAdapter):
    """A process for each rank. Use it in a `with` block, or call `close`, to end them.

    `reload` goes through `state_dict`, or with `files` through the slower `dt.save` and `dt.load`.
    """

    def __init__(
        self,
        *schemes: dt.Scheme | str,
        meshes: Sequence[tuple[int, int]] | None = None,
        files: bool = False,
        timeout_seconds: float = 120,
        twins: Twins | None = None,
    ) -> None:
        super().__init__(*schemes, meshes=meshes, twins=twins)
        for replicas, shards in self.meshes:
            if replicas * shards > MAX_RANKS:
                raise ValueError(
                    f"a {replicas}x{shards} mesh needs over {MAX_RANKS} processes; "
                    "check it on virtual ranks"
                )
        self.files, self.timeout_seconds = files, timeout_seconds
        self._teams: dict[int, Team] = {}

    def supports(self, setup: Setup) -> bool:
        return setup.ranks <= MAX_RANKS

    def start(self, setup: Setup, weights: Sequence[Array]) -> None:
        super().start(setup, weights)
        if setup.ranks not in self._teams or not self._teams[setup.ranks].is_alive:
            self._teams[setup.ranks] = Team(setup.ranks, Rank, self.timeout_seconds)
        self._team = self._teams[setup.ranks]
        environment = {name: os.environ.get(name) for name in _FORWARDED}
        self._team.call("start", setup, self.backend_schemes, weights, environment)

    def step(self, gradients: Gradients, lrs: Sequence[float]) -> None:
        self._team.call("step", lrs, each=gradients)

    def state(self) -> Shards:
        return self._team.call("state")

    def payload_bytes(self) -> Sequence[int]:
        return self._team.call("payload_bytes")

    def reload(self) -> None:
        if not self.files:
            self._team.call("reload_state_dict")
        else:
            self.resize(self.setup.replicas)

    def resize(self, replicas: int) -> None:
        """As a run does that restarts from its checkpoint on other nodes."""
        with tempfile.TemporaryDirectory() as folder:
            self._team.call("save", Path(folder))
            if replicas != self.setup.replicas:
                zeros = [np.zeros(tensor.shape) for tensor in self.setup.tensors]
                self.start(replace(self.setup, replicas=replicas), zeros)
            self._team.call("load", Path(folder))

    def close(self) -> None:
        while self._teams:
            self._teams.popitem()[1].close()
