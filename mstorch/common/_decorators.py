"""MindSpore's compiler directives. Everything runs eagerly, so they do little or nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from .._runtime import boundary
from .._runtime.rank import current
from .._runtime.recomputation import recomputed


def jit(function: Any = None, **options: Any) -> Any:
    """Runs the function eagerly, as one parallel call. MindSpore's options have no effect."""
    function = options.pop("fn", function)
    if function is None:
        return partial(jit, **options)
    if isinstance(function, (type, torch.nn.Module)):  # A Cell is a parallel call already.
        return function

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if current().call:
            return function(*args, **kwargs)
        is_method = args and isinstance(args[0], torch.nn.Module)
        return boundary.run(args[0] if is_method else function, function, args, kwargs)

    return call


def jit_class(cls: type) -> type:
    return cls


ms_function, ms_class = jit, jit_class  # MindSpore 1's names


def lazy_inline(fn: Any = None, attrs: Any = None, policy: Any = None) -> Any:
    return (lambda function: function) if fn is None else fn


class JitConfig:
    def __init__(self, jit_level: str = "", exc_mode: str = "auto", **options: Any) -> None:
        self.jit_config_dict = {"jit_level": jit_level, "exc_mode": exc_mode, **options}


def recompute(
    block: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    output_recompute: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`block(*args, **kwargs)`, which runs again in backward instead of keeping activations."""
    return recomputed(block if isinstance(block, torch.nn.Module) else None, block, args, kwargs)
