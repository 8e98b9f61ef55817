"""Errors, and the place in the user's program that they point to."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
)


class ParallelError(RuntimeError, ValueError):
    """The ranks, their inputs or the context do not fit together."""


class StrategyError(ParallelError):
    """A strategy has no meaning for its operator, or the ranks disagree on it."""


class ShapeError(RuntimeError, ValueError):
    """The shapes of an operator's inputs do not fit, on any number of devices."""


class IndexRangeError(IndexError, RuntimeError, ValueError):
    """An index lies outside its table, its `manual_split` block or the classes."""


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line(frame: FrameType | None = None) -> str:
    """`file:line` of the innermost caller outside mstorch and torch."""
    for caller in frames(frame):
        path = caller.f_code.co_filename
        if not path.startswith(_LIBRARIES) and not path.endswith(("contextlib.py", "threading.py")):
            return f"{os.path.basename(path)}:{caller.f_lineno}"
    return "<unknown>:0"


def calling_modules() -> list[torch.nn.Module]:
    """The modules whose `forward` is running, innermost first."""
    return [
        module
        for frame in frames()
        if frame.f_code.co_name in ("forward", "construct")
        and isinstance(module := frame.f_locals.get("self"), torch.nn.Module)
    ]


def path_to(member: object) -> str:
    """Where the running network keeps an operator, as in `Net.block.fc`, or ''."""
    modules = calling_modules()
    if not modules:
        return ""
    inner, outer = modules[0], modules[-1]
    path = next((name for name, module in outer.named_modules() if module is inner), None)
    attribute = next((name for name, value in vars(inner).items() if value is member), "")
    parts = (type(inner if path is None else outer).__name__, path, attribute)
    return ".".join(part for part in parts if part)


def listing(items: list[object]) -> str:
    """'a, b and c'."""
    words = [str(item) for item in items]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
