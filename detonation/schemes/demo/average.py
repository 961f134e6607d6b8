"""From every replica's coefficients to the elements of their average."""

from torch import Tensor

from detonation.kernels import kernels_for
from detonation.schemes.demo.bases import Basis
from detonation.schemes.demo.blocks import Slab


def inverse_of_average(
    slab: Slab, basis: Basis, indices: Tensor, values: Tensor, *, by_senders: bool
) -> Tensor:
    """One slab of Q, in the shape of `slab.window`. The inputs have a row for each replica.

    Coefficients are summed before the transform, so that what cancels is exactly zero.
    """
    replicas = len(indices)
    terms = replicas * slab.keep
    if basis.name != "identity" and (kernels := kernels_for(values)):
        left = values.new_zeros(slab.blocks, min(terms, slab.height), slab.height)
        right = values.new_zeros(slab.blocks, min(terms, slab.height), slab.width)
        bases = basis.matrix(slab.height, values), basis.matrix(slab.width, values)
        arrays = indices.contiguous().numpy(), values.contiguous().numpy()
        kernels.factor_average(*arrays, by_senders, *(t.numpy() for t in (*bases, left, right)))
        return slab.arrange(left.mT @ right if slab.height > 1 else right)

    indices = indices.long().view(replicas, slab.blocks, slab.keep)
    totals, senders = _sum_by_index(slab, indices, values.view(indices.shape))
    if basis.name == "identity" or terms > min(slab.height, slab.width):
        return basis.inverse(slab, totals.div_(senders.clamp_(min=1) if by_senders else replicas))
    # So few coefficients that a sum of products of basis rows is cheaper than a transform. Each
    # sender carries an equal part of the average.
    sent = indices.transpose(0, 1).flatten(1)
    counts = senders.gather(1, sent)
    parts = totals.gather(1, sent) / (counts * (counts if by_senders else replicas))
    left = basis.matrix(slab.height, values).index_select(0, sent.flatten() // slab.width)
    right = basis.matrix(slab.width, values).index_select(0, sent.flatten() % slab.width)
    left = left.mul_(parts.view(-1, 1)).view(slab.blocks, terms, slab.height)
    return slab.arrange(left.mT @ right.view(slab.blocks, terms, slab.width))


def _sum_by_index(slab: Slab, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For every coefficient of every block, the sum of what was sent and the number of senders."""
    totals, senders = values.new_zeros(2, slab.blocks, slab.height * slab.width)
    ones = values.new_ones(1).expand(slab.blocks, slab.keep)
    # One replica at a time: its indices are distinct, so the order of the sum is fixed.
    for own_indices, own_values in zip(indices, values, strict=True):
        totals.scatter_add_(1, own_indices, own_values)
        senders.scatter_add_(1, own_indices, ones)
    return totals, senders
