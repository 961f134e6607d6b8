"""A model reduced to its sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from detonation.driver import Role, roles_by_name

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    name: str
    tensors: Mapping[str, Shape] = field(repr=False)  # the trainable ones, in order, by name
    # Every name of a parameter, tied and frozen ones too, with its first. Only a module has them.
    names: Mapping[str, str] | None = field(default=None, repr=False)
    known_roles: tuple[Role, ...] = field(default=(), repr=False)  # where names do not tell them
    frozen: int = 0  # parameters that are held but not trained
    multiplied: int  # weights that one token is multiplied by: no look-ups, no idle experts
    blocks: tuple[int, ...] = field(default=(), repr=False)  # parameters in each repeated block
    width: int
    attention_layers: int = 0
    outputs: int = 0  # logits for each token
    seq_len: int
    batch_size: int = 8
    notes: tuple[str, ...] = ()  # what was guessed

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(self.tensors.values())

    @cached_property
    def roles(self) -> Sequence[Role]:
        return self.known_roles or roles_by_name(self.tensors)

    @cached_property
    def trainable(self) -> int:
        return sum(map(prod, self.shapes))

    @property
    def parameters(self) -> int:
        return self.trainable + self.frozen

    @property
    def outside_blocks(self) -> int:
        return self.parameters - sum(self.blocks)

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward: three multiply-adds for each weight, or two if it is frozen, and
        three for each of attention's two products with the whole sequence."""
        passes = 3 - self.frozen / self.parameters
        return 2 * passes * self.multiplied + 12 * self.attention_layers * self.width * seq_len
