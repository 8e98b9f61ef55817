"""MindSpore's meanings of the methods that torch also has.

`WIDER` methods take both libraries' arguments. `CLASHING` ones give another result for the same
arguments, so they hold only in code that is known to be MindSpore's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._rules.entries import Address, pick, put, put_
from .._rules.lookup import Form, lookup
from .._rules.reductions import neutral
from .._runtime.dispatch import dispatch
from .._runtime.errors import user_line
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
_RENAMED = """argmax argmin argsort chunk cummax cummin cumprod diagonal diff index_fill
    index_select isclose kthvalue logcumsumexp logsumexp median nanmean nanmedian nanquantile nansum
    narrow quantile scatter select_scatter slice_scatter softmax sort split sub tile unbind where"""


def _in(table: dict[str, Method], *names: str) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        table.update(dict.fromkeys(names or [method.__name__.strip("_")], method))
        return method

    return register


def _torch_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}


def _renaming(method: Method) -> Method:
    return lambda x, *args, **kwargs: method(x, *args, **_torch_keywords(kwargs))


WIDER.update({name: _renaming(getattr(torch.Tensor, name)) for name in _RENAMED.split()})


def tensor_of(values: Any, like: Any, dtype: Any = None) -> Any:
    """Numbers as a tensor beside `like`."""
    if isinstance(values, torch.Tensor):
        return values
    return torch.tensor(values, dtype=dtype, device=like.device)


def _dims(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Sizes or dimensions, given one by one or together, under any keyword."""
    given = args or tuple(kwargs.values())
    return tuple(given[0]) if len(given) == 1 and hasattr(given[0], "__len__") else given


def reversed_axes(x: Any) -> Any:
    return torch.permute(x, tuple(reversed(range(x.ndim))))


@_in(WIDER)
def _transpose(x: Any, *axes: Any, **dims: int) -> Any:
    """Two dimensions are swapped, a longer list or a tuple is a permutation, none reverses."""
    if dims or (len(axes) == 2 and isinstance(axes[0], int)):
        return torch.transpose(x, *axes, **dims)
    if not axes or axes[0] is None:
        return reversed_axes(x)
    return torch.permute(x, _dims(axes, {}))


WIDER["permute"] = lambda x, *args, **kwargs: torch.permute(x, _dims(args, kwargs))
WIDER["broadcast_to"] = lambda x, *args, **kwargs: torch.broadcast_to(x, _dims(args, kwargs))


@_in(WIDER)
def _flatten(x: Any, *args: Any, order: str = "C", **kwargs: Any) -> Any:
    if args and isinstance(args[0], str):
        order, args = args[0], args[1:]
    if order not in ("C", "F"):
        raise ValueError(f"flatten at {user_line()} takes the order 'C' or 'F', not {order!r}.")
    return torch.flatten(reversed_axes(x) if order == "F" else x, *args, **kwargs)


@_in(WIDER)
def _squeeze(x: Any, *args: Any, **kwargs: Any) -> Any:
    dims = [d for d in (*args, *kwargs.values()) if d is not None and d not in ((), [])]
    return torch.squeeze(x, dims[0] if len(dims) == 1 else dims) if dims else torch.squeeze(x)


@_in(WIDER)
def _tensor_split(x: Any, *args: Any, **kwargs: Any) -> Any:
    first = [kwargs.pop("indices_or_sections")] if "indices_or_sections" in kwargs else []
    return torch.tensor_split(x, *first, *args, **_torch_keywords(kwargs))


@_in(WIDER)
def _repeat_interleave(x: Any, repeats: Any, *args: Any, **kwargs: Any) -> Any:
    repeats = tensor_of(repeats, x) if isinstance(repeats, (tuple, list)) else repeats
    return torch.repeat_interleave(x, repeats, *args, **_torch_keywords(kwargs))


def gather_call(x: Any, indices: Any, axis: int, batch_dims: int) -> tuple[Any, ...]:
    """The function and the arguments of a gather whose first dimensions are a batch."""
    batch, at = (n + t.ndim if n < 0 else n for n, t in ((batch_dims, indices), (axis, x)))
    if not (0 <= batch <= min(at, indices.ndim) and at < x.ndim):
        raise ValueError(
            f"Gather at {user_line()} cannot use batch_dims={batch_dims} with axis {axis}, for "
            f"shapes {x.shape} and {indices.shape}. The batch must come before the axis."
        )
    return pick, x, indices, Address((at,), batch=batch)


