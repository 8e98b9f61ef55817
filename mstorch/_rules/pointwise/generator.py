"""torch's own draws in the shape of a sharded tensor.

torch's generator cannot skip ahead. So each rank draws the global tensor from the shared generator,
as it does for `torch.randn(shape)`, and keeps its shard. Nothing is sent.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._runtime.base import Function, no_dispatch, tensors_in
from ..._runtime.dispatch import dispatch
from ..._runtime.state import current
from ..._runtime.tensor import generator, is_global
from ..arguments import Rewritten, composed

_LIKE = "rand_like randn_like randint_like"
_IN_PLACE = "normal_ uniform_ exponential_ cauchy_ geometric_ log_normal_ random_ bernoulli_"


def _draw(x: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
    """What `draw` gives for a plain tensor like the global `x`, whose strides order the draws."""
    shape, strides, rank = tuple(x.shape), x.stride(), current()
    is_shared = is_global(x) or bool(rank.step and rank.step.config.global_view)
    with no_dispatch(), generator.shared_generator(rank, is_shared):
        like = torch.empty_like(torch.empty_strided(shape, strides, device="meta"))
        device = "meta" if rank.is_dry_run else x.device
        return draw(torch.empty_like(like, dtype=x.dtype, device=device))


def drawn_like(x: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
    """Such draws in the layout of `x`."""
    drawn = _draw(x, draw)
    out = dispatch(torch.empty_like, (x,), {"dtype": drawn.dtype, "device": drawn.device})
    dispatch(Tensor.copy_, (out, drawn.detach()))
    return out.requires_grad_() if drawn.requires_grad else out


def _like(name: str, input: Tensor, *args: object, **kwargs: object) -> Rewritten:
    if tensors_in((args, kwargs)) or kwargs.get("memory_format") not in (
        None,
        torch.preserve_format,
    ):
        return NotImplemented
    return drawn_like(input, lambda t: getattr(torch, name)(t, *args, **kwargs))


def _in_place(func: Function, x: Tensor, /, *args: object, **kwargs: object) -> Rewritten:
    if tensors_in((args, kwargs)):
        return NotImplemented
    return dispatch(Tensor.copy_, (x, _draw(x, lambda t: func(t, *args, **kwargs))))


composed({name: partial(_like, name) for name in _LIKE.split()})
composed({name: partial(_in_place, getattr(Tensor, name)) for name in _IN_PLACE.split()})
