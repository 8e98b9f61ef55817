"""The place in the user's program that an error or a plan points to."""

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import torch

_LIBRARIES = {"mstorch", "torch", "accelerate", "safetensors"}
_LIBRARIES |= {"contextlib", "threading", "typing_extensions", "warnings"}


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    """The top-level package of the code that a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers(frame: FrameType) -> Iterator[FrameType]:
    """A GPU's autograd thread has none of its own: the main thread waits for it in backward."""
    yield from frames(frame)
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    if main and str(main.f_globals.get("__name__")).startswith("torch.autograd"):
        yield from frames(main)


def user_line(frame: FrameType | None = None) -> str:
    """`file:line` of the innermost caller outside mstorch, torch and their helpers."""
    for caller in _callers(frame or sys._getframe(1)):
        if package_of(caller) not in _LIBRARIES:
            return f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        if caller.f_globals.get("__name__") == "mstorch._cli":
            return "the command line"
    return "<unknown>:0"


def user_level() -> int:
    """The `stacklevel` at which the caller's warning points to the user's line."""
    levels = enumerate(frames(sys._getframe(1)), 1)
    return next((level for level, frame in levels if package_of(frame) not in _LIBRARIES), 1)


def receiver(frame: FrameType) -> object:
    """The first argument of a frame's function, which for a method is its object."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def path_to(member: object) -> str:
    """Where the running network keeps an operator, as in `Net.block.fc`, or ''."""
    modules = [m for m in map(receiver, frames()) if isinstance(m, torch.nn.Module)]
    if not modules:
        return ""
    inner, outer = modules[0], modules[-1]
    path = next((name for name, module in outer.named_modules() if module is inner), None)
    attribute = next((name for name, value in vars(inner).items() if value is member), "")
    parts = type(inner if path is None else outer).__name__, path, attribute
    return ".".join(filter(None, parts))
