"""Ends the process group when a rank's process exits, without hanging the ranks that go on.

NCCL's orderly shutdown needs every rank. One that calls it alone stays alive, so neither its peers
nor torchrun learn that it has stopped. An abort needs no other rank, but cuts off whatever is in
flight. Python does not tell an exit handler about `sys.exit`, so a rank first finishes its own
collectives, and then asks through the store whether the others are exiting too.
"""

import sys
import time
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from detonation.backend.transport import wait_for_pending

# How long a rank waits for the others to exit. Its last bytes also leave NCCL's buffers meanwhile.
GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.05


def shut_down() -> None:
    """End the default process group. Each rank calls this at exit, whether or not the others do."""
    if not dist.is_initialized():
        return
    has_crashed = hasattr(sys, "last_value")  # Python sets it when an exception goes uncaught.
    if dist.get_backend() == "nccl":
        _shut_down_nccl(has_crashed)
        return
    # gloo's shutdown waits for no rank, not even one that is still receiving from this one.
    if not has_crashed:
        wait_for_pending()
    dist.destroy_process_group()


def _shut_down_nccl(has_crashed: bool) -> None:
    is_orderly = False
    try:
        if not has_crashed:
            # Healthy peers can finish all of this, since they need nothing further from this rank.
            wait_for_pending()
            torch.cuda.synchronize()
            with suppress(dist.DistError):  # The store goes down with the rank that serves it.
                is_orderly = _all_ranks_exit(distributed_c10d._get_default_store())
    finally:
        if is_orderly:
            dist.destroy_process_group()
        else:
            distributed_c10d._abort_process_group()


def _all_ranks_exit(store: dist.Store) -> bool:
    """Return whether all ranks come here within the grace period. They all get the same answer.

    The first verdict stands. Otherwise a late rank would find that all have come, and begin an
    orderly shutdown with ranks that have already aborted.
    """
    is_last = store.add("shutdown/arrivals", 1) == dist.get_world_size()
    deadline = time.monotonic() + GRACE_SECONDS
    while not is_last and not store.check(["shutdown/verdict"]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    proposal = "orderly" if is_last else "abort"
    return store.compare_set("shutdown/verdict", "", proposal) == b"orderly"
