"""MindSpore's torch-like functions. Most are torch's own, which reach the same sharding rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import ops
from .._missing import NotOffered, explain_missing
from .._rules.ordering import top
from .._runtime.dispatch import dispatch
from .._runtime.errors import user_line
from .._runtime.rank import current
from ..ops.operations._table import defined_in
from . import nn

_TORCHS = """abs acos acosh add addbmm addcdiv addcmul addmm addmv all allclose amax amin any arccos
    arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort asin asinh atan atan2 atanh
    baddbmm bincount bitwise_and bitwise_not bitwise_or bitwise_xor bmm broadcast_to cat cdist ceil
    chunk clamp clone concat cos cosh count_nonzero cross cummax cummin cumprod cumsum diag diff div
    divide dot dstack einsum empty_like eq equal erf erfc erfinv exp exp2 expm1 flatten flip
    float_power floor floor_divide fmod frac full_like gather gcd ge greater greater_equal gt histc
    hstack imag index_add index_select inverse isclose isfinite isinf isnan isneginf kthvalue le
    lerp less less_equal log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not
    logical_or logical_xor logsumexp lt masked_select matmul max maximum mean median meshgrid min
    minimum mm mul mv nan_to_num nansum narrow ne neg negative nonzero norm not_equal ones_like
    outer permute polar pow prod ravel real reciprocal remainder repeat_interleave reshape roll
    round rsqrt scatter scatter_add searchsorted select sigmoid sign sin sinc sinh softmax sort
    split sqrt square squeeze stack std std_mean sub sum swapaxes t take tan tanh tile trace
    transpose tril triu unbind unique unique_consecutive unsqueeze var var_mean where xlogy
    zeros_like"""
globals().update({name: getattr(torch, name) for name in _TORCHS.split()})


def _factory(func: Any) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        """torch's factory of this name, on the rank's device."""
        return dispatch(func, args, {**kwargs, "device": current().device})

    return make


zeros, ones, empty, full, eye = map(
    _factory, (torch.zeros, torch.ones, torch.empty, torch.full, torch.eye)
)
arange = ops.arange


def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None) -> Any:
    return ops.linspace(start, end, steps).to(dtype or torch.float32)


def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The result is always sorted, and equal elements are in the order of their indices."""
    return dispatch(top, (input, k, dim, largest))


def _no_generator(generator: Any) -> None:
    if generator is not None:
        raise NotOffered(f"The draw at {user_line()} cannot use a generator. Call set_seed.")


def rand(*size: Any, generator: Any = None, dtype: Any = None, device: Any = None) -> Any:
    _no_generator(generator)
    return ops.rand(*size, dtype=dtype)


def randn(*size: Any, generator: Any = None, dtype: Any = None, device: Any = None) -> Any:
    _no_generator(generator)
    return ops.randn(*size, dtype=dtype)


def _bounds(
    names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a function whose first, `low`, may be left out."""
    wanted = [name for name in names if name not in kwargs]
    return {"low": 0, **dict(zip(wanted[::-1], args[::-1])), **kwargs}


def randint(
    *args: Any, generator: Any = None, dtype: Any = None, device: Any = None, **kwargs: Any
) -> Any:
    """Takes (low=0, high, size)."""
    _no_generator(generator)
    return ops.randint(**_bounds(("low", "high", "size"), args, kwargs), dtype=dtype)


def rand_like(input: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return ops.rand_like(input, dtype=dtype)


def randn_like(input: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return ops.randn_like(input, dtype=dtype or input.dtype)


def randint_like(
    input: Any, *args: Any, dtype: Any = None, device: Any = None, **kwargs: Any
) -> Any:
    """Takes (input, low=0, high)."""
    draws = ops.randint_like(input, **_bounds(("low", "high"), args, kwargs), dtype=torch.int64)
    return draws.to(dtype or input.dtype)


def randperm(n: int, *, generator: Any = None, dtype: Any = torch.int64) -> Any:
    _no_generator(generator)
    return ops.randperm(n, dtype=dtype)


def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, generator: Any = None) -> Any:
    _no_generator(generator)
    if size is None:
        size = torch.broadcast_shapes(*(getattr(item, "shape", ()) for item in (mean, std)))
    return ops.normal(size, mean, std)


def bernoulli(input: Any, *, generator: Any = None) -> Any:
    _no_generator(generator)
    return ops.bernoulli(input, input)


def multinomial(
    input: Any, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    _no_generator(generator)
    return ops.multinomial(input, num_samples, replacement).long()


__all__ = ["arange", "nn"]
__all__ += [*_TORCHS.split(), *defined_in(globals())]

explain_missing(__name__)
