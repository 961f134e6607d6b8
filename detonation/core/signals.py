"""The input of a rule, which is dense or still compressed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from torch import Tensor

if TYPE_CHECKING:
    from detonation.core.rule import Rule

Rates: TypeAlias = Sequence[tuple[float, float]]  # Each part's learning rate and weight decay.


class Compressed(ABC):
    """A mean in the compact form in which it arrived. It is expanded only as it is used."""

    @abstractmethod
    def pieces(self) -> Iterator[Tensor]:
        """Its elements, as vectors that follow one another. They are only to be read."""

    def move(self, rule: "Rule", xs: Sequence[Tensor], rates: Rates) -> bool:
        """Take the step of an elementwise rule without state on each part's flat x, if there is a
        quicker way than through the `pieces`. Returns whether it did."""
        return False


# The list has a tensor for each part of a bundle, which spares copying them into one.
Signal: TypeAlias = Tensor | list[Tensor] | Compressed
