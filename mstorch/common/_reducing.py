"""MindSpore's meanings of the methods that reduce or order a tensor's elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._rules.reduction.ordering import top
from .._rules.reduction.reductions import neutral
from .._runtime.base import user_line
from .._runtime.dispatch import dispatch
from ._methods import CLASHING, WIDER, Method, meaning, tensor_of, torch_keywords
from .dtype import pytype_to_dtype


def _reduce(func: Any, x: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """None and () both mean all dimensions."""
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    if dim is None or (isinstance(dim, Sequence) and not dim):
        dim = tuple(range(x.ndim))
    return func(x, dim, keepdim, **kwargs)


def _reducing(func: Any) -> Method:
    return lambda x, *args, **kwargs: _reduce(func, x, *args, **torch_keywords(kwargs))


def _product(x: Any, dim: Any, keepdim: bool, **kwargs: Any) -> Any:
    dims = dim if isinstance(dim, Sequence) else [dim]
    for each in sorted((d % max(x.ndim, 1) for d in dims), reverse=True):
        x = torch.prod(x, each, keepdim, **kwargs)
    return x


WIDER.update({name: _reducing(getattr(torch, name)) for name in ("mean", "any", "all")})
WIDER["prod"] = _reducing(_product)


@meaning(WIDER)
def _sum(x: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and not isinstance(args[1], bool):
        args, kwargs = args[:1], dict(zip(("dtype", "keepdim", "initial"), args[1:]), **kwargs)
    initial = kwargs.pop("initial", None)
    total = _reduce(torch.sum, x, *args, **torch_keywords(kwargs))
    return total if initial is None else (total + initial).to(total.dtype)


def _extreme_values(op: str) -> Method:
    func, bound = getattr(torch, f"a{op}"), "min" if op == "max" else "max"

    def method(x: Any, *args: Any, initial: Any = None, where: Any = None, **kwargs: Any) -> Any:
        if where is not None and where is not True:
            if initial is None:
                raise ValueError(f"{op} at {user_line()} needs initial when where is given.")
            x = torch.where(tensor_of(where, x), x, neutral(x, op))
        best = _reduce(func, x, *args, **torch_keywords(kwargs))
        return best if initial is None else torch.clamp(best, **{bound: initial}).to(x.dtype)

    return method


def _extreme(op: str) -> Method:
    """With `axis=` the values alone; with a positional or `dim=` axis also the indices."""

    def method(x: Any, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        by_axis = not {"axis", "keepdims", "keep_dims", "initial", "where"}.isdisjoint(kwargs)
        by_axis &= kwargs.keys() != {"dim", "keepdims"}  # torch takes that spelling too.
        axis = args[0] if args else kwargs.get("axis", 0)
        if (by_axis and not return_indices) or isinstance(axis, (tuple, list, type(None))):
            return WIDER[f"a{op}"](x, *args, **kwargs)
        return getattr(torch, op)(x, *args, **torch_keywords(kwargs))

    return method


for _op in ("max", "min"):
    WIDER[f"a{_op}"], WIDER[_op] = _extreme_values(_op), _extreme(_op)


def _variance(func: Any) -> Method:
    """Without torch's keywords it divides by n, and not by n - 1."""

    def mindspore(x: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        dim = None if isinstance(axis, Sequence) and not axis else axis
        return func(x, dim, correction=int(ddof), keepdim=keepdims)

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        is_unbiased_given = not kwargs and any(isinstance(arg, bool) for arg in args[:2])
        if not is_unbiased_given and kwargs.keys() <= {"axis", "ddof", "keepdims"}:
            return mindspore(x, *args, **kwargs)
        given = {"correction" if name == "ddof" else name: value for name, value in kwargs.items()}
        return func(x, *args, **torch_keywords(given))

    return method


WIDER["std"], WIDER["var"] = _variance(torch.std), _variance(torch.var)


@meaning(WIDER)
def _cumsum(x: Any, axis: int | None = None, dtype: Any = None, *, dim: int | None = None) -> Any:
    axis = dim if axis is None else axis
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return torch.cumsum(x, axis, dtype=dtype and pytype_to_dtype(dtype))


@meaning(CLASHING, "cumsum")
def _narrow_cumsum(x: Any, *args: Any, **kwargs: Any) -> Any:
    sums = _cumsum(x, *args, **kwargs)
    typed = len(args) > 1 or kwargs.get("dtype") or "dim" in kwargs
    return sums if typed or x.is_floating_point() or x.dtype == torch.int64 else sums.int()


@meaning(WIDER)
def _count_nonzero(x: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(["dtype"], args[2:]), **torch_keywords(kwargs))
    return _reduce(torch.sum, x != 0, *args[:2], **given)


@meaning(CLASHING, "count_nonzero")
def _narrow_count(x: Any, *args: Any, **kwargs: Any) -> Any:
    counts = _count_nonzero(x, *args, **kwargs)
    return counts if args[2:] or kwargs.get("dtype") else counts.int()


@meaning(WIDER)
def _aminmax(x: Any, **kwargs: Any) -> Any:
    return torch.aminmax(x, **torch_keywords(kwargs))


@meaning(WIDER)
def _topk(x: Any, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True) -> Any:
    """Equal elements come in the order of their indices."""
    found = dispatch(top, (x, int(k), -1 if dim is None else dim, largest), name="topk")
    return torch.return_types.topk(found)


def _int32_indices(name: str) -> Method:
    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = WIDER[name](x, *args, **kwargs)
        if isinstance(result, torch.Tensor):
            return result.int()
        return type(result)((result[0], result[1].int()))

    return method


CLASHING.update({name: _int32_indices(name) for name in ("sort", "argsort", "topk")})


@meaning(CLASHING, "median")
def _median_of_last(x: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = torch_keywords(kwargs)
    return torch.median(x, *args, **(kwargs if args else {"dim": -1, **kwargs}))


@meaning(CLASHING, "aminmax")
def _aminmax_of_first(x: Any, **kwargs: Any) -> Any:
    return torch.aminmax(x, **{"dim": 0, **torch_keywords(kwargs)})


@meaning(CLASHING)
def _norm(x: Any, *args: Any, **kwargs: Any) -> Any:
    """The order of a matrix's norm is NumPy's, where torch's `p` is about its elements."""
    order = args[0] if args else kwargs.get("ord")
    if "p" in kwargs or (order is None and "ord" not in kwargs):
        return torch.Tensor.norm(x, *args, **kwargs)
    return _linalg_norm(x, *args, **kwargs)


def _linalg_norm(x: Any, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    along_one = x.ndim == 1 if dim is None else not isinstance(dim, Sequence) or len(dim) == 1
    if ord is None or along_one:
        return torch.linalg.vector_norm(x, 2 if ord is None else ord, dim, *args, **kwargs)
    return torch.linalg.norm(x, ord, dim, *args, **kwargs)


@meaning(WIDER, "norm")
def _norm_by_keyword(x: Any, *args: Any, **kwargs: Any) -> Any:
    return (_linalg_norm if "ord" in kwargs else torch.Tensor.norm)(x, *args, **kwargs)
