"""`x += y` and `x[...] = v`, which mean different things in torch and in MindSpore."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from .._rules.indexing.subscripts import as_meant
from .._runtime.base.torch_private import dispatch_is_off
from .._runtime.dispatch import Replaced, dispatch, replace_with
from .._runtime.pipeline import ghost_of
from .._runtime.state import current
from .._runtime.tensor import is_copy
from .._runtime.tensor.semantics import MINDSPORE, TORCH, meant_by

_SETITEM = torch.Tensor.__setitem__


def augmented(name: str) -> Callable[..., Any]:
    """An operator such as `+=`. In MindSpore it makes a new tensor; aliases keep the old one."""
    fresh, in_place = (getattr(torch.Tensor, f"__{i}{name}__") for i in ("", "i"))

    def operator(self: Any, other: Any) -> Any:
        if dispatch_is_off():
            return in_place(self, other)
        meant = meant_by(sys._getframe(1))
        if self._is_param or meant == TORCH or (meant != MINDSPORE and _fits(self, other, name)):
            return dispatch(in_place, (self, other))
        result = dispatch(fresh, (self, other))
        if current().is_dry_run and not self.is_meta and _alike(self, result):
            return self.copy_(result)  # It may be a Cell's attribute, which a dry run must keep.
        return result

    return operator


def _fits(target: Any, other: Any, name: str) -> bool:
    """Whether the result's shape and type allow a write in place."""
    if not isinstance(other, (torch.Tensor, int, float, complex)):
        return True
    shape, sizes = target.shape, getattr(other, "shape", ())
    if len(sizes) > len(shape) or any(n == 1 != m for n, m in zip(shape[::-1], sizes[::-1])):
        return False
    if target.is_floating_point():
        return True
    return name != "truediv" and torch.can_cast(torch.result_type(target, other), target.dtype)


def _alike(old: Any, new: Any) -> bool:
    return (old.shape, old.dtype, old.requires_grad) == (new.shape, new.dtype, new.requires_grad)


def setitem(self: Any, index: Any, value: Any) -> None:
    """In MindSpore, writing to a tensor that backward needs is allowed. So we write to a copy."""
    if dispatch_is_off():
        return _SETITEM(self, index, value)
    caller = sys._getframe(1)
    pending, index = self._pending, as_meant(index, lambda: caller)
    if isinstance(pending, Replaced) and not (
        pending.was_read or is_copy(pending.result) or ghost_of(self)
    ):
        self = pending.result
    elif _is_recorded(self) and meant_by(caller) == MINDSPORE:
        copy = torch.clone(self)
        replace_with(self, copy)
        self = copy
    dispatch(_SETITEM, (self, index, value))


def _is_recorded(tensor: Any) -> bool:
    """Whether autograd may have saved a tensor. A write to a view must reach its base, though."""
    if tensor._is_param or is_copy(tensor) or not torch.is_grad_enabled():
        return False
    if ghost := ghost_of(tensor):
        return ghost.slot.is_tracked and not ghost.is_view
    return not tensor.is_leaf and not tensor._is_view()
