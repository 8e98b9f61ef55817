"""Whether a call on a tensor was written for torch or for MindSpore, where the two disagree."""

from __future__ import annotations

import linecache
import os
import re
from functools import lru_cache
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from .rank import remember

TORCH = "torch"  # within a plain torch Module, or in torch's own code
MINDSPORE = "mindspore"  # elsewhere in a file that imports mindspore
EITHER = "either"  # anywhere else: the arguments decide, and torch's meaning if they cannot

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
        self.last = ""  # the dialect of its latest call
        self.in_plain_module: bool | None = None  # None unless it is a module's method
        # Cells inherit Module's own methods, so those tell nothing.
        if code.co_varnames[:1] == ("self",) and path != torch.nn.modules.module.__file__:
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module):
                self.in_plain_module = not hasattr(type(owner), "construct")


@lru_cache(maxsize=1024)
def _file_dialect(path: str) -> str:
    return MINDSPORE if any(map(_IMPORT.match, linecache.getlines(path))) else EITHER


_known: dict[int, _Code] = {}


def _learn(frame: FrameType) -> _Code:
    return remember(_known, id(frame.f_code), _Code(frame))


def dialect(frame: FrameType) -> str:
    """The dialect of the call that `frame` is making. The nearest module's method decides."""
    caller = facts = _known.get(id(frame.f_code)) or _learn(frame)
    if caller.library:
        return caller.library
    outer: Any = frame
    while facts.in_plain_module is None and (outer := outer.f_back) is not None:
        facts = _known.get(id(outer.f_code)) or _learn(outer)
        if facts.recomputes and caller.last:  # The module that called it in forward is gone.
            return caller.last
    caller.last = TORCH if facts.in_plain_module else _file_dialect(caller.code.co_filename)
    return caller.last
