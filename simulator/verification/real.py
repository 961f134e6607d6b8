"""Adapts real ranks to the kit. They talk through gloo or NCCL, and shard with FSDP2."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import detonation as dt
from reference import Setup
from reference.conformance.adapter import Shards, after_resize
from reference.oracle import Gradients
from reference.wire import Array
from simulator.launch.team import Team
from simulator.verification.common import BackendAdapter
from simulator.verification.rank import Rank
from simulator.verification.twins import Twins

MAX_RANKS = 16
# Workers outlive a run, so they are sent these environment variables at the start of each.
_FORWARDED = ("DETONATION_KERNEL",)


class OnRealRanks(BackendAdapter):
    """OnRealRanks checks our backend with a process for each rank.

    Use it in a `with` block, or call `close`, to end the processes.

    Args:
        schemes, meshes, twins: As for `OnVirtualRanks`. A mesh may have up to 16 ranks.
        files: Whether `reload` goes through `dt.save` and `dt.load`, and not `state_dict`.
        timeout_seconds: After which a rank counts as hung.
        device: On "cuda", ranks meet through NCCL if each has a GPU, or else share one over gloo.

    >>> with OnRealRanks("demo", meshes=[(2, 2)]) as adapter:
    ...     list(adapter.schemes)
    ['demo']
    """

    def __init__(
        self,
        *schemes: dt.Scheme | str,
        meshes: Sequence[tuple[int, int]] | None = None,
        files: bool = False,
        timeout_seconds: float = 120,
        twins: Twins | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(*schemes, meshes=meshes, twins=twins, device=device)
        for replicas, shards in self.meshes:
            if replicas * shards > MAX_RANKS:
                raise ValueError(
                    f"a {replicas}x{shards} mesh needs over {MAX_RANKS} processes; "
                    "check it on virtual ranks"
                )
        self.files, self.timeout_seconds = files, timeout_seconds
        self._teams: dict[int, Team] = {}
        self._queued: list[list[Any]] = []

    def supports(self, setup: Setup) -> bool:
        return setup.ranks <= MAX_RANKS and super().supports(setup)

    def start(self, setup: Setup, weights: Sequence[Array]) -> None:
        super().start(setup, weights)
        if setup.ranks not in self._teams or not self._teams[setup.ranks].is_alive:
            rank, gpus = partial(Rank, self.device), self.device == "cuda"
            self._teams[setup.ranks] = Team(
                setup.ranks, rank, self.timeout_seconds, gpus=gpus, tiny_steps=True
            )
        self._team = self._teams[setup.ranks]
        environment = {name: os.environ.get(name) for name in _FORWARDED}
        self._team.call("start", setup, self.backend_schemes, _to_float32(weights), environment)
        self._steps, self._queued = 0, []

    def step(self, gradients: Gradients, lrs: Sequence[float]) -> None:
        """Queue a step. Late in a run they go in batches, since a call costs as much as a step."""
        self._steps += 1
        self._queued.append([(_to_float32(rank_gradients), lrs) for rank_gradients in gradients])
        if len(self._queued) > self._steps // 16:
            self._flush_steps()

    def state(self) -> Shards:
        return self._call("state")

    def payload_bytes(self) -> Sequence[int]:
        return self._call("payload_bytes")

    def reload(self) -> None:
        if not self.files:
            self._call("reload_state_dict")
        else:
            self.resize(self.setup.replicas)

    def resize(self, replicas: int) -> None:
        """Save a checkpoint and load it on this many replicas, as a restarted run does."""
        with tempfile.TemporaryDirectory() as folder:
            self._call("save", Path(folder))
            if replicas != self.setup.replicas:
                zeros = [np.zeros(tensor.shape) for tensor in self.setup.tensors]
                self.start(self.setup.among(after_resize(self.setup, replicas)), zeros)
            self._call("load", Path(folder))

    def close(self) -> None:
        while self._teams:
            self._teams.popitem()[1].close()

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method on every rank, after any queued steps, and return their results."""
        self._flush_steps()
        return self._team.call(method, *arguments)

    def _flush_steps(self) -> None:
        queued, self._queued = self._queued, []
        if queued:
            self._team.call("steps", each=list(zip(*queued, strict=True)))


def _to_float32(arrays: Sequence[Array | None]) -> list[Any]:
    """Convert arrays to float32 for the slow pipes. They hold only float32 numbers anyway."""
    return [None if array is None else array.astype(np.float32) for array in arrays]
