"""MindSpore's meanings of the methods that torch also has.

`WIDER` methods take both libraries' arguments. `CLASHING` ones give another result for the same
arguments, so they hold only in code that is known to be MindSpore's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._rules.indexing.entries import Address, pick, put, put_
from .._rules.indexing.lookup import Form, lookup
from .._runtime.base import ShapeError, constant, user_line
from .._runtime.dispatch import dispatch
from .dtype import pytype_to_dtype

Method = Callable[..., Any]

WIDER: dict[str, Method] = {}
CLASHING: dict[str, Method] = {}

_KEYWORDS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "keep_dims": "keepdim",
    "x2": "other",
    "y": "other",
    "reps": "dims",
    "axis1": "dim1",
    "axis2": "dim2",
    "split_size_or_sections": "split_size",
}
_RENAMED = """argmax argmin argsort chunk cummax cummin cumprod diagonal diff
    index_select isclose kthvalue logcumsumexp logsumexp median nanmean nanmedian nanquantile nansum
    narrow quantile scatter select_scatter slice_scatter softmax sort split sub tile unbind where"""


def meaning(table: dict[str, Method], *names: str) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        table.update(dict.fromkeys(names or [method.__name__.strip("_")], method))
        return method

    return register


def torch_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}


def _renaming(method: Method) -> Method:
    return lambda x, *args, **kwargs: method(x, *args, **torch_keywords(kwargs))


WIDER.update({name: _renaming(getattr(torch.Tensor, name)) for name in _RENAMED.split()})


def tensor_of(values: Any, like: Any, dtype: Any = None) -> Any:
    """Numbers as a tensor on the device of `like`."""
    if isinstance(values, torch.Tensor):
        return values
    return constant(values, like.device, dtype)


def _dims(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Sizes or dimensions, given one by one or together, under any keyword."""
    given = args or tuple(kwargs.values())
    return tuple(given[0]) if len(given) == 1 and hasattr(given[0], "__len__") else given


def reversed_axes(x: Any) -> Any:
    return torch.permute(x, tuple(reversed(range(x.ndim))))


@meaning(WIDER)
def _transpose(x: Any, *axes: Any, **dims: int) -> Any:
    """Two dimensions are swapped, a longer list or a tuple is a permutation, none reverses."""
    if dims or (len(axes) == 2 and isinstance(axes[0], int)):
        return torch.transpose(x, *axes, **dims)
    if not axes or axes[0] is None:
        return reversed_axes(x)
    return torch.permute(x, _dims(axes, {}))


WIDER["permute"] = lambda x, *args, **kwargs: torch.permute(x, _dims(args, kwargs))
WIDER["broadcast_to"] = lambda x, *args, **kwargs: torch.broadcast_to(x, _dims(args, kwargs))


@meaning(WIDER)
def _flatten(x: Any, *args: Any, order: str = "C", **kwargs: Any) -> Any:
    if args and isinstance(args[0], str):
        order, args = args[0], args[1:]
    if order not in ("C", "F"):
        raise ValueError(f"flatten at {user_line()} takes the order 'C' or 'F', not {order!r}.")
    return torch.flatten(reversed_axes(x) if order == "F" else x, *args, **kwargs)


@meaning(WIDER)
def _squeeze(x: Any, *args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values())
    dims = [d for d in given if (d if isinstance(d, (tuple, list)) else d is not None)]
    return torch.squeeze(x, dims[0] if len(dims) == 1 else dims) if dims else torch.squeeze(x)


@meaning(WIDER)
def _tensor_split(x: Any, *args: Any, **kwargs: Any) -> Any:
    first = [kwargs.pop("indices_or_sections")] if "indices_or_sections" in kwargs else []
    return torch.tensor_split(x, *first, *args, **torch_keywords(kwargs))


@meaning(WIDER)
def _index_fill(x: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("dim", "index", "value"), args), **torch_keywords(kwargs))
    return torch.index_fill(x, given["dim"], given["index"].long(), given["value"])


@meaning(WIDER)
def _repeat_interleave(x: Any, repeats: Any, *args: Any, **kwargs: Any) -> Any:
    repeats = tensor_of(repeats, x) if isinstance(repeats, (tuple, list)) else repeats
    return torch.repeat_interleave(x, repeats, *args, **torch_keywords(kwargs))


def gather_call(x: Any, indices: Any, axis: int, batch_dims: int) -> tuple[Any, ...]:
    """The function and the arguments of a gather whose first dimensions are a batch."""
    batch, at = (n + t.ndim if n < 0 else n for n, t in ((batch_dims, indices), (axis, x)))
    if not (0 <= batch <= min(at, indices.ndim) and at < x.ndim):
        raise ValueError(
            f"Gather at {user_line()} cannot use batch_dims={batch_dims} with axis {axis}, for "
            f"shapes {x.shape} and {indices.shape}. The batch must come before the axis."
        )
    return pick, x, indices, Address((at,), batch=batch)


