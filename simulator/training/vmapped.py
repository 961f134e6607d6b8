"""The gradients of many replicas in one pass. On a small model, most of a pass is overhead."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.utils.data import default_collate

AT_ONCE = 32  # Replicas in a pass. More would save little, and cost memory.


class Objective(nn.Module):
    """A model and its loss as one module, to be called with other weights than its own."""

    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._loss = lambda batch: loss(model, batch)  # A loss may itself be a module.
        self._trained = [name for name, p in self.named_parameters() if p.requires_grad]

    def forward(self, batch: Any) -> Tensor:
        return self._loss(batch).reshape(())

    def gradients(
        self, stacked: list[Tensor], batches: Sequence[Sequence[Any]]
    ) -> list[tuple[float, list[Tensor | None]]]:
        """Each replica's mean loss and gradient, given its row of each tensor and its batches."""
        count = len(batches[0])
        passes = (self._pass(stacked, batch, count) for batch in zip(*batches, strict=True))
        totals = next(passes)
        for terms in passes:
            totals = [total + term for total, term in zip(totals, terms, strict=True)]
        losses, *gradients = totals
        # A gradient that no batch affects is one tensor for all, and clipping writes to it.
        rows = zip(*(gradient.contiguous().unbind() for gradient in gradients), strict=True)
        return list(zip(losses.tolist(), map(list, rows), strict=True))

    def _pass(self, stacked: list[Tensor], batches: Sequence[Any], count: int) -> list[Tensor]:
        def share_of_loss(weights: list[Tensor], batch: Any) -> Tensor:
            named = dict(zip(self._trained, weights, strict=True))
            return functional_call(self, named, (batch,)) / count

        before = list(self.buffers())
        try:
            one_pass = vmap(grad_and_value(share_of_loss), randomness="different")
            gradients, losses = one_pass(stacked, default_collate(list(batches)))
            if any(old is not new for old, new in zip(before, self.buffers(), strict=True)):
                raise RuntimeError("the model replaces one of its buffers")
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                "vmap=True needs batches of tensors with equal shapes, and a model and loss that "
                f"torch.func.vmap accepts; train without it. The cause: {error}"
            ) from error
        return [losses.float(), *gradients]
