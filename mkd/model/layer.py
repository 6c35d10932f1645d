"""A layer's tensors by name, however its backend holds them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
from flax import struct
from jax.sharding import Mesh, PartitionSpec

from mkd import backends
from mkd.backends.joining import part_of
from mkd.formats import Matrix
from mkd.phase.sharding import on_shards, undone_by_shard


class JoinedPart(NamedTuple):
    """One of the matrices that were joined."""

    name: str
    rows: int  # on one device
    spec: PartitionSpec  # of the part by itself


class Joined(struct.PyTreeNode):
    """Matrices that share an input, as one. On each device it is that device's shard of each part in turn."""

    matrix: Matrix
    parts: tuple[JoinedPart, ...] = struct.field(pytree_node=False)
    spec: PartitionSpec = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts)

    @property
    def key(self) -> str:
        """Its name in a layer."""
        return "+".join(self.names)

    def rows_of(self, name: str) -> range:
        """On one device."""
        index = self.names.index(name)
        first = sum(part.rows for part in self.parts[:index])
        return range(first, first + self.parts[index].rows)

    def part(self, name: str) -> Matrix:
        """A copy."""
        rows = self.rows_of(name)
        spec = self.parts[self.names.index(name)].spec
        cut = on_shards(lambda whole: part_of(whole, rows.start, len(rows)), self.mesh, self.spec, spec)
        return undone_by_shard(jax.jit(cut)(self.matrix), self.mesh, spec)


@jax.tree_util.register_pytree_with_keys_class
class Layer(Mapping[str, Any]):
    """A `Matrix`, or an array for a vector or the embedding, by `Tensor.name`. It cannot be edited.

    Asking for a matrix that was joined to others at load gives a copy. `held` has what is really in memory,
    where those are one `Joined` under a key such as "q+k+v".
    """

    def __init__(self, held: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        given = held.held if isinstance(held, Layer) else dict(held)
        self.held: Mapping[str, Any] = {key: _with_backend(value) for key, value in given.items()}
        self._keys = {name: key for key in given for name in key.split("+")}

    def __getitem__(self, name: str) -> Any:
        held = self.holder(name)
        return held.part(name) if isinstance(held, Joined) else held

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        width = max(map(len, self.held), default=0)
        return "\n  ".join(
            ["Layer", *(f"{key:{width}}  {in_words(held)}" for key, held in self.held.items())]
        )

    def __or__(self, changes: Mapping[str, Any]) -> "Layer":
        """With some tensors replaced. Whatever was joined to one of those is separated again."""
        held = dict(self.held)
        for key, joined in self.held.items():
            if isinstance(joined, Joined) and not changes.keys().isdisjoint(joined.names):
                del held[key]
                held |= {name: joined.part(name) for name in joined.names if name not in changes}
        return Layer(held | dict(changes))

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "weights cannot be edited in place; use weights.with_tensors({'layers.0.q': matrix}), "
            "and model.with_weights(decode=...) to run the result"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def holder(self, name: str) -> Any:
        """The tensor itself, or the `Joined` that has it. It is never a copy."""
        return self.held[self._keys[name]]

    def matrix_holding(self, name: str) -> Matrix:
        held = self.holder(name)
        return held.matrix if isinstance(held, Joined) else held

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        keys = tuple(sorted(self.held))
        return [(jax.tree_util.DictKey(key), self.held[key]) for key in keys], keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Iterable[Any]) -> "Layer":
        return cls(zip(keys, values, strict=True))


def in_words(held: Any) -> str:
    """What a layer holds under one key, without its values."""
    if isinstance(held, Joined):
        return repr(held.matrix)
    if isinstance(held, Matrix) or not hasattr(held, "shape"):
        return repr(held)
    return f"{held.dtype}{list(held.shape)}"


def _with_backend(held: Any) -> Any:
    """A user may give a matrix the name of a backend. From here on it has the value."""
    if isinstance(held, Matrix) and not isinstance(held.backend, backends.Backend):
        return held.replace(backend=backends.get(held.backend))
    if isinstance(held, Joined):
        return held.replace(matrix=_with_backend(held.matrix))
    return held
