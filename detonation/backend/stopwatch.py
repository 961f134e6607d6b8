"""Times a rank's waits for collectives."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """On a GPU it is the stream that waits and not the host, so events on the stream are timed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._spans: deque[tuple[torch.Event, torch.Event]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type == "cuda":
            start = self._mark()
            yield
            self._spans.append((start, self._mark()))
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def take(self, block: bool) -> float:
        """The seconds since the last call. Unless it may `block`, only of waits that are over."""
        seconds, self._seconds = self._seconds, 0.0
        while self._spans and (block or self._spans[0][1].query()):
            start, end = self._spans.popleft()
            end.synchronize()
            seconds += start.elapsed_time(end) / 1e3
        return seconds

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event