@_in(WIDER)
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
        return _take(x, *args, mode=bare_mode) if bare else _take(x, *args, **kwargs)

    return take


WIDER["take"], CLASHING["take"] = _either_take("raise"), _either_take("clip")


@_in(WIDER)
def _select(x: Any, *args: Any, **kwargs: Any) -> Any:
    """MindSpore's `select(condition, y)`, or torch's `select(dim, index)`."""
    if "condition" in kwargs or (args and isinstance(args[0], torch.Tensor)):
        return WIDER["where"](x, *args, **kwargs)
    return torch.select(x, *args, **kwargs)


def points(indices: Any) -> Address:
    """How indices name entries when their last dimension holds coordinates."""
    return Address(tuple(range(indices.shape[-1] if indices.ndim else 0)), True, wraps=False)


def row_numbers(indices: Any) -> tuple[int, ...]:
    numbers = indices.tolist() if isinstance(indices, torch.Tensor) else indices
    return (numbers,) if isinstance(numbers, int) else tuple(numbers)


def scattering(op: str) -> Method:
    return lambda x, indices, updates: dispatch(put, (x, indices, updates, points(indices), op))


@_in(WIDER)
def _scatter_add(x: Any, *args: Any, **kwargs: Any) -> Any:
    method = scattering("add") if len(args) + len(kwargs) == 2 else torch.scatter_add
    return method(x, *args, **kwargs)


@_in(WIDER)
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
    """How indices name entries along one axis."""
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"At {user_line()}, a tensor of shape {x.shape} has no axis {axis}.")
    return Address((axis % x.ndim,), **{"wraps": False, **form})  # type: ignore[arg-type]


