"""MindSpore's compiler directives. Nothing is compiled, so they do little or nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, overload

import torch

from .._planning.auto_sharding import call_root
from .._runtime.state import current
from .._runtime.step import recomputed
from ._capture import capture_if_asked

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@overload
def jit(function: F, **options: Any) -> F: ...
@overload
def jit(*, fn: F, **options: Any) -> F: ...
@overload
def jit(function: None = None, **options: Any) -> Callable[[F], F]: ...
def jit(function: Any = None, **options: Any) -> Any:
    """Run the function as one step: eagerly, or captured under `mstorch run --capture`.

    MindSpore's options have no effect.
    """
    function = options.pop("fn", function)
    if function is None:
        return partial(jit, **options)
    if isinstance(function, (type, torch.nn.Module)):  # Calling a Cell is a root call already.
        return function if isinstance(function, type) else capture_if_asked(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if current().step:
            return function(*args, **kwargs)
        is_method = args and isinstance(args[0], torch.nn.Module)
        return call_root(args[0] if is_method else function, function, args, kwargs)

    return capture_if_asked(call)


def mutable(input_data: T, dynamic_len: bool = False) -> T:
    """Return the value unchanged: nothing is compiled, so nothing is taken for a constant."""
    return input_data


def jit_class(cls: type[T]) -> type[T]:
    """Return the class unchanged: there is no compiler to declare it to."""
    return cls


ms_function, ms_class = jit, jit_class  # MindSpore 1's names


class JitConfig:
    """Holds MindSpore's compiler options in `jit_config_dict`. They have no effect."""

    def __init__(self, jit_level: str = "", exc_mode: str = "auto", **options: Any) -> None:
        self.jit_config_dict = {"jit_level": jit_level, "exc_mode": exc_mode, **options}


def recompute(
    block: Callable[..., T],
    *args: Any,
    use_reentrant: bool = True,
    output_recompute: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> T:
    """`block(*args, **kwargs)`, which runs again in backward instead of keeping activations."""
    return recomputed(block if isinstance(block, torch.nn.Module) else None, block, *args, **kwargs)
