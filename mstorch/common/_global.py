"""The methods that present a sharded tensor as its global value."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch

from .._runtime.base import ShapeError, no_dispatch, user_line
from .._runtime.base.torch_private import dispatch_is_off, never_compile
from .._runtime.data_parallel import check_writes, read
from .._runtime.dispatch import (
    before_write,
    check_armed,
    dispatch,
    inherit,
    refuse_flex_attention,
    refuse_transform,
    require_own_memory,
    resolved,
    rewrite,
    stand_in,
)
from .._runtime.manual import torch_collectives
from .._runtime.redistribute import redistribution
from .._runtime.state import Rank, current, position, require_world
from .._runtime.step import backward, shard_like, tensor_gradients
from .._runtime.tensor import (
    DeferredInit,
    ShardedTensor,
    alias,
    dtensor,
    geometry,
    global_shape,
    held_layout,
    is_copy,
    is_sharded,
    layout_of,
    meta,
    raw_data,
    raw_grad,
    replace_data,
    tag,
)
from .._runtime.tensor.semantics import TORCH, meant_by
from .._sharding.layout import Layout
from . import _dcp, _pickling

T = TypeVar("T", bound=torch.Tensor)

# It assigns to the `data` of plain parameters too, which would take a shard unseen.
_SETS_PLAIN_DATA = torch.nn.utils.vector_to_parameters.__code__


class _Size(int):
    """MindSpore's `size`, the number of elements; called, it is torch's."""

    shape: torch.Size

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def _complex_part(view: Callable[[torch.Tensor], torch.Tensor]) -> property:
    """torch's own setter would write to the shard unseen."""

    def assign(tensor: torch.Tensor, value: torch.Tensor | float) -> None:
        view(tensor)[...] = value

    return property(view, assign, doc=f"The {view.__name__} part of each element, as a view.")


