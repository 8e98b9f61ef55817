"""Meta tensors that know where their values are, so that another library can rearrange them.

transformers renames, fuses and splits a checkpoint's tensors with torch's functions. Run on these,
its code reads nothing, and gives tensors of which any box can be read later.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._runtime.base import Args, Function, Kwargs, map_tensors, no_dispatch, tensors_in
from .._sharding.layout import Box, Shape
from ._stored import CheckpointError, StoredTensor, box_at, shape_of, stacked


class Unread(Tensor):
    """The functions in `_BY_BOX` read only what a box needs. Any other reads all its inputs."""

    stored: StoredTensor

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_"))):
            raise CheckpointError(f"A stored tensor cannot be changed in place by {name}.")
        if name == "to":  # Whoever reads it chooses the device.
            dtypes = (a for a in (*args, *kwargs.values()) if isinstance(a, torch.dtype))
            args, kwargs = (args[0], next(dtypes, None) or args[0].stored.dtype), {}
        with no_dispatch():
            result = func(*args, **kwargs)
            outputs, inputs = tensors_in(result), tensors_in((args, kwargs))
            if not outputs or any(output is given for output in outputs for given in inputs):
                return result
            rule = _BY_BOX.get(name)
            found = rule([tuple(t.shape) for t in outputs], *args, **kwargs) if rule else None
            for i, output in enumerate(outputs):
                shape, fetch = tuple(output.shape), _Computed(func, args, kwargs, i)
                stored = found[i] if found else StoredTensor(output.dtype, shape, fetch)
                output.__class__ = Unread
                vars(output)["stored"] = cast(stored, output.dtype)
        return result


def unread(stored: StoredTensor) -> Unread:
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta").as_subclass(Unread)
    tensor.stored = stored
    return tensor


def in_memory(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tensor.dtype, tuple(tensor.shape), tensor.__getitem__)


def cast(stored: StoredTensor, dtype: torch.dtype) -> StoredTensor:
    if stored.dtype == dtype:
        return stored
    return replace(stored, dtype=dtype, fetch=lambda box: stored.fetch(box).to(dtype))


class _Computed:
    """One result of a function without a rule. It is kept until its last rows have been read."""

    def __init__(self, func: Function, args: Args, kwargs: Kwargs, index: int) -> None:
        self.func, self.inputs, self.index = func, (args, kwargs), index
        self.value: Tensor | None = None

    def __call__(self, box: Box) -> Tensor:
        if (value := self.value) is None:
            args, kwargs = map_tensors(_read, self.inputs)
            value = tensors_in(self.func(*args, **kwargs))[self.index]
        self.value = value if box and box[0].stop < len(value) else None
        return value[box]


def _read(tensor: Tensor) -> Tensor:
    return tensor.stored.read() if isinstance(tensor, Unread) else tensor


def _same(shapes: list[Shape], tensor: Unread, *_: Any, **__: Any) -> list[StoredTensor]:
    return [tensor.stored]


def _with_ones(stored: StoredTensor, shape: Shape) -> StoredTensor:
    """The same values in a shape that differs only in its dimensions of length 1."""

    def fetch(box: Box) -> Tensor:
        spans = (span for span, length in zip(box, shape) if length != 1)
        inner = tuple(slice(0, 1) if length == 1 else next(spans) for length in stored.shape)
        return stored.fetch(inner).reshape(shape_of(box))

    return StoredTensor(stored.dtype, shape, fetch)


def _squeezed(shapes: list[Shape], tensor: Unread, *_: Any, **__: Any) -> list[StoredTensor]:
    return [_with_ones(tensor.stored, shapes[0])]


def _stored_in(tensors: Sequence[Tensor]) -> list[StoredTensor]:
    return [t.stored if isinstance(t, Unread) else in_memory(t) for t in tensors]


def _cat(shapes: list[Shape], tensors: Sequence[Tensor], dim: int = 0) -> list[StoredTensor]:
    return [stacked("a fused weight", _stored_in(tensors), dim % len(shapes[0]))]


def _stack(shapes: list[Shape], tensors: Sequence[Tensor], dim: int = 0) -> list[StoredTensor]:
    dim %= len(shapes[0])
    shape = (*shapes[0][:dim], 1, *shapes[0][dim + 1 :])
    return [stacked("a fused weight", [_with_ones(s, shape) for s in _stored_in(tensors)], dim)]


def _split(shapes: list[Shape], tensor: Unread, _: object, dim: int = 0) -> list[StoredTensor]:
    start, parts = [0] * len(shapes[0]), []
    for shape in shapes:
        parts.append(tensor.stored.part(box_at(start, shape)))
        start[dim] += shape[dim]
    return parts


def _transpose(shapes: list[Shape], tensor: Unread, dim0: int, dim1: int) -> list[StoredTensor]:
    stored = tensor.stored

    def fetch(box: Box) -> Tensor:
        inner = list(box)
        inner[dim0], inner[dim1] = box[dim1], box[dim0]
        out = torch.empty(shape_of(tuple(inner)), dtype=stored.dtype, device="cpu")
        stored.read_into(out, tuple(inner))  # A file is read by rows, a few at a time.
        return out.transpose(dim0, dim1)

    return [StoredTensor(stored.dtype, shapes[0], fetch)]


_BY_BOX: dict[str, Callable[..., list[StoredTensor]]] = {
    **dict.fromkeys(["to", "contiguous", "detach", "clone"], _same),
    **dict.fromkeys(["squeeze", "unsqueeze"], _squeezed),
    **dict.fromkeys(["chunk", "split"], _split),
    "cat": _cat,
    "stack": _stack,
    "transpose": _transpose,
}
