"""What each tensor is to its model, for a scheme that treats embeddings and the head apart."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn

Shape = tuple[int, ...]

# A numbered module with layers of its own, such as "blocks.3.attention.weight".
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.(\d+\.)*[^\d.][^.]*\.")
_EMBEDDING = re.compile(r"emb|position|patch|(\b|_)(pos|wte|wpe)(\b|_)", re.IGNORECASE)
_HEAD = re.compile(r"(\b|_)(head|classifier|score|logits|outputs?)s?(\b|_)", re.IGNORECASE)
_LISTED = 6


class Role(NamedTuple):
    """One trainable tensor. Its `name` is empty where only its shape is known."""

    name: str
    shape: Shape
    kind: Literal["hidden", "embedding", "head", "vector"]


def role_of_shape(shape: Shape) -> Role:
    return Role("", tuple(shape), "hidden" if sum(side > 1 for side in shape) > 1 else "vector")


def roles_in(model: nn.Module) -> dict[Tensor, Role]:
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    layers = [m for m in model.modules() if list(m.parameters(recurse=False))]
    tables = {m.weight for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    is_tied = any(isinstance(m, nn.Linear) and m.weight in tables for m in layers)
    shapes = {name: tuple(p.shape) for p, name in names.items()}
    roles = roles_by_name(shapes, {names[p] for p in tables if p in names}, is_tied)
    return dict(zip(names, roles, strict=True))


def roles_by_name(
    shapes: Mapping[str, Shape], tables: Collection[str] = (), is_tied: bool = False
) -> list[Role]:
    """`tables` are known to be embeddings, and `is_tied` says that one is the head too.

    >>> [role.kind for role in roles_by_name({"embed": (9, 4), "fc": (4, 4), "last": (9, 4)})]
    ['embedding', 'hidden', 'head']
    """
    roles = {name: role_of_shape(shape)._replace(name=name) for name, shape in shapes.items()}
    # In a block these words mean other things, as in "attention.heads" or "output.dense".
    outside = [n for n in roles if roles[n].kind == "hidden" and not _IN_A_BLOCK.search(n)]
    embeddings = {*tables, *filter(_EMBEDDING.search, outside)}
    heads = [name for name in outside if _HEAD.search(name)]
    if not heads and not is_tied:
        widths = {shapes[name][0] for name in embeddings}
        others = [name for name in outside if name not in embeddings]
        # A model of one output has a vector for its head.
        last = [name for name in shapes if len(shapes[name]) > 1][-1:]
        heads = [name for name in others if shapes[name][0] in widths][-1:]
        heads = heads or [name for name in last if name in others]
    roles |= {name: roles[name]._replace(kind="head") for name in heads}
    roles |= {name: roles[name]._replace(kind="embedding") for name in embeddings}
    return list(roles.values())


def listing(roles: Sequence[Role]) -> str:
    """
    >>> listing([Role("head.weight", (9, 4), "head"), Role("head.bias", (9,), "vector")])
    'head.weight, 1 vector'
    """
    names = [role.name or str(role.shape) for role in roles if role.kind != "vector"]
    more, vectors = len(names) - _LISTED, len(roles) - len(names)
    words = [*names[:_LISTED], *[f"{more} more"] * (more > 0)]
    return ", ".join(words + [f"{vectors} vector{'s' * (vectors > 1)}"] * (vectors > 0)) or "none"