class GlobalTensor(ShardedTensor):
    """With dispatch off, as in the engine, the sizes and values here are those of the shard."""

    shape: Any  # `Tensor` gives it the type that the calling code expects

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return dispatch(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """torch calls this only for a tensor that has been `armed`."""
        return check_armed(func, types, args, kwargs)

    @property
    def size(self) -> Any:
        """The global number of elements. Called as `size()` or `size(dim)`, it is torch's."""
        if self._layout or self._pending:  # `vmap` asks for this before it takes the bare shard.
            refuse_transform(self, sys._getframe(1))
        size = _Size(self.numel())
        size.shape = torch.Size(self.shape)
        return size

    @property
    def is_nested(self) -> bool:  # type: ignore[override]
        """Never. It is the first thing that `flex_attention` asks, before it goes to a compiler."""
        refuse_flex_attention(self, sys._getframe(1))
        return False

    def numel(self) -> int:
        """The global number of elements."""
        return prod(self.shape)

    nelement = numel

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that the global value takes."""
        return self.numel() * self.element_size()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    @property
    def sharding(self) -> Layout:
        """The layout: which rank holds which block of the tensor."""
        if self._layout is not None:
            return self._layout
        if self._pending is not None and self._pending.layout is not None:
            return self._pending.layout
        rank = current()
        return Layout.replicated(
            tuple(self.shape), position(rank)[1] if rank.config.global_view else 1
        )

    @property
    def placements(self) -> tuple[Any, ...]:
        """DTensor's placements on `device_mesh`."""
        return dtensor.placements(self.sharding)

    @property
    def device_mesh(self) -> Any:
        """The DeviceMesh of `placements`. Asking may open process groups, so all ranks must ask."""
        layout = self.sharding
        with no_dispatch():
            return dtensor.device_mesh(current(), layout)

    def _finished(self) -> Any:
        rank = current()
        if rank.router and rank.router.takes(torch.clone, [self], None):
            return rank.router.read(self)
        return stand_in(rank, resolved(rank, self))

    def to_local(self) -> torch.Tensor:
        """This rank's shard, as a plain tensor that shares memory and gradient."""
        with no_dispatch():
            shard = alias(self._finished())
            before_write(current(), [])  # The caller may write to it unseen.
            return shard

    def full_tensor(self) -> torch.Tensor:
        """The global value as a plain tensor. If it is sharded, every rank must call this."""
        with no_dispatch():
            tensor = self._finished()
            if is_sharded(tensor):
                target = Layout.replicated(tensor._layout.shape, tensor._layout.world)
                tensor = read(redistribution(current(), tensor._layout, target), tensor)
            return alias(tensor)

    def to_dtensor(self) -> Any:
        """A DTensor that shares memory and gradient."""
        rank = current()
        require_world(rank)
        with no_dispatch():
            tensor = self._finished()
            return dtensor.to_dtensor(rank, alias(tensor), held_layout(rank, tensor))

    def _host(self) -> torch.Tensor:
        with no_dispatch(), torch.no_grad():
            value = self.full_tensor().detach()
            if value.is_meta:
                value = meta.global_value(current(), self)
            value = value.to_dense().cpu().resolve_conj().resolve_neg()
            return value.float() if value.dtype == torch.bfloat16 else value

    def asnumpy(self) -> np.ndarray:
        """A copy of the global value. If the tensor is sharded, every rank must call this."""
        with no_dispatch():
            array = self._host().numpy()
        return array if is_sharded(self) else array.copy()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The global value. It shares the memory of a replicated CPU tensor, or is read-only."""
        with no_dispatch():
            tensor = resolved(current(), self)
            array = self._host().numpy()
        if self.device.type == "cpu" and (is_sharded(tensor) or is_copy(tensor)):
            array = array.copy() if is_copy(tensor) else array
            array.flags.writeable = False  # A write would reach the tensor on one device.
        return array

    def as_subclass(self, cls: type[T]) -> T:
        """The same memory under another class, which must be the global tensor's."""
        with no_dispatch():
            tensor = self._finished()
            require_own_memory(tensor, "as_subclass")
            return torch.Tensor.as_subclass(tensor, cls)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        shares = not copy and meant_by(sys._getframe(1)) == TORCH
        array = self.numpy() if shares else self.asnumpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __float__(self) -> float:
        return float(self.item())

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise ShapeError(
                f"The truth of a tensor of shape {self.shape} at {user_line()} is ambiguous. "
                "Use any() or all()."
            )
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.numel() == 1 else format(str(self), spec)

    def _value_text(self) -> str | None:
        """The value, if this rank can show it without the others."""
        with no_dispatch():
            tensor = getattr(self._pending, "result", None)
            tensor = self if tensor is None else tensor
            waiting = tensor._pending is not None and not isinstance(tensor._pending, DeferredInit)
            if waiting or is_sharded(tensor) or tensor.is_meta or current().is_dry_run:
                return None
            return str(tensor._host().numpy())

    def __str__(self) -> str:
        return self._value_text() or repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        text = self._value_text()
        detail = f"sharding={self.sharding}" if text is None else f"value={text}"
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, {detail})"

    @property
    def data(self) -> Any:
        """The same memory and layout, detached from autograd. Setting it replaces the value."""
        if sys._getframe(1).f_code is _SETS_PLAIN_DATA:
            return self.full_tensor().detach()
        if current().router:
            return torch.detach(self)
        with no_dispatch():
            tensor: Any = resolved(current(), self)
            result = tag(raw_data.__get__(tensor), tensor._layout)
            inherit(current(), result, tensor, torch.detach)
            return result

    @data.setter
    def data(self, value: Any) -> None:
        self._set_data(value)

    def _set_data(self, value: Any) -> None:
        rank = current()
        with no_dispatch(), torch.no_grad():
            tensor: Any = resolved(rank, self)
            value = resolved(rank, dtensor.adopt(rank, value))
            check_writes(rank, [tensor])
            before_write(rank, [])
            if rank.is_dry_run:
                return
            is_lasting = tensor._is_param or tensor.requires_grad
            if is_lasting and global_shape(value) == global_shape(tensor):
                _replace_shard(rank, tensor, value)
            else:
                replace_data(tensor, value, layout_of(value))
                inherit(rank, tensor, value, torch.detach)

    real, imag = _complex_part(torch.real), _complex_part(torch.imag)

    @property
    def grad(self) -> Any:
        """The accumulated gradient, or None."""
        return raw_grad.__get__(self) if dispatch_is_off() else tensor_gradients.get_grad(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        tensor_gradients.set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Add this tensor's gradients to the `grad` of the leaves. It takes torch's arguments."""
        backward.tensor_backward(self, *args, **kwargs)

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        """Call `hook` on the global gradient, which it may replace. Returns a removable handle."""
        return tensor_gradients.add_hook(self, hook)

    is_complex = torch_collectives.is_complex
    __copy__ = _pickling.shallow_copy
    __deepcopy__ = _pickling.deep_copy
    __reduce_ex__ = _pickling.reduce
    __create_write_items__ = _dcp.write_items
    __create_chunk_list__ = _dcp.chunks
    __get_tensor_shard__ = _dcp.shard


def _replace_shard(rank: Rank, weight: ShardedTensor, value: torch.Tensor) -> None:
    """A weight keeps its layout, so it shares the memory only of a value in that layout."""
    shard = shard_like(rank, value, held_layout(rank, weight), "The data")
    shares = shard is value and not is_copy(value)
    raw_data.__set__(weight, shard if shares else shard.clone())
    where = getattr(value, "_geometry", None) if shares else geometry.preserved(value)
    weight._geometry = where if is_sharded(weight) else None


for _member in vars(GlobalTensor).values():
    _parts = (getattr(_member, name, None) for name in ("fget", "fset", "__func__"))
    never_compile(*filter(inspect.isfunction, (_member, *_parts)))


@rewrite(torch.numel, torch.Tensor.numel, everywhere=True)
def _numel(input: Any) -> int:
    return input.numel()
