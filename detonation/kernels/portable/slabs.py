"""DeMo's transforms on one slab, whose equal blocks are a strided view."""

import torch
from torch import Tensor

from detonation.kernels.bases import Basis
from detonation.kernels.kept import Kept
from detonation.kernels.tiling import Slab


def accumulate(
    slab: Slab, basis: Basis, elements: Tensor, coefficients: Tensor, beta: float
) -> None:
    """coefficients = beta * coefficients + the transform of this slab of `elements`."""
    x = slab.tiles(elements)
    if basis.name == "identity":
        torch.add(x, coefficients.view(x.shape), alpha=beta, out=coefficients.view(x.shape))
        return
    if slab.height > 1:
        bands = basis.matrix(slab.height, x) @ slab.window(elements).unflatten(0, (slab.down, -1))
        x = bands.view(slab.down, slab.height, slab.across, slab.width).transpose(1, 2)
    rows = x.reshape(-1, slab.width)
    coefficients.view(rows.shape).addmm_(rows, basis.matrix(slab.width, x).T, beta=beta)


def inverse(slab: Slab, basis: Basis, coefficients: Tensor) -> Tensor:
    """The elements, block after block."""
    x = coefficients.view(slab.blocks, slab.height, slab.width)
    if basis.name == "identity":
        return x
    x = x @ basis.matrix(slab.width, x)
    return basis.matrix(slab.height, x).T @ x if slab.height > 1 else x


def decode(kept: Kept) -> Tensor:
    """The `inverse` of the replicas' average on a tiling of one slab, as a matrix."""
    tiling, basis, indices, values, by_senders = kept
    (slab,), replicas, size = tiling.slabs, len(indices), tiling.size
    indices = indices.view(replicas, slab.blocks, slab.keep)
    firsts = torch.arange(0, size, slab.height * slab.width, device=indices.device)
    places = (indices + firsts[:, None]).flatten(1)
    if basis.name == "identity" or replicas * slab.keep > min(slab.height, slab.width):
        return slab.as_matrix(inverse(slab, basis, average(places, values, size, by_senders)))
    # With so few coefficients, a sum of products of basis rows beats a transform. Every sender
    # carries an equal part of the average, which is found in a scratch that is mostly untouched.
    sent = places.view(indices.shape).transpose(0, 1).flatten()
    scratch, ones = values.new_empty(size), values.new_ones(1).expand(len(sent))
    senders = scratch.index_fill_(0, sent, 0).index_add_(0, sent, ones).index_select(0, sent)
    totals = _add_in_order(scratch.index_fill_(0, sent, 0), places, values).index_select(0, sent)
    parts = totals / (senders * (senders if by_senders else replicas))
    del scratch
    sent, shape = indices.transpose(0, 1).flatten(), (slab.blocks, replicas * slab.keep, -1)
    left = basis.matrix(slab.height, values).index_select(0, sent // slab.width)
    right = basis.matrix(slab.width, values).index_select(0, sent % slab.width)
    return slab.as_matrix(left.mul_(parts[:, None]).view(shape).mT @ right.view(shape))


def average(places: Tensor, values: Tensor, size: int, by_senders: bool) -> Tensor:
    """Of the replicas' sparse vectors, which are the rows of `places` and `values`."""
    totals = _add_in_order(values.new_zeros(size), places, values)
    if not by_senders:
        return totals.div_(len(places))
    ones = values.new_ones(1).expand(places.numel())
    return totals.div_(values.new_zeros(size).index_add_(0, places.view(-1), ones).clamp_(min=1))


def _add_in_order(totals: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """One replica at a time: its places are distinct, so the order of each sum is fixed."""
    for own_places, own_values in zip(places, values, strict=True):
        totals.index_add_(0, own_places, own_values)
    return totals
