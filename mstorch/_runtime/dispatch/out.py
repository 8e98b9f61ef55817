"""Calls with `out=`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
)
from ..state import Rank
from ..tensor import geometry, global_shape, is_copy, is_sharded, layout_of, replace_data
from .inplace import run
from .op_info import op_info
from .pending import resolved


def has_out(func: Function, kwargs: Kwargs) -> bool:
    """A registered operator's `out` is an argument that it writes, like any other."""
    is_given = kwargs.get("out") is not None
    return is_given and all(name != "out" for _, name in op_info(func).writes)


def into(
    rank: Rank, dispatch: Callable[..., object], func: Function, args: Args, kwargs: Kwargs
) -> object:
    """Compute as without `out`, and copy. Where its type decides, torch does it on full values."""
    out, rest = kwargs["out"], {name: value for name, value in kwargs.items() if name != "out"}
    places, inputs = tensors_in(out), tensors_in((args, rest))
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *places)):
        raise RuntimeError(
            f"{func.__name__} at {user_line()}: functions with out=... arguments don't support "
            "automatic differentiation, but one of the arguments requires grad."
        )
    values = tensors_in(dispatch(func, args, rest)) if inputs else []
    with no_dispatch():
        if [value.dtype for value in values] != [place.dtype for place in places]:
            spare = map_tensors(
                lambda place: torch.empty(0, dtype=place.dtype, device=place.device), out
            )
            values = tensors_in(run(rank, _with_out, func, spare, args, rest))
        for place, value in zip(places, values):
            place = resolved(rank, place)
            if global_shape(place) != global_shape(value):
                _resize(place, value)
            run(rank, Tensor.copy_, place, value)
    return out


def _with_out(func: Function, out: object, args: Args, kwargs: Kwargs) -> object:
    return func(*args, **kwargs, out=map_tensors(torch.clone, out))


def _resize(place: Tensor, value: Tensor) -> None:
    shape = global_shape(value)
    if (is_sharded(place) or is_copy(place)) and 0 not in global_shape(place):
        raise ParallelError(
            f"out= at {user_line()} would resize a sharded tensor from {global_shape(place)} to "
            f"{shape}. Pass one of that shape, or an empty one."
        )
    if layout_of(place):
        replace_data(place, place.new_empty(0) if is_sharded(place) else place.data, None)
    place.resize_(shape)
    if order := geometry.preserved(value):
        place.as_strided_(shape, order.strides)
