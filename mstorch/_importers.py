"""Which modules import `mindspore`. In those, tensors' methods have MindSpore's meanings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any

# Such a module has a global of this name.
IMPORTS_MINDSPORE = "__imports_mindspore__"


def version_for(caller: FrameType) -> str:
    """Programs choose their branches by MindSpore's version: it is that whose API we follow."""
    return "2.10.0" if IMPORTS_MINDSPORE in caller.f_globals else "0.2.0"


def noting_importers(original: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    """An `__import__` that marks the modules which import mindspore.

    Finders are asked only at the first import, and the alias gives the very modules of mstorch, so
    nothing else tells such a module from one that imports mstorch.
    """

    def __import__(
        name: str,
        globals: dict[str, Any] | None = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        if globals is not None and not level and name.partition(".")[0] == "mindspore":
            globals[IMPORTS_MINDSPORE] = True
        return original(name, globals, locals, fromlist, level)

    return __import__
