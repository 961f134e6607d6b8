"""Reads and writes one run's objects in an S3 bucket or a folder, through the library obstore.

Its errors quote the endpoint and sometimes the key, so none of their text is passed on.
"""

import hashlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from torch import Tensor

Value = TypeVar("Value")

FOLDER = "detonation-1"  # All that a run writes lies in here. The number is the format's version.
_PART_BYTES = 2**26  # A larger object is uploaded in parts.
_SMALL_BYTES, _DIGEST_BYTES = 2**16, 32
_SHORTEST_POLL, _LONGEST_POLL = 0.01, 1.0  # Seconds.


class Bucket:
    """A Bucket makes the requests to an object store, and repeats those that fail.

    A request is given up after `seconds` of silence. One that fails is repeated for
    `retry_seconds`, as long as it `is_wanted`, and then raises a `TimeoutError`.
    """

    def __init__(self, address: str, seconds: float, retry_seconds: float) -> None:
        self.address, self._retry_seconds = address, retry_seconds
        longest = timedelta(seconds=max(retry_seconds / 2, seconds))
        self._store = _open(address, timeout=longest, read_timeout=timedelta(seconds=seconds))
        # A server is silent for as long as an upload takes.
        self._for_uploads = _open(address, timeout=longest)

    def put(self, key: str, data: bytes, is_wanted: Callable[[], bool] = lambda: True) -> None:
        store = self._store if len(data) < _SMALL_BYTES else self._for_uploads
        self._retry(lambda: store.put(key, data, chunk_size=_PART_BYTES), is_wanted)

    def get(self, key: str, is_wanted: Callable[[], bool] = lambda: True) -> bytes | None:
        return self._retry(lambda: bytes(self._store.get(key).bytes()), is_wanted)

    def put_if_absent(self, key: str, record: object) -> Any:
        """Write a record as JSON unless there is one, and return the one that is there."""
        from obstore.exceptions import AlreadyExistsError

        data = json.dumps(record).encode()

        def create_or_get() -> bytes:
            with suppress(AlreadyExistsError):
                self._store.put(key, data, mode="create")
                return data
            with suppress(FileNotFoundError):
                return bytes(self._store.get(key).bytes())
            # S3 also refuses a write that meets another request, and it must then be repeated.
            raise ConnectionError

        return self._decode(key, self._retry(create_or_get))

    def read(self, key: str) -> Any:
        """Return the JSON record under this key, or None."""
        return self._decode(key, self.get(key))

    def versions(self, folder: str) -> dict[str, str | None]:
        """Return the keys in a folder, in order, each with a tag that changes at every write."""
        entries = self._retry(lambda: self._store.list(folder).collect()) or []
        return dict(sorted((entry["path"], entry["e_tag"]) for entry in entries))

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            self._retry(lambda: self._store.delete(keys))

    def check(self) -> float:
        """Refuse a store that cannot carry a run. Returns the seconds that a request takes."""
        probe = f"probes/{secrets.token_hex(8)}"
        self.versions("probes")  # Some servers would make a missing bucket for a write.
        self.put_if_absent(probe, "first")
        kept, started = self.put_if_absent(probe, "second"), time.monotonic()
        self.delete([probe])
        if kept != "first":
            raise ValueError(f"{self.address} ignores conditional writes, which a run relies on")
        return time.monotonic() - started

    def _decode(self, key: str, data: bytes | None) -> Any:
        try:
            return json.loads(data or "null")
        except ValueError:
            raise ValueError(f"the record {FOLDER}/{key} in {self.address} is damaged") from None

    def _retry(
        self, request: Callable[[], Value], is_wanted: Callable[[], bool] = lambda: True
    ) -> Value | None:
        """Return a request's result, or None if its object is missing."""
        from obstore import exceptions

        pause, deadline = 0.05, None
        while True:
            try:
                return request()
            except (exceptions.BaseError, OSError, NotImplementedError) as error:
                _raise_if_lasting(self.address, error)
                if isinstance(error, FileNotFoundError):
                    return None
            deadline = deadline or time.monotonic() + self._retry_seconds
            if time.monotonic() + pause > deadline or not is_wanted():
                raise TimeoutError(f"requests to {self.address} fail, or get no answer")
            time.sleep(pause)
            pause = min(2 * pause, 2.0)


def _open(address: str, **limits: timedelta) -> Any:
    try:
        from obstore.store import from_url
    except ImportError:
        raise ValueError(f"{address} needs obstore: install the 'bucket' extra") from None
    options: dict[str, Any] = {"mkdir": True}
    if address.startswith("s3:"):
        # Options for the client replace all that the library would read from the environment.
        allows_http = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("true", "1")
        options = {"client_options": {"allow_http": allows_http, **limits}}
        options["retry_config"] = {"max_retries": 0}
    try:
        return from_url(f"{address.rstrip('/')}/{FOLDER}", **options)
    except Exception:
        raise ValueError(f"cannot open {address}; check it, and the AWS_ variables") from None


def _raise_if_lasting(address: str, error: Exception) -> None:
    """Raise a plain error for a failure that no repetition would mend."""
    text = str(error)
    if "NoSuchBucket" in text:
        raise FileNotFoundError(f"the bucket of {address} does not exist") from None
    if any(sign in text for sign in ("401 Unauthorized", "403 Forbidden", "Permission denied")):
        raise PermissionError(f"{address} refuses this node; check its key and rights") from None
    if "builder error" in text:
        advice = "an endpoint with http:// needs AWS_ALLOW_HTTP=true"
        raise ValueError(f"no request to {address} can be made; {advice}") from None
    if isinstance(error, NotImplementedError) or "501 Not Implemented" in text:
        raise ValueError(f"{address} has no conditional writes, which a run relies on") from None


def poll_interval(waited: float) -> float:
    """Return the seconds to pause before polling again for an object, after `waited` seconds."""
    return min(max(waited / 20, _SHORTEST_POLL), _LONGEST_POLL)


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    """Return a SHA-256 checksum, followed by the tensors in the safetensors format."""
    from safetensors.torch import save

    data = save(dict(tensors))
    return hashlib.sha256(data).digest() + data


def deserialise(data: bytes) -> dict[str, Tensor] | None:
    """Undo `serialise`. It gives None if the data is cut short or changed."""
    from safetensors.torch import load

    body = data[_DIGEST_BYTES:]
    return load(body) if hashlib.sha256(body).digest() == data[:_DIGEST_BYTES] else None


def in_background(work: Callable[[], Value]) -> Future[Value]:
    """Run `work` in a daemon thread.

    Unlike a pool's threads, this one does not keep a process from ending if a request hangs.
    """
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="detonation-bucket", daemon=True).start()
    return future