@meaning(WIDER)
def _gather(x: Any, *args: Any, **kwargs: Any) -> Any:
    """MindSpore's `gather(indices, axis)`, or torch's `gather(dim, index)`."""
    if "input_indices" not in kwargs and not (args and isinstance(args[0], torch.Tensor)):
        return torch.gather(x, *args, **kwargs)

    def gather(input_indices: Any, axis: Any, batch_dims: int = 0) -> Any:
        if not batch_dims:
            return dispatch(lookup, (x, input_indices, Form(int(axis))))
        func, *operands = gather_call(x, input_indices, int(axis), batch_dims)
        return dispatch(func, operands)

    return gather(*args, **kwargs)


def _take(x: Any, indices: Any, axis: int | None = None, mode: str = "clip") -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take at {user_line()} has the modes raise, wrap and clip, not {mode!r}.")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    indices, size = tensor_of(indices, x), x.shape[axis]
    if mode != "raise":
        indices = indices % size if mode == "wrap" else indices.clamp(-size, size - 1)
    return dispatch(lookup, (x, indices, Form(axis)))


def _either_take(bare_mode: str) -> Method:
    def take(x: Any, *args: Any, **kwargs: Any) -> Any:
        args = (kwargs.pop("index"),) if "index" in kwargs else args
        bare = len(args) == 1 and not kwargs
        return _take(x, args[0], None, bare_mode) if bare else _take(x, *args, **kwargs)

    return take


WIDER["take"], CLASHING["take"] = _either_take("raise"), _either_take("clip")


@meaning(WIDER)
def _select(x: Any, *args: Any, **kwargs: Any) -> Any:
    """MindSpore's `select(condition, y)`, or torch's `select(dim, index)`."""
    if "condition" in kwargs or (args and isinstance(args[0], torch.Tensor)):
        return WIDER["where"](x, *args, **kwargs)
    return torch.select(x, *args, **kwargs)


def points(indices: Any) -> Address:
    """The addressing of indices whose last dimension holds coordinates."""
    return Address(tuple(range(indices.shape[-1] if indices.ndim else 0)), True, wraps=False)


def row_numbers(indices: Any) -> tuple[int, ...]:
    numbers = indices.tolist() if isinstance(indices, torch.Tensor) else indices
    return (numbers,) if isinstance(numbers, int) else tuple(numbers)


def scattering(op: str) -> Method:
    return lambda x, indices, updates: dispatch(put, (x, indices, updates, points(indices), op))


@meaning(WIDER)
def _scatter_add(x: Any, *args: Any, **kwargs: Any) -> Any:
    method = scattering("add") if len(args) + len(kwargs) == 2 else torch.scatter_add
    return method(x, *args, **kwargs)


@meaning(WIDER)
def _index_add(x: Any, *args: Any, **kwargs: Any) -> Any:
    """MindSpore's `index_add(indices, y, axis)` writes in place, and torch's form does not."""
    if "indices" not in kwargs and not (args and isinstance(args[0], torch.Tensor)):
        return torch.index_add(x, *args, **kwargs)

    def index_add(
        indices: Any, y: Any, axis: int, use_lock: bool = True, check_index_bound: bool = True
    ) -> Any:
        return dispatch(put_, (x, indices, y, slabs(x, axis), "add"))

    return index_add(*args, **kwargs)


def slabs(x: Any, axis: int, **form: bool) -> Address:
    """The addressing of indices that select along one axis."""
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"At {user_line()}, a tensor of shape {x.shape} has no axis {axis}.")
    return Address((axis % x.ndim,), **{"wraps": False, **form})


@meaning(WIDER)
def _trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return torch.sum(torch.diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


CLASHING["equal"] = lambda x, other: torch.eq(x, other)
CLASHING["type"] = lambda x, dtype=None, **_: x.to(pytype_to_dtype(dtype)) if dtype else x.dtype


@meaning(CLASHING)
def _view(x: Any, *shape: Any, **kwargs: Any) -> Any:
    """Unlike torch's, it takes a tensor with any strides."""
    if kwargs or (shape and isinstance(shape[0], torch.dtype)):
        return torch.Tensor.view(x, *shape, **kwargs)
    return dispatch(torch.reshape, (x, _dims(shape, {})))


@meaning(CLASHING)
def _diag(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return torch.diag(x, *args, **kwargs)
    return torch.diag(x.reshape(-1)).reshape((*x.shape, *x.shape))


def reversed_sequences(x: Any, lengths: Any, seq_dim: int, batch_dim: int) -> Any:
    lengths, seq_dim, batch_dim = tensor_of(lengths, x), seq_dim % x.ndim, batch_dim % x.ndim
    if seq_dim == batch_dim or tuple(lengths.shape) != (x.shape[batch_dim],):
        raise ShapeError(
            f"The reversal at {user_line()} needs two different dimensions, and a length for each "
            f"of the {x.shape[batch_dim]} sequences."
        )
    steps = torch.arange(x.shape[seq_dim], device=x.device)
    ends = lengths.long().reshape([-1 if d == batch_dim else 1 for d in range(x.ndim)])
    steps = steps.reshape([-1 if d == seq_dim else 1 for d in range(x.ndim)])
    sources = torch.where(steps < ends, ends - 1 - steps, steps)
    return torch.gather(x, seq_dim, sources.expand(tuple(x.shape)))
