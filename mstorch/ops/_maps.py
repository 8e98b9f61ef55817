"""Mapping a function over tuples of tensors, and choosing it by the arguments' types."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from .._runtime.base import user_line
from ..common.sparse_tensor import RowTensor

_TYPES: dict[str, Any] = {
    "Bool": bool,
    "Int": int,
    "Float": float,
    "Number": Number,
    "String": str,
    "Tensor": torch.Tensor,
    "RowTensor": RowTensor,
    "Tuple": tuple,
    "List": list,
    "Dictionary": dict,
    "Function": Callable,
    "Cell": torch.nn.Module,
    "Slice": slice,
    "None": type(None),
    "TypeType": torch.dtype,
}


class MultitypeFuncGraph:
    """A function with several bodies, of which the types of the arguments choose one."""

    def __init__(self, name: str, read_value: bool = False, doc_url: str = "") -> None:
        self.name = name
        self.entries: list[tuple[tuple[str, ...], Callable[..., Any]]] = []
        self._default: Callable[..., Any] | None = None

    def register(self, *type_names: str) -> Callable[[Any], Any]:
        """Decorates the body for arguments of these types, such as "Tensor" or "Number"."""
        for name in type_names:
            if name not in _TYPES:
                raise TypeError(
                    f"{self.name}.register at {user_line()} takes {list(_TYPES)}, not {name!r}."
                )

        def add(fn: Any) -> Any:
            self.entries.append((type_names, fn))
            return fn

        return add

    def register_default(self) -> Callable[[Any], Any]:
        """Decorates the body for arguments that fit no other."""

        def add(fn: Any) -> Any:
            self._default = fn
            return fn

        return add

    def __call__(self, *args: Any) -> Any:
        fitting = [
            (names, fn)
            for names, fn in self.entries
            if len(names) == len(args)
            and all(isinstance(a, _TYPES[n]) for a, n in zip(args, names))
        ]
        if fitting:  # True is a Bool before it is a Number.
            return min(fitting, key=lambda entry: entry[0].count("Number"))[1](*args)
        if self._default is not None:
            return self._default(*args)
        if len(self.entries) == 1:  # MindSpore does not look at the types then.
            return self.entries[0][1](*args)
        raise ValueError(
            f"{self.name} at {user_line()} has no body for {[type(a).__name__ for a in args]}, "
            f"only for {[names for names, _ in self.entries]}."
        )


class Map:
    """Calls a function on the items that several sequences have at each position.

    The function is `ops`, or else the first argument of the call.
    """

    _nested = False

    def __init__(self, ops: Callable[..., Any] | None = None, reverse: bool = False) -> None:
        self.ops, self.reverse = ops, reverse

    def __call__(self, *args: Any) -> Any:
        fn, *sequences = args if self.ops is None else (self.ops, *args)
        return self._apply(fn, sequences, True)

    def _apply(self, fn: Callable[..., Any], items: Any, outermost: bool) -> Any:
        if not isinstance(items[0], (tuple, list)) or not (outermost or self._nested):
            return fn(*items)
        if any(not isinstance(s, (tuple, list)) or len(s) != len(items[0]) for s in items):
            raise ValueError(
                f"{type(self).__name__} at {user_line()} needs sequences of one length."
            )
        step = -1 if self.reverse else 1
        return tuple([self._apply(fn, row, False) for row in list(zip(*items))[::step]][::step])


class HyperMap(Map):
    """A `Map` that also enters nested sequences."""

    _nested = True
