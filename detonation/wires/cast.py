"""Wires that round each value by itself and drop the error, as FlexDeMo does."""

from typing import ClassVar

from torch import Tensor

from detonation.core.wire import Wire


class Cast(Wire):
    """Its `decode` takes all the replicas' messages at once, as rows."""

    keeps_error: ClassVar[bool] = False
    in_any_order: ClassVar[bool] = True

    def send(self, values: Tensor) -> tuple[Tensor, None]:
        return self.encode(values), None

    def receive(self, messages: Tensor, count: int) -> Tensor:
        return self.decode(messages, count)
