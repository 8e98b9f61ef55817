"""Whether a call on a tensor was written for torch or for MindSpore, where the two disagree.

Within a method of a plain torch Module, and all that it calls, the meaning is torch's. Elsewhere it
follows whether the calling module has imported `mindspore`.
"""

from __future__ import annotations

import inspect
from types import FrameType

import torch

from ..._importers import IMPORTS_MINDSPORE
from ..base import package_of, receiver
from ..base.torch_private import MODULE_CALL, checkpoint_record, is_checkpoint_code
from ..state import BoundedCache

TORCH, MINDSPORE = "torch", "mindspore"
EITHER = "either"  # the arguments decide, and torch's meaning if they cannot


def _is_plain(kind: type) -> bool | None:
    """Whether a class of modules is not one of Cells. None for any other class."""
    return not hasattr(kind, "_is_cell") if issubclass(kind, torch.nn.Module) else None


def _defining_class(frame: FrameType) -> type | None:
    """The class of which the frame's code is a method or a property."""
    for kind in type(receiver(frame)).__mro__:
        for member in vars(kind).values():
            member = member.fget if isinstance(member, property) else member
            function = inspect.unwrap(member) if inspect.isfunction(member) else None
            if getattr(function, "__code__", None) is frame.f_code:
                return kind
    return None


class _Code:
    """What holds for every call of a function, whichever of them comes first."""

    def __init__(self, frame: FrameType) -> None:
        self.code = frame.f_code  # Holding it keeps its id.
        self.library = {"torch": TORCH, "mstorch": EITHER}.get(package_of(frame))
        self.is_checkpoint = is_checkpoint_code(frame)
        kind = _defining_class(frame)
        # Cells inherit Module's own methods, so those tell nothing.
        self.is_plain = None if kind in (None, torch.nn.Module) else _is_plain(kind or object)
        # A mixin's methods, and the call of any module, depend on the object.
        self.mixin = (
            kind if self.code is MODULE_CALL or (kind and _is_plain(kind) is None) else None
        )
        self.tells = self.is_plain is not None or bool(self.mixin) or self.is_checkpoint


_known: BoundedCache[int, _Code] = BoundedCache()


def _in_plain_module(frame: FrameType | None) -> bool:
    """The nearest method of a module on the stack decides."""
    while frame is not None:
        code = _known.get(id(frame.f_code)) or _known.put(id(frame.f_code), _Code(frame))
        if code.tells:
            if code.is_plain is not None:
                return code.is_plain
            if code.is_checkpoint and (record := checkpoint_record(frame)):
                # Backward runs the function again, when the module that called it is gone.
                if "in_plain_module" not in vars(record):
                    vars(record)["in_plain_module"] = _in_plain_module(frame.f_back)
                return vars(record)["in_plain_module"]
            mixed = code.mixin is not None and bool(type.__subclasses__(code.mixin))
            if mixed and (is_plain := _is_plain(type(receiver(frame)))) is not None:
                return is_plain
        frame = frame.f_back
    return False


def meant_by(frame: FrameType) -> str:
    """Whose meaning the call has that `frame` is making."""
    code = _known.get(id(frame.f_code)) or _known.put(id(frame.f_code), _Code(frame))
    if code.library:
        return code.library
    if code.is_plain or (code.is_plain is None and _in_plain_module(frame)):
        return TORCH
    return MINDSPORE if IMPORTS_MINDSPORE in frame.f_globals else EITHER
