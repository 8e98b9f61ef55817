"""What a program is told when it asks for a part of MindSpore that mstorch lacks."""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import FrameType
from typing import Any, NoReturn

from ._importers import version_for

DOCS = "docs/mindspore.md lists what is offered and what is not."


class NotOffered(NotImplementedError, ValueError):
    """An option or argument that MindSpore has, and that mstorch would get wrong by ignoring."""

    def __str__(self) -> str:
        return f"{super().__str__()} {DOCS}"


def _refusal(name: str, caller: FrameType) -> NotOffered:
    line = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    return NotOffered(f"{name}, at {line}, is not implemented in mstorch.")


class Absent:
    """A class that programs import in case they need it. Making one raises."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise _refusal(type(self).__name__, sys._getframe(1))


def absent(name: str, module: str) -> Callable[..., NoReturn]:
    """A function that programs import in case they need it. Calling it raises."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        """Not offered."""
        raise _refusal(name, sys._getframe(1))

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__module__ = module
    return refuse


class _NoName(AttributeError, NotImplementedError):
    pass


def describe(name: str) -> str:
    return f"{name} is not implemented in mstorch, which offers a part of MindSpore's API. {DOCS}"


def _is_importing(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]


def explain_missing(module: str, find: Callable[[str], Any] = lambda _: None) -> None:
    """Make a module say why it has no such name. `find` may still supply it, on first use."""
    members = vars(sys.modules[module])

    def __getattr__(name: str) -> Any:
        if name == "__version__" and module == "mstorch":
            return version_for(sys._getframe(1))
        if name.startswith("_"):
            # MindSpore has loaded all its modules, so programs reach private ones as attributes.
            is_package = "__path__" in members and name.isidentifier() and name[1:2] != "_"
            if is_package and find_spec(f".{name}", module):
                return import_module(f".{name}", module)
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if (found := find(name)) is not None:
            members[name] = found
            return found
        from difflib import get_close_matches

        near = get_close_matches(name, members.get("__all__", ()), 1, 0.8)
        message = describe(f"{module}.{name}") + "".join(f" Did you mean {n}?" for n in near)
        # `from module import name` would replace an AttributeError, and its message, by its own.
        raise (ImportError if _is_importing(sys._getframe(1)) else _NoName)(message)

    members["__getattr__"] = __getattr__
    # Libraries fill their registries from `dir`, so it lists the names that are not loaded yet.
    members["__dir__"] = lambda: sorted({*members, *members.get("__all__", ())})
