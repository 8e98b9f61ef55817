"""Gradient functions, and clipping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .._runtime.base import accumulator, tensors_in, user_line
from ..common.sparse_tensor import RowTensor
from ..common.tensor import Tensor
from ._gradients import as_root_call, differentiate
from ._maps import HyperMap, Map, MultitypeFuncGraph
from .function.array_func import ones_like, zeros_like

__all__ = [
    "GradOperation",
    "HyperMap",
    "Map",
    "MultitypeFuncGraph",
    "add_flags",
    "clip_by_global_norm",
    "clip_by_value",
    "grad",
    "ones_like",
    "value_and_grad",
    "zeros_like",
]


def add_flags(fn: Callable[..., Any] | None = None, **flags: object) -> Any:
    """A decorator without effect: its flags are for a graph."""
    return add_flags if fn is None else fn


def _check_flags(caller: str, **flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{caller} at {user_line()}: {name} must be a bool, not {flag!r}.")


def _weights(weights: Any) -> list[Any]:
    items = [weights] if isinstance(weights, torch.Tensor) else list(weights or ())
    if not all(isinstance(item, torch.Tensor) for item in items):
        raise TypeError(f"The weights at {user_line()} must be Parameters.")
    return items


def _split_sens(wanted: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if not wanted or "sens" in kwargs:
        return args, kwargs.pop("sens") if wanted else None
    if not args:
        raise TypeError(
            f"With sens_param, the call at {user_line()} needs sens as its last argument."
        )
    return args[:-1], args[-1]


class GradOperation:
    """Makes a function that returns the gradients of another.

    By default it returns the gradient of the first input. `get_all` gives a tuple for all tensor
    inputs, `get_by_list` one for the weights, and both a pair of those. With `sens_param` the last
    argument is the gradient of the output; otherwise that is ones.
    """

    def __init__(
        self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False
    ) -> None:
        _check_flags(
            "GradOperation", get_all=get_all, get_by_list=get_by_list, sens_param=sens_param
        )
        self.get_all, self.get_by_list, self.sens_param = get_all, get_by_list, sens_param

    def __call__(
        self, fn: Callable[..., Any], weights: Iterable[torch.Tensor] | torch.Tensor | None = None
    ) -> Callable[..., Any]:
        return self._with_value(fn, weights, False)

    def _with_value(self, fn: Any, weights: Any, value_too: bool = True) -> Callable[..., Any]:
        listed = _weights(weights) if self.get_by_list else []

        def gradient(*args: Any, **kwargs: Any) -> Any:
            args, sens = _split_sens(self.sens_param, args, kwargs)

            def body(*args: Any, **kwargs: Any) -> Any:
                positions = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
                if not self.get_all:
                    positions = [] if self.get_by_list else positions[:1]
                value, inputs, of_weights = differentiate(fn, args, kwargs, positions, listed, sens)
                grads: Any = inputs if self.get_all or not inputs else inputs[0]
                if self.get_by_list:
                    shaped = of_weights[0] if isinstance(weights, torch.Tensor) else of_weights
                    grads = (inputs, shaped) if self.get_all else shaped
                return (value, grads) if value_too else grads

            return as_root_call(fn, body, args, kwargs)

        return gradient


def _positions(grad_position: Any, weights: Any) -> tuple[int, ...]:
    if grad_position is None and weights is None:
        raise ValueError(f"At {user_line()}, grad_position and weights cannot both be None.")
    positions = (grad_position,) if type(grad_position) is int else grad_position or ()
    if not isinstance(positions, tuple) or not all(type(i) is int for i in positions):
        raise TypeError(f"grad_position at {user_line()} must be an int, a tuple of them or None.")
    return positions


def value_and_grad(
    fn: Callable[..., Any],
    grad_position: int | tuple[int, ...] | None = 0,
    weights: Iterable[torch.Tensor] | torch.Tensor | None = None,
    has_aux: bool = False,
    return_ids: bool = False,
    sens_param: bool = False,
) -> Callable[..., Any]:
    """A function that returns `fn`'s value and its gradients by position, by weight, or both.

    With `has_aux` only the first output is differentiated. With `return_ids` each gradient is
    paired with its position or its weight's name.
    """
    _check_flags("grad", has_aux=has_aux, return_ids=return_ids, sens_param=sens_param)
    positions, listed = _positions(grad_position, weights), _weights(weights)

    def both(*args: Any, **kwargs: Any) -> Any:
        args, sens = _split_sens(sens_param, args, kwargs)
        if not all(0 <= i < len(args) for i in positions):
            raise ValueError(f"The call at {user_line()} has no argument at {grad_position}.")

        def body(*args: Any, **kwargs: Any) -> Any:
            chosen = [i for i in positions if tensors_in(args[i])]
            value, inputs, of_weights = differentiate(
                fn, args, kwargs, chosen, listed, sens, has_aux
            )
            if return_ids:
                inputs = tuple(zip(chosen, inputs))
                of_weights = tuple(zip((weight.name for weight in listed), of_weights))
            parts = [inputs[0] if len(inputs) == 1 else inputs] if grad_position is not None else []
            if weights is not None:
                parts.append(of_weights[0] if isinstance(weights, torch.Tensor) else of_weights)
            return value, parts[0] if len(parts) == 1 else tuple(parts)

        return as_root_call(fn, body, args, kwargs)

    return both


def grad(
    fn: Callable[..., Any],
    grad_position: int | tuple[int, ...] | None = 0,
    weights: Iterable[torch.Tensor] | torch.Tensor | None = None,
    has_aux: bool = False,
    return_ids: bool = False,
    sens_param: bool = False,
) -> Callable[..., Any]:
    """Like `value_and_grad` without the value. With `has_aux` the other outputs come second."""
    both = value_and_grad(fn, grad_position, weights, has_aux, return_ids, sens_param)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, tuple(value[1:])) if has_aux else grads

    return gradient


def clip_by_global_norm(
    x: Sequence[torch.Tensor | RowTensor] | torch.Tensor | RowTensor,
    clip_norm: float = 1.0,
    use_norm: None = None,
) -> Any:
    """Tensors and RowTensors, scaled so that the norm of them all is at most `clip_norm`."""
    if use_norm is not None or clip_norm <= 0:
        raise ValueError(
            f"clip_by_global_norm at {user_line()} needs clip_norm > 0 and no use_norm."
        )
    items = [
        RowTensor._from(item) for item in ([x] if isinstance(x, (torch.Tensor, RowTensor)) else x)
    ]
    squares = [
        item._square_sum()
        if isinstance(item, RowTensor)
        else item.to(accumulator(item.dtype)).square().sum()
        for item in items
    ]
    scale = clip_norm / sum(squares, Tensor(0.0)).sqrt().clamp(min=clip_norm)
    scaled = tuple((item * scale).astype(item.dtype) for item in items)
    return scaled[0] if isinstance(x, (torch.Tensor, RowTensor)) else scaled


def clip_by_value(x: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Any:
    """A tensor, or each of several, with its elements kept within the limits."""
    if isinstance(x, (tuple, list)):
        return type(x)(clip_by_value(item, clip_value_min, clip_value_max) for item in x)
    if isinstance(x, RowTensor):
        limits = [
            limit if limit is None else float(limit) for limit in (clip_value_min, clip_value_max)
        ]
        return x._merged()._mapped(lambda values: values.clamp(*limits))
    if clip_value_min is None and clip_value_max is None:
        raise ValueError(f"clip_by_value at {user_line()} needs a minimum or a maximum.")
    x = x if clip_value_min is None else torch.clamp(x, min=clip_value_min)
    return x if clip_value_max is None else torch.clamp(x, max=clip_value_max)
