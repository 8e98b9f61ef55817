"""Whether a call on a tensor was written for torch or for MindSpore, where the two disagree."""

from __future__ import annotations

import linecache
import os
import re
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from .rank import local, remember

TORCH = "torch"  # within a plain torch Module, or in torch's own code
MINDSPORE = "mindspore"  # within a Cell or a gradient function, or in a file that imports mindspore
EITHER = "either"  # anywhere else: the arguments decide

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_IMPORT = re.compile(r"\s*(import|from)\s+mindspore\b")


class _Code:
    """What a function's code says about the calls made in it and below it."""

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code  # Holding it keeps its id.
        path = code.co_filename
        self.library = (
            TORCH if path.startswith(_TORCH) else EITHER if path.startswith(_OURS) else ""
        )
        self.recomputes = path == torch.utils.checkpoint.__file__ and code.co_name in (
            "recompute_fn",
            "backward",
        )
        self.module = self.last = ""
        self.imports: bool | None = None
        # Cells inherit Module's own methods, so those tell nothing.
        if code.co_varnames[:1] == ("self",) and path != torch.nn.modules.module.__file__:
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module):
                self.module = MINDSPORE if hasattr(type(owner), "construct") else TORCH

    def imports_mindspore(self) -> bool:
        if self.imports is None:
            self.imports = any(map(_IMPORT.match, linecache.getlines(self.code.co_filename)))
        return self.imports


_known: dict[int, _Code] = {}


def _learn(frame: FrameType) -> _Code:
    return remember(_known, id(frame.f_code), _Code(frame))


def dialect(frame: FrameType) -> str:
    """The dialect of the call that `frame` is making. The nearest module's method decides."""
    caller = facts = _known.get(id(frame.f_code)) or _learn(frame)
    if caller.library:
        return caller.library
    outer: Any = frame
    while not facts.module:
        if facts.recomputes and caller.last:  # The module that called it in forward is gone.
            return caller.last
        outer = outer.f_back
        if outer is None:
            call = local.rank.call
            meant = (call and call.gradient_depth) or caller.imports_mindspore()
            caller.last = MINDSPORE if meant else EITHER
            return caller.last
        facts = _known.get(id(outer.f_code)) or _learn(outer)
    caller.last = facts.module
    return facts.module
