"""The one fixed point of an elastic run: torch's key-value store, and torch's rendezvous on it."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from detonation.backend.elastic.options import Elastic
from detonation.settings.checks import whole_number

# What a lost connection surfaces as, from the store, from gloo and from torch's rendezvous.
NETWORK_ERRORS = (RuntimeError, OSError, ValueError)


def serve(host: str, port: int) -> dist.TCPStore:
    """A store that listens on this address alone, for as long as it is kept. Port 0 is any."""
    whole_number("the port", port, 0, 65535)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Left to itself, the store would listen on every interface.
    port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )


class Line:
    """One thread's connection to the store. It is kept, since each new one asks DNS for names,
    which can take longer than a meeting waits."""

    def __init__(self, elastic: Elastic) -> None:
        self._where = elastic.host, elastic.port
        self._store: Any = None
        self.here = ""  # The address from which this node reaches the rendezvous.

    def store(self, seconds: float) -> Any:
        """A connection that has just worked, and that waits so long for an answer."""
        limit = timedelta(seconds=seconds)
        if self._store is not None:
            with suppress(*NETWORK_ERRORS):
                self._store.set_timeout(limit)
                self._store.check(["roster"])
                return self._store
        self._store = None
        # torch would keep trying, and print a stack trace each time.
        with socket.create_connection(self._where, min(seconds, 5)) as probe:
            self.here, (host, port, *_) = probe.getsockname()[0], probe.getpeername()
        self._store = dist.TCPStore(host, port, timeout=limit, wait_for_workers=False)
        return self._store

    def open_early(self) -> None:
        if self._store is None:
            with suppress(*NETWORK_ERRORS):
                self.store(30)


def meet(store: dist.Store, name: str, card: str, invited: int, patience: float) -> list[str]:
    """The cards of those who came to the meeting `name`, alike for all of them.

    It begins when all who are `invited` have come, or `patience` seconds after the first.
    """
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
        DynamicRendezvousHandler,
        RendezvousTimeout,
    )

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Or a member would open a second store.
    wait = timedelta(seconds=patience)
    try:
        handler = DynamicRendezvousHandler.from_backend(
            name,
            store,
            C10dRendezvousBackend(store, name),
            min_nodes=1,
            max_nodes=invited,
            local_addr=os.urandom(8).hex(),  # It only has to tell the nodes apart.
            timeout=RendezvousTimeout(join=wait + timedelta(seconds=2), last_call=wait),
            keep_alive_interval=3600,  # Each meeting is used once, so nobody needs keeping alive.
        )
        # It calls inspect.stack() at every turn, which takes seconds on a program's own stack.
        with ThreadPoolExecutor(1) as thread:
            met = thread.submit(handler.next_rendezvous).result()
    except RendezvousError as error:
        raise ConnectionError(f"the meeting failed: {error}") from error
    met.store.set(f"card/{met.rank}", card)
    return [
        own.decode() for own in met.store.multi_get([f"card/{n}" for n in range(met.world_size)])
    ]
