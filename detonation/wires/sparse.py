"""Messages of packed indices, each below `places`, followed by their values on some wire."""

import torch
from torch import Tensor

from detonation.core.wire import Wire
from detonation.kernels.packing import index_bits, pack, packed_bytes, unpack


def send(indices: Tensor, places: int, values: Tensor, wire: Wire) -> tuple[Tensor, Tensor | None]:
    """The message, and what it drops of the values if that is to be kept."""
    tail, dropped = wire.send(values)
    return torch.cat([pack(indices, index_bits(places)), tail]), dropped


def receive(messages: Tensor, places: int, count: int, wire: Wire) -> tuple[Tensor, Tensor]:
    """The indices and values of gathered messages, with a row for each replica."""
    head = packed_bytes(count, index_bits(places))
    indices = unpack(messages[:, :head], index_bits(places), count)
    return indices, wire.receive(messages[:, head:], count)


def narrow(message: Tensor, count: int, wire: Wire) -> Tensor:
    """A message of `count` float32 values, as one for a wire that drops its error."""
    if getattr(wire, "dtype", None) == torch.float32:
        return message
    head = len(message) - 4 * count
    values = message[head:].clone().view(torch.float32)  # The copy aligns them.
    return torch.cat([message[:head], wire.send(values)[0]])
