"""What passes between members outside a step. It is all plain tensors: nothing is unpickled."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detonation.backend.elastic.link import Link
from detonation.backend.replication import checksum, in_buckets
from detonation.core.layout import working_dtype

_HOST = torch.device("cpu")


def tell(link: Link, news: Any, sender: int) -> Any:
    """The sender's `news`, which JSON can hold. It is one's own if the link breaks."""
    text = torch.tensor(list(json.dumps(news).encode()), dtype=torch.uint8)
    length = int(link.gather(torch.tensor([len(text)]))[sender])
    received = text if link.replica == sender else text.new_empty(length)
    link.pass_on(received, sender, [peer for peer in range(link.replicas) if peer != sender])
    return json.loads(bytes(received.tolist())) if link.is_intact else news


def checksums(link: Link, tensors: Sequence[Tensor]) -> list[list[int] | None]:
    """Each member's for each tensor, or None where sizes differ, as those of a cache may."""
    own = [number for tensor in tensors for number in (int(checksum(tensor)), tensor.numel())]
    rows = link.gather(torch.tensor(own)).view(link.replicas, -1, 2).permute(1, 2, 0).tolist()
    return [sums if len(set(sizes)) == 1 else None for sums, sizes in rows]


def hand_over(link: Link, tensors: Sequence[Tensor], holders: Sequence[int]) -> None:
    """Give all other members the holders' mean, which is exact where the holders agree."""
    newcomers = [peer for peer in range(link.replicas) if peer not in holders]
    copied: list[Tensor] = []
    averaged: list[Tensor] = []
    for tensor, sums in zip(tensors, checksums(link, tensors), strict=True):
        if sums is None or len(set(sums)) == 1:
            continue
        is_agreed = len({sums[holder] for holder in holders}) == 1
        (copied if is_agreed or not tensor.is_floating_point() else averaged).append(tensor)
    in_buckets(copied, _HOST, lambda flat: link.pass_on(flat, holders[0], newcomers))

    def average(flat: Tensor) -> None:
        share = flat.to(working_dtype(flat.dtype)) / len(holders)
        if link.replica in holders:
            link.sum(share)
        else:
            flat.copy_(link.sum(share.zero_()))

    in_buckets(averaged, _HOST, average)


def means(link: Link, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """The members' mean of each tensor in which they differ."""
    pairs = zip(tensors, checksums(link, tensors), strict=True)
    unequal = [tensor for tensor, sums in pairs if sums and len(set(sums)) > 1]
    found = [tensor.to(working_dtype(tensor.dtype), copy=True) for tensor in unequal]
    in_buckets(found, _HOST, lambda flat: flat.copy_(link.sum(flat.div_(link.replicas))))
    return dict(zip(unequal, found, strict=True))
