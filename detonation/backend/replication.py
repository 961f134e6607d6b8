"""Makes ranks' copies of tensors equal, and sends only those whose checksums differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from detonation.backend.agreement import Axes, gather, real_axes
from detonation.core.layout import working_dtype

BUCKET_ELEMENTS = 2**24
_CHECKSUM_SLAB = 2**18
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksum(tensor: Tensor) -> Tensor:
    """64 bits that depend on every bit of the tensor and on its place, computed on its device."""
    words = tensor.detach().contiguous().view(-1)
    words = words.view(_WORDS.get(words.element_size(), torch.int32))
    multipliers = _multipliers(words.device)
    total = multipliers.new_zeros(())
    for slab in words.split(_CHECKSUM_SLAB):
        total = total * multipliers[-1] + (slab * multipliers[: len(slab)]).sum()
    return total


def differing(tensors: Mapping[str, Tensor], axes: Axes) -> list[str]:
    """The tensors that all ranks of the mesh hold in one shape, but not with the same bits."""
    if not real_axes(axes):
        return []
    sums = {name: checksum(tensor) for name, tensor in tensors.items()}
    own = {name: (tuple(tensors[name].shape), int(total)) for name, total in sums.items()}
    ranks = list(gather(own, axes).values())
    return [
        name
        for name in ranks[0]
        if all(name in other and other[name][0] == ranks[0][name][0] for other in ranks)
        and any(other[name] != ranks[0][name] for other in ranks)
    ]


def take_from_first(
    tensors: Mapping[str, Tensor], group: dist.ProcessGroup, device: torch.device
) -> None:
    """Give every rank of the group the values of its first."""
    unequal = [tensors[name] for name in differing(tensors, [group])]
    broadcast = partial(dist.broadcast, group=group, group_src=0)
    in_buckets(unequal, device, lambda flat: broadcast(flat.view(torch.uint8)))


def average(tensors: Sequence[Tensor], axes: Axes, device: torch.device) -> None:
    """Replace each tensor by its mean over the mesh, summed in float32 or wider."""

    def reduce(flat: Tensor) -> None:
        wide = flat.to(working_dtype(flat.dtype))
        for group in real_axes(axes):
            dist.all_reduce(wide.div_(group.size()), group=group)
        flat.copy_(wide)

    in_buckets(tensors, device, reduce)


def in_buckets(
    tensors: Sequence[Tensor], device: torch.device, change: Callable[[Tensor], object]
) -> None:
    """Change tensors in place, many at a time, since each collective costs a round trip."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bucket])
        change(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, size = [], 0
        for tensor in tensors:
            if tensor.dtype == dtype:
                bucket.append(tensor)
                size += tensor.numel()
            if size >= BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
        if size:
            yield bucket


@cache
def _multipliers(device: torch.device) -> Tensor:
    """Odd, so that no change to a single word can cancel."""
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(2**62, (_CHECKSUM_SLAB + 1,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)
