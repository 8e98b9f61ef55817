"""Strategies that say along which named axes of a device matrix each dimension is sharded."""

from __future__ import annotations

import copy
from math import prod
from typing import Any

from .layout import Axes, Axis, count_of, matrix_axes, merged

_REPLICATED = "None"
_NOT_DEVICES = "interleaved_parallel"  # an axis of MindSpore's that counts steps in time


class Mapped(tuple[int, ...]):
    """One tensor's counts, together with the axes that they stand for on `devices` ranks."""

    axes: tuple[Axes, ...]
    devices: int

    def __new__(cls, axes: tuple[Axes, ...], devices: int) -> Mapped:
        self = super().__new__(cls, map(count_of, axes))
        self.axes, self.devices = axes, devices
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.axes, self.devices

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapped) and vars(self) == vars(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.axes)

    def __repr__(self) -> str:
        strides = ", ".join("/".join(str(a.stride) for a in axes) or "-" for axes in self.axes)
        return f"{tuple(self)} at rank strides ({strides})"

    def on(self, world: int) -> list[Axes]:
        """The axes in a world that may be larger. Neighbours then hold the copies."""
        repeats = world // self.devices
        return [tuple(Axis(a.stride * repeats, a.size) for a in axes) for axes in self.axes]


class Layout:
    """A device matrix with a name for each axis.

    Call it with an entry for each dimension of a tensor: an axis, a tuple of axes from the
    outermost, or "None" if it is replicated. The result stands for that tensor in a strategy.

    Args:
        device_matrix: The size of each axis. Ranks fill the matrix in row-major order.
        alias_name: The name of each axis.
        rank_list: The ranks, which must be in their natural order.

    Example:
        >>> import mstorch as ms
        >>> layout = ms.Layout((2, 4), ("dp", "tp"))
        >>> matmul = ms.ops.MatMul().shard((layout("dp", "None"), layout("None", "tp")))
    """

    def __init__(
        self,
        device_matrix: tuple[int, ...],
        alias_name: tuple[str, ...],
        rank_list: list[int] | None = None,
    ) -> None:
        for items, kind in ((device_matrix, int), (alias_name, str)):
            if not isinstance(items, tuple) or not all(type(item) is kind for item in items):
                raise TypeError(
                    f'Layout takes a tuple of ints and one of names, as in ((2, 4), ("dp", "mp")), '
                    f"not {device_matrix!r} and {alias_name!r}."
                )
        if not len(device_matrix) == len(alias_name) == len(set(alias_name) - {"", _REPLICATED}):
            raise ValueError(
                f'Layout needs a name of its own, other than "None", for each axis of '
                f"{device_matrix}, not {alias_name}."
            )
        if any(size < 1 for size in device_matrix):
            raise ValueError(f"Layout needs axes of size 1 or more, not {device_matrix}.")
        if rank_list is not None and rank_list != list(range(prod(device_matrix))):
            raise ValueError(
                f"Layout {device_matrix} cannot take rank_list {rank_list}: ranks fill it in order."
            )
        self._matrix, self._names = device_matrix, alias_name
        self._entries: tuple[tuple[str, ...], ...] | None = None

    def __call__(self, *tensor_map: str | tuple[str, ...]) -> Layout:
        entries = tuple(entry if isinstance(entry, tuple) else (entry,) for entry in tensor_map)
        used = [name for entry in entries for name in entry if name != _REPLICATED]
        if any(name not in self._names or used.count(name) > 1 for name in used):
            raise ValueError(
                f'A layout takes "None" and each of {self._names} at most once, not {tensor_map}.'
            )
        result = copy.copy(self)
        result._entries = entries
        return result

    @property
    def is_mapped(self) -> bool:
        """Whether it has been called with a tensor's dimensions."""
        return self._entries is not None

    def _mapping(self) -> tuple[tuple[str, ...], ...]:
        if self._entries is None:
            raise ValueError(f"{self} must first be called with an entry for each dimension.")
        return self._entries

    def _counts(self) -> Mapped:
        sizes = [1 if n == _NOT_DEVICES else size for n, size in zip(self._names, self._matrix)]
        axes = {_REPLICATED: (), **dict(zip(self._names, matrix_axes(sizes)))}
        nested = (merged(a for name in entry for a in axes[name]) for entry in self._mapping())
        return Mapped(tuple(nested), prod(sizes))

    def to_dict(self) -> dict[str, Any]:
        """The device matrix, the names of its axes and the tensor map, as MindSpore gives them."""
        position = {_REPLICATED: -1} | {name: i for i, name in enumerate(reversed(self._names))}
        maps = [tuple(position[name] for name in entry) for entry in self._mapping()]
        return {
            "device_matrix": self._matrix,
            "tensor_map": tuple(m[0] if len(m) == 1 else m for m in maps),
            "interleaved_parallel": _NOT_DEVICES in self._names,
            "alias_name": self._names,
            "rank_list": list(range(prod(self._matrix))),
        }

    def __repr__(self) -> str:
        mapping = "" if self._entries is None else str(self._entries)
        return f"Layout({self._matrix}, {self._names}){mapping}"


def as_counts(entry: Any) -> Any:
    """An entry of a user's strategy as the engine takes it."""
    return entry._counts() if isinstance(entry, Layout) else entry
