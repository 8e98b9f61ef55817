"""`capture`, and what `mstorch run --capture` applies it to."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

import torch

from .._launchers import CAPTURE
from .._runtime.base import user_line
from .._runtime.capture import Captured, captured_in

F = TypeVar("F", bound=Callable[..., object])


def capture(step: F) -> F:
    """Record a step once, and replay its kernels and messages without running its Python.

    The first call runs as usual, the next two are recorded, and later ones are replayed with the
    same numbers. New shapes, modes, weights, rates and attributes all take effect. Other side
    effects of the Python code stop, such as printing and counting. A step that cannot be captured
    runs as before, and warns once with the line at fault. Every rank must capture the same steps.

    Args:
        step: A function, a `Cell` or a `torch.nn.Module`. It is quickest if it holds all of a
            training step: forward, backward and the optimizer.

    Returns:
        A new function, or the same Cell or Module, which is changed in place.

    Example:
        >>> import torch
        >>> import mstorch as ms
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> @ms.capture
        ... def train(x, y):
        ...     print("Python runs")
        ...     optimizer.zero_grad()
        ...     loss = (model(x) - y).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.detach()
        >>> losses = [train(x, x[:, :1]) for x in torch.randn(10, 8, 4)]
        Python runs
        Python runs
        Python runs
    """
    if isinstance(step, type) or not callable(step):
        raise TypeError(
            f"capture at {user_line()} takes a function, a Cell or a Module, not {step!r}."
        )
    if getattr(step, "_is_never_root", False):
        raise TypeError(
            f"capture at {user_line()} got a {type(step).__name__}, which is no step by itself. "
            "Capture the function or the Cell that holds the whole step."
        )
    return _captured(step, True)


def capture_if_asked(step: F) -> F:
    """Under `mstorch run --capture`."""
    if os.environ.get(CAPTURE, "") in ("", "0"):
        return step
    os.environ[CAPTURE] = "used"
    return _captured(step, False)


def _captured(step: F, is_asked_for: bool) -> F:
    if known := captured_in(step):
        known.is_asked_for |= is_asked_for
        return step
    name = getattr(step, "__name__", type(step).__name__)
    if hasattr(step, "_call_as_root"):
        vars(step)["_captured"] = Captured(step._call_as_root, name, is_asked_for)
    elif isinstance(step, torch.nn.Module):
        vars(step)["forward"] = Captured(step.forward, name, is_asked_for)
    else:
        return cast(F, _function(Captured(step, name, is_asked_for)))
    return step


def _function(captured: Captured) -> Callable[..., object]:
    @wraps(captured.__wrapped__, updated=())
    def call(*args: object, **kwargs: object) -> object:
        return captured(*args, **kwargs)

    vars(call)["_captured"] = captured
    return call
