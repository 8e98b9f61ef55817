"""Whether a call on a tensor was written for torch or for MindSpore, where the two disagree.

Within a method of a plain torch Module, and all that it calls, the meaning is torch's. Elsewhere it
follows what the calling module has imported: `mindspore`, or torch and nothing of mstorch.
"""

import inspect
import sys
from types import FrameType, FunctionType, ModuleType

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


def _imported_packages(frame: FrameType) -> set[str]:
    """The packages from which the frame's module holds a module, a class or a function."""
    values = list(frame.f_globals.values())
    names = [value.__name__ for value in values if type(value) is ModuleType]
    names += [value.__module__ for value in values if issubclass(type(value), (type, FunctionType))]
    return {str(name).partition(".")[0] for name in names}


class _Code:
    """What holds for every call of a function, whichever of them comes first."""

    def __init__(self, frame: FrameType) -> None:
        self.code, package, kind = frame.f_code, package_of(frame), _defining_class(frame)
        self.library = {"torch": TORCH, "mstorch": EITHER}.get(package)
        packages = () if self.library else _imported_packages(frame)
        self.knows_only_torch = "torch" in packages and "mstorch" not in packages
        self.is_checkpoint = is_checkpoint_code(frame)
        # Cells inherit Module's own methods, so those tell nothing.
        self.is_plain = _is_plain(kind) if kind and kind is not torch.nn.Module else None
        # For a mixin's methods, and for the call of any module, the object decides.
        may_mix = kind and _is_plain(kind) is None and package not in sys.stdlib_module_names
        self.mixin = kind if may_mix or self.code is MODULE_CALL else None
        self.tells = self.is_plain is not None or bool(self.mixin) or self.is_checkpoint

    def in_plain_module(self, frame: FrameType) -> bool | None:
        """None if the frames further out must tell."""
        if self.is_checkpoint and (record := checkpoint_record(frame)):
            # Backward runs the function again, when the module that called it is gone.
            if "in_plain_module" not in vars(record):
                vars(record)["in_plain_module"] = _in_plain_module(frame.f_back)
            return vars(record)["in_plain_module"]
        is_mixed = self.mixin is not None and bool(type.__subclasses__(self.mixin))
        return _is_plain(type(receiver(frame))) if is_mixed else self.is_plain


_known: BoundedCache[int, _Code] = BoundedCache()  # by id, which each entry keeps in use


def _in_plain_module(frame: FrameType | None) -> bool:
    """The nearest method of a module on the stack decides."""
    while frame is not None:
        code = _known.get(id(frame.f_code)) or _known.put(id(frame.f_code), _Code(frame))
        if code.tells and (answer := code.in_plain_module(frame)) is not None:
            return answer
        frame = frame.f_back
    return False


def meant_by(frame: FrameType) -> str:
    """Whose meaning the call has that `frame` is making."""
    code = _known.get(id(frame.f_code)) or _known.put(id(frame.f_code), _Code(frame))
    if code.library:
        return code.library
    start = frame if code.tells else frame.f_back
    if code.is_plain or (code.is_plain is None and _in_plain_module(start)):
        return TORCH
    if IMPORTS_MINDSPORE in frame.f_globals:
        return MINDSPORE
    return TORCH if code.knows_only_torch else EITHER
