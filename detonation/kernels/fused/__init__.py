"""This package holds the GPU's Triton kernels, which encode or update for DeMo in one pass.

Start with this file, which launches them. `tiles.py`, `selection.py` and `bits.py` hold the code
that runs on the device. `layout.py` sorts tiles by the variant of a kernel that takes them, and
`self_check.py` decides whether the kernels can be trusted on a device.

Products are IEEE float32, without tensor cores, and replicas' values are summed in replica order,
without atomics. Decoding takes 96 KiB of scratch memory for each multiprocessor, whatever the
model's size.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from detonation.core.descent import Rate
from detonation.kernels.bases import SIDE, Basis, tile_bases
from detonation.kernels.fused import bits, tiles
from detonation.kernels.fused.layout import (
    ENTRIES_PER_WARP,
    Block,
    Parts,
    is_plain,
    launches,
    small_table,
)
from detonation.kernels.packing import Packing
from detonation.kernels.portable import Kernels
from detonation.kernels.tiling import Batch, SparseCoefficients, Tiling

REGISTERS = 128  # For each thread. Left to choose, ptxas takes twice as many, or spills.
WARPS_PER_MULTIPROCESSOR = 2**16 // (32 * REGISTERS)


class FusedKernels(Kernels):
    """These kernels run Triton's code where it applies, and leave the rest to plain torch.

    `warps` is how many warps the device runs at once.
    """

    name: ClassVar[str] = "triton"

    def __init__(self, warps: int) -> None:
        self._warps = warps

    def pack(self, packing: Packing, fields: Tensor, tails: Tensor) -> Tensor:
        messages = tails.new_empty(*fields.shape[:-1], sum(packing.sizes))
        _launch_on_rows(bits.pack, packing, fields, tails, messages)
        return messages

    def unpack(self, packing: Packing, messages: Tensor) -> tuple[Tensor, Tensor]:
        fields = messages.new_empty(len(messages), sum(packing.counts), dtype=torch.int32)
        tails = messages.new_empty(len(messages), sum(packing.tails))
        _launch_on_rows(bits.unpack, packing, fields, tails, messages)
        return fields, tails

    def encode(
        self,
        tiling: Tiling,
        basis: Basis,
        g: Tensor | list[Tensor],
        momentum: Tensor,
        beta: float,
        alpha: float,
        in_order: bool = False,
    ) -> tuple[Tensor, Tensor]:
        parts = _parts(tiling, g) if _is_supported(tiling, basis) and is_plain(momentum) else None
        if parts is None:
            return super().encode(tiling, basis, g, momentum, beta, alpha, in_order)
        indices = momentum.new_empty(tiling.kept, dtype=torch.int32)  # They always come in order.
        values = momentum.new_empty(tiling.kept)
        arguments = *_inputs(parts), momentum, indices, values, float(beta), 1.0 - alpha
        for block, table in launches(tiling, parts, momentum):
            launch(tiles.encode, (len(table),), table, *arguments, **_variant(block, basis))
        increment_version(momentum)
        return indices, values

    def decode(self, kept: SparseCoefficients, batch: Batch) -> Tensor:
        if not _is_supported(kept.tiling, kept.basis) or kept.values.dtype != torch.float32:
            return super().decode(kept, batch)
        elements = kept.values.new_empty(batch.size)
        parts = Parts.joined(kept.tiling, elements, batch.span.start)
        self._decode(kept, batch, parts, (0.0,), tiles.STORE.value)
        return elements

    def decode_and_update(
        self, kept: SparseCoefficients, xs: Sequence[Tensor], rates: Sequence[Rate], by_sign: bool
    ) -> bool:
        covered = _is_supported(kept.tiling, kept.basis) and kept.values.dtype == torch.float32
        if not covered or (parts := _parts(kept.tiling, xs)) is None:
            return False
        factors = tuple(float(factor) for rate in rates for factor in (rate.decay_factor, rate.lr))
        action = tiles.DESCEND_BY_SIGN if by_sign else tiles.DESCEND
        self._decode(kept, kept.tiling, parts, factors, action.value)
        increment_version(xs)  # As torch's operations do, so that autograd notices.
        return True

    def _decode(
        self,
        kept: SparseCoefficients,
        tile_set: Tiling | Batch,
        parts: Parts,
        factors: tuple[float, ...],
        action: int,
    ) -> None:
        """Launch the decoding of these tiles, with each variant that has some of them."""
        rates = small_table(factors, np.float32, parts.base.device)
        indices, values = kept.indices.int().contiguous(), kept.values.contiguous()
        inputs = *_inputs(parts), rates, indices, values
        options = *values.shape, int(kept.by_senders), action
        # Launches follow one another in a stream, so they can share the scratch memory.
        scratch = values.new_empty(self._warps * ENTRIES_PER_WARP * tiles.SCRATCH_BLOCKS.value)
        for block, table in launches(tile_set, parts):
            programs = min(len(table), self._warps // block.warps)
            arguments = *inputs, scratch, len(table), *options
            launch(tiles.decode, (programs,), table, *arguments, **_variant(block, kept.basis))


def launch(kernel: Any, grid: tuple[int, ...], table: Tensor, *rest: Any, **variant: Any) -> None:
    """Start a kernel on the device of its `table`, in that device's current stream."""
    with torch.cuda.device_of(table):  # Triton itself takes whichever device is current.
        kernel[grid](table, *rest, enable_fp_fusion=True, **variant)


def _launch_on_rows(kernel: Any, packing: Packing, *tensors: Tensor) -> None:
    """Start `pack` or `unpack` on fields, tails and messages, which are vectors or rows."""
    owners, table = bits.pieces(packing, tensors[0].device)
    grid = len(owners), tensors[0].shape[:-1].numel()
    # Rows may lie at any distance, as they do in a bucket. Outputs are new, and so never copied.
    rows = [t if t.stride(-1) == 1 else t.contiguous() for t in tensors]
    if all(grid):
        launch(kernel, grid, owners, table, *rows, *(t.stride(0) for t in rows), maxnreg=REGISTERS)


def _is_supported(tiling: Tiling, basis: Basis) -> bool:
    return basis.name in ("dct", "identity") and tiling.chunk <= SIDE and tiling.kept > 0


def _parts(tiling: Tiling, tensors: Tensor | Sequence[Tensor]) -> Parts | None:
    """Say where the tensors lie in memory, or return None if the kernels cannot address them."""
    if not isinstance(tensors, Tensor):
        return Parts.apart(tiling, tensors)
    fits = is_plain(tensors) and tensors.numel() == sum(tiling.sizes)
    return Parts.joined(tiling, tensors) if fits else None


def _inputs(parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `matrices`, `elements` and `offsets` that both kernels take."""
    device = parts.base.device
    offsets = small_table(parts.offsets, np.int64, device)
    return tile_bases(Basis("dct"), device), parts.base, offsets


def _variant(block: Block, basis: Basis) -> dict[str, int | None]:
    """Return the compile-time arguments and launch options for this block and basis."""
    return {
        "ROWS": block.rows,
        "COLUMNS": block.columns,
        "ALIGNED": block.aligned,
        "DCT": basis.name == "dct",
        "THREADS": 32 * block.warps,
        "num_warps": block.warps,
        "maxnreg": REGISTERS if block.rows > 1 else None,  # A row needs far fewer, if left alone.
    }