@_in(WIDER)
def _searchsorted(x: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return torch.searchsorted(x, tensor_of(v, x), side=side, sorter=sorter)


@_in(WIDER)
def _trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return torch.sum(torch.diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


def _reduce(func: Any, x: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """None and () both mean all dimensions."""
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    if not isinstance(dim, int) and not dim:
        dim = tuple(range(x.ndim))
    return func(x, dim, keepdim, **kwargs)


def _reducing(func: Any) -> Method:
    return lambda x, *args, **kwargs: _reduce(func, x, *args, **_torch_keywords(kwargs))


def _product(x: Any, dim: Any, keepdim: bool, **kwargs: Any) -> Any:
    dims = [dim] if isinstance(dim, int) else dim
    for each in sorted((d % max(x.ndim, 1) for d in dims), reverse=True):
        x = torch.prod(x, each, keepdim, **kwargs)
    return x


WIDER.update({name: _reducing(getattr(torch, name)) for name in ("mean", "any", "all")})
WIDER["prod"] = _reducing(_product)


@_in(WIDER)
def _sum(x: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and not isinstance(args[1], bool):
        args, kwargs = args[:1], dict(zip(("dtype", "keepdim", "initial"), args[1:]), **kwargs)
    initial = kwargs.pop("initial", None)
    total = _reduce(torch.sum, x, *args, **_torch_keywords(kwargs))
    return total if initial is None else (total + initial).to(total.dtype)


def _extreme_values(op: str) -> Method:
    func, bound = getattr(torch, f"a{op}"), "min" if op == "max" else "max"

    def method(x: Any, *args: Any, initial: Any = None, where: Any = None, **kwargs: Any) -> Any:
        if where is not None and where is not True:
            if initial is None:
                raise ValueError(f"{op} at {user_line()} needs initial when where is given.")
            x = torch.where(tensor_of(where, x), x, neutral(x, op))
        best = _reduce(func, x, *args, **_torch_keywords(kwargs))
        return best if initial is None else torch.clamp(best, **{bound: initial}).to(x.dtype)

    return method


def _extreme(op: str) -> Method:
    """With `axis=` the values alone; with a positional or `dim=` axis also the indices."""

    def method(x: Any, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        by_axis = not {"axis", "keepdims", "keep_dims", "initial", "where"}.isdisjoint(kwargs)
        axis = args[0] if args else kwargs.get("axis", 0)
        if (by_axis and not return_indices) or isinstance(axis, (tuple, list, type(None))):
            return WIDER[f"a{op}"](x, *args, **kwargs)
        return getattr(torch, op)(x, *args, **_torch_keywords(kwargs))

    return method


for _op in ("max", "min"):
    WIDER[f"a{_op}"], WIDER[_op] = _extreme_values(_op), _extreme(_op)


def _spread(func: Any) -> Method:
    """Without torch's keywords it divides by n, and not by n - 1."""

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        for_torch = kwargs or any(isinstance(arg, bool) for arg in args[:2])
        if for_torch and {"axis", "ddof", "keepdims"}.isdisjoint(kwargs):
            return func(x, *args, **kwargs)
        given = dict(zip(("axis", "ddof", "keepdims"), args), **kwargs)
        dim = None if given.get("axis") == () else given.get("axis")
        keepdim = given.get("keepdims", False)
        return func(x, dim, correction=int(given.get("ddof", 0)), keepdim=keepdim)

    return method


WIDER["std"], WIDER["var"] = _spread(torch.std), _spread(torch.var)


@_in(WIDER)
def _cumsum(x: Any, axis: int | None = None, dtype: Any = None, *, dim: int | None = None) -> Any:
    axis = dim if axis is None else axis
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return torch.cumsum(x, axis, dtype=dtype and pytype_to_dtype(dtype))


@_in(CLASHING, "cumsum")
def _narrow_cumsum(x: Any, *args: Any, **kwargs: Any) -> Any:
    sums = _cumsum(x, *args, **kwargs)
    typed = len(args) > 1 or kwargs.get("dtype") or "dim" in kwargs
    return sums if typed or x.is_floating_point() or x.dtype == torch.int64 else sums.int()


@_in(WIDER)
def _count_nonzero(x: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    return _reduce(torch.sum, x != 0, *args[:2], **_torch_keywords(kwargs), dtype=dtype)


@_in(WIDER)
def _aminmax(x: Any, **kwargs: Any) -> Any:
    return torch.aminmax(x, **_torch_keywords(kwargs))


@_in(WIDER)
def _topk(x: Any, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True) -> Any:
    return torch.topk(x, k, -1 if dim is None else dim, largest, sorted)


def _int32_indices(name: str) -> Method:
    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = WIDER[name](x, *args, **kwargs)
        if isinstance(result, torch.Tensor):
            return result.int()
        return type(result)((result[0], result[1].int()))

    return method


CLASHING.update(
    {name: _int32_indices(name) for name in ("sort", "argsort", "topk", "count_nonzero")}
)
CLASHING["equal"] = lambda x, other: torch.eq(x, other)
CLASHING["type"] = lambda x, dtype=None, **_: x.to(pytype_to_dtype(dtype)) if dtype else x.dtype


@_in(CLASHING, "median")
def _median_of_last(x: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = _torch_keywords(kwargs)
    return torch.median(x, *args, **(kwargs if args else {"dim": -1, **kwargs}))


@_in(CLASHING, "aminmax")
def _aminmax_of_first(x: Any, **kwargs: Any) -> Any:
    return torch.aminmax(x, **{"dim": 0, **_torch_keywords(kwargs)})


@_in(CLASHING)
def _view(x: Any, *shape: Any, **kwargs: Any) -> Any:
    """Unlike torch's, it takes a tensor with any strides."""
    if kwargs or (shape and isinstance(shape[0], torch.dtype)):
        return torch.Tensor.view(x, *shape, **kwargs)
    return dispatch(torch.reshape, (x, _dims(shape, {})))


@_in(CLASHING)
def _diag(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return torch.diag(x, *args, **kwargs)
    return torch.diag(x.reshape(-1)).reshape((*x.shape, *x.shape))


@_in(CLASHING)
def _norm(x: Any, *args: Any, **kwargs: Any) -> Any:
    """The order of a matrix's norm is NumPy's, where torch's `p` is about its elements."""
    order = args[0] if args else kwargs.get("ord")
    if "p" in kwargs or (order is None and "ord" not in kwargs):
        return torch.Tensor.norm(x, *args, **kwargs)
    return _linalg_norm(x, *args, **kwargs)


def _linalg_norm(x: Any, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    along_one = x.ndim == 1 if dim is None else isinstance(dim, int) or len(dim) == 1
    if ord is None or along_one:
        return torch.linalg.vector_norm(x, 2 if ord is None else ord, dim, *args, **kwargs)
    return torch.linalg.norm(x, ord, dim, *args, **kwargs)


@_in(WIDER, "norm")
def _norm_by_keyword(x: Any, *args: Any, **kwargs: Any) -> Any:
    return (_linalg_norm if "ord" in kwargs else torch.Tensor.norm)(x, *args, **kwargs)
