"""DeMo's transforms on one slab, whose equal blocks are a strided view."""

import torch
from torch import Tensor

from detonation.kernels.bases import Basis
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


def decode(slab: Slab, basis: Basis, indices: Tensor, values: Tensor, by_senders: bool) -> Tensor:
    """The `inverse` of the replicas' average."""
    replicas = len(indices)
    terms = replicas * slab.keep
    indices = indices.long().view(replicas, slab.blocks, slab.keep)
    totals, senders = _sum_by_index(slab, indices, values.view(indices.shape))
    if basis.name == "identity" or terms > min(slab.height, slab.width):
        return inverse(slab, basis, totals.div_(senders.clamp_(min=1) if by_senders else replicas))
    # So few coefficients that a sum of products of basis rows is cheaper than a transform. Each
    # sender carries an equal part of the average.
    sent = indices.transpose(0, 1).flatten(1)
    counts = senders.gather(1, sent)
    parts = totals.gather(1, sent) / (counts * (counts if by_senders else replicas))
    left = basis.matrix(slab.height, values).index_select(0, sent.flatten() // slab.width)
    right = basis.matrix(slab.width, values).index_select(0, sent.flatten() % slab.width)
    left = left.mul_(parts.view(-1, 1)).view(slab.blocks, terms, slab.height)
    return left.mT @ right.view(slab.blocks, terms, slab.width)


def _sum_by_index(slab: Slab, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For every coefficient of every block, the sum of what was sent and the number of senders."""
    totals, senders = values.new_zeros(2, slab.blocks, slab.height * slab.width)
    # One replica at a time: its indices are distinct, so the order of the sum is fixed.
    for own_indices, own_values in zip(indices, values, strict=True):
        totals.scatter_add_(1, own_indices, own_values)
    sent = indices.transpose(0, 1).flatten(1)
    return totals, senders.scatter_add_(1, sent, values.new_ones(1).expand(sent.shape))
