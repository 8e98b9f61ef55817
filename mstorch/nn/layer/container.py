"""Cells that hold other cells."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any

import torch

from ..._runtime.base import user_line
from .._names import check_guesses, guessed_prefix, name_child
from ..cell import Cell

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["CellDict", "CellList", "SequentialCell"]


class _Container(Cell):
    def _put(self, name: str, cell: Any, guess: str | None = None) -> None:
        if not isinstance(cell, torch.nn.Module):
            raise TypeError(f"{type(self).__name__} at {user_line()} holds Cells, not {cell!r}.")
        guess = guessed_prefix(self._cells) if guess is None else guess
        self._cells[name] = cell
        if self._auto_prefix:
            name_child(self, cell, f"{self._prefix}{name}.", f"{guess}{name}.")
            check_guesses(self)

    def __len__(self) -> int:
        return len(self._cells)


class _Sequence(_Container):
    def _refill(self, cells: Iterable[Any]) -> None:
        guess = guessed_prefix(self._cells)
        self._cells.clear()
        for index, cell in enumerate(cells):
            self._put(str(index), cell, guess)

    def append(self, cell: torch.nn.Module) -> None:
        """Add a cell at the end."""
        self._put(str(len(self)), cell)

    def extend(self, cells: Iterable[torch.nn.Module]) -> Self:
        """Add cells at the end. Returns the container."""
        guess = guessed_prefix(self._cells)
        for cell in list(cells):
            self._put(str(len(self)), cell, guess)
        return self

    __iadd__ = extend

    def insert(self, index: int, cell: torch.nn.Module) -> None:
        """Add a cell before `index`, and number all the cells again."""
        cells = list(self)
        cells.insert(index, cell)
        self._refill(cells)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cells.values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = type(self)()
        part._cells.update(list(self._cells.items())[index])  # with no renaming
        return part

    def __setitem__(self, index: int, cell: torch.nn.Module) -> None:
        self._put(list(self._cells)[index], cell)

    def __delitem__(self, index: int | slice) -> None:
        cells = list(self)
        del cells[index]
        self._refill(cells)


class SequentialCell(_Sequence):
    """Calls its cells in turn. It takes them as arguments, as a list or as an ordered dict."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        cells = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple, Mapping)) else args
        for name, cell in cells.items() if isinstance(cells, Mapping) else enumerate(cells):
            self._put(str(name), cell, "")

    @property
    def cell_list(self) -> list[Any]:
        """The cells in their order."""
        return list(self)

    @cell_list.setter
    def cell_list(self, cells: Iterable[torch.nn.Module]) -> None:
        """Programs that replace children through `_cells` then bring this list up to date."""
        given = list(cells)
        if given not in (list(self), list(self.cells())):
            self._refill(given)

    def construct(self, input_data: Any) -> Any:
        for cell in self:
            input_data = cell(input_data)
        return input_data


class CellList(_Sequence):
    """A list of cells, which it registers as its children. It cannot be called."""

    def __init__(self, cells: Iterable[torch.nn.Module] = (), *, auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self.extend(cells)


class CellDict(_Container):
    """A dict of cells by name, which it registers as its children. It cannot be called."""

    def __init__(
        self, cells: Mapping[str, torch.nn.Module] | Iterable[Any] = (), *, auto_prefix: bool = True
    ) -> None:
        super().__init__(auto_prefix)
        self.update(cells)

    def update(self, cells: Mapping[str, torch.nn.Module] | Iterable[Any]) -> None:
        """Add or replace cells, from a mapping or from (name, cell) pairs."""
        for name, cell in OrderedDict(cells).items():
            self[name] = cell

    def __setitem__(self, key: str, cell: torch.nn.Module) -> None:
        self._put(key, cell)

    def __getitem__(self, key: str) -> Any:
        return self._cells[key]

    def __delitem__(self, key: str) -> None:
        del self._cells[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __contains__(self, key: object) -> bool:
        return key in self._cells

    def pop(self, key: str) -> Any:
        """Remove the cell of this name, and return it."""
        return self._cells.pop(key)

    def clear(self) -> None:
        """Remove all cells."""
        self._cells.clear()

    def keys(self) -> KeysView[str]:
        """The names, in the order of insertion."""
        return self._cells.keys()

    def values(self) -> ValuesView[Any]:
        """The cells, in the order of insertion."""
        return self._cells.values()

    def items(self) -> ItemsView[str, Any]:
        """The (name, cell) pairs, in the order of insertion."""
        return self._cells.items()
