"""`Tensor`: a torch tensor that also has MindSpore's methods and keywords.

Within a plain torch Module every method is torch's. Elsewhere, where the two give one name two
meanings, the keywords or the types of the arguments decide.
"""

from __future__ import annotations

import builtins
import inspect
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._rules.indexing.entries import pick, put, put_rows
from .._rules.reduction import segments
from .._runtime.base import ShapeError, constant, lasting, no_dispatch, upload, user_line
from .._runtime.base.torch_private import dispatch_is_off, is_checkpoint_code, never_compile
from .._runtime.dispatch import dispatch, resolved
from .._runtime.state import current
from .._runtime.tensor import (
    DeferredInit,
    Pending,
    global_shape,
    layout_of,
    placeholder,
    raw_shape,
    tag,
)
from .._runtime.tensor.dtensor import adopt
from .._runtime.tensor.semantics import TORCH, meant_by
from . import _assignment, _methods, _reducing
from ._global import GlobalTensor
from ._shared_methods import SharedMethods
from .dtype import pytype_to_dtype
from .symbol import Symbol

__all__ = ["Tensor", "tensor"]


def copy_of(data: Any, dtype: Any = None) -> Any:
    """A new mstorch tensor with no gradient, on the rank's device. Dispatch must be off."""
    rank, dtype = current(), None if dtype is None else pytype_to_dtype(dtype)
    device = None if rank.device.type == "cpu" else rank.device
    if isinstance(data, torch.Tensor):
        data = resolved(rank, adopt(rank, data))
        shard = data.detach()
        if device and shard.is_cpu and shard.layout is torch.strided:
            return tag(upload(shard.contiguous(), device, dtype), layout_of(data))
        device = None if data.is_meta else device
        shard = shard.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        return tag(shard, layout_of(data))
    if isinstance(data, (list, tuple)):
        data = _nested_values(data)
    if isinstance(data, (np.ndarray, np.generic)):
        source = torch.from_numpy(np.require(np.asarray(data), requirements=["C", "W"]))
        if device:
            return tag(upload(source, device, dtype), None)
        return tag(lasting(source.shape, dtype or source.dtype, rank.device).copy_(source), None)
    if not isinstance(data, (list, bool, int, float, complex)):
        raise TypeError(f"Tensor at {user_line()} takes numbers, arrays or tensors, not {data!r}.")
    return tag(constant(data, device, dtype) if device else torch.tensor(data, dtype=dtype), None)


def _nested_values(items: Any) -> Any:
    """A list of numbers as it is, and one that holds arrays or tensors as an array."""
    if isinstance(items, torch.Tensor):
        return items.asnumpy() if isinstance(items, GlobalTensor) else items.detach().cpu().numpy()
    if not isinstance(items, (list, tuple)):
        return items
    values = [_nested_values(item) for item in items]
    return np.array(values) if any(isinstance(v, np.ndarray) for v in values) else values


class Tensor(SharedMethods, result=True):
    """A copy of `input_data`, which keeps NumPy's data type; or with `init`, a lazy tensor.

    With only a `shape`, in which None or a `Symbol` is an open size, it describes an input for
    `compile`, `explain` or `set_inputs`.
    """

    def __new__(
        cls,
        input_data: Any = None,
        dtype: Any = None,
        shape: Any = None,
        init: Any = None,
        const_arg: builtins.bool = False,
        device: Any = None,
    ) -> Tensor:
        if init is not None and input_data is None:
            return init._tensor(shape, dtype)
        with no_dispatch():
            if input_data is None and (shape is not None or dtype is not None):
                return _described(shape, pytype_to_dtype(dtype or torch.float32))
            return copy_of(input_data, dtype)

    if not TYPE_CHECKING:  # A type checker would take this signature in place of `__new__`'s.

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            pass

    @staticmethod
    def from_numpy(array: np.ndarray) -> Tensor:
        """A tensor that shares the array's memory."""
        with no_dispatch():
            return tag(torch.from_numpy(array), None)

    @property
    def has_init(self) -> builtins.bool:
        """Whether an initializer is still to run."""
        return isinstance(self._pending, DeferredInit)

    def init_data(self) -> Tensor:
        """Run the initializer now, if it is still pending, and return the tensor."""
        with no_dispatch():
            resolved(current(), self)
        return self

    @property
    def shape(self) -> Any:  # type: ignore[override]
        """The global shape: a tuple, or within a plain torch Module a torch.Size."""
        if dispatch_is_off():
            return raw_shape(self)
        caller = sys._getframe(1)
        # A checkpoint compares the shapes of saved shards, once with dispatch off and once on.
        if is_checkpoint_code(caller):
            with no_dispatch():
                return raw_shape(self)
        if self._layout is not None:
            shape = self._layout.shape
        else:
            with no_dispatch():
                shape = global_shape(self)
        return torch.Size(shape) if meant_by(caller) == TORCH else shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The steps in bytes of a contiguous tensor of this shape."""
        steps = torch.empty(self.shape, device="meta").stride()
        return tuple(step * self.element_size() for step in steps)

    @property
    def T(self) -> Tensor | Any:  # type: ignore[override]
        """The tensor with all its dimensions reversed."""
        return _methods.reversed_axes(self)

    @property
    def mT(self) -> Tensor | Any:  # type: ignore[override]
        """The tensor with its last two dimensions swapped."""
        return torch.transpose(self, -2, -1) if self.ndim else self

    def value(self) -> Tensor | Any:
        """The tensor itself."""
        return self

    def astype(self, dtype: Any, copy: builtins.bool = True) -> Tensor | Any:
        """The tensor cast to a torch, NumPy or Python type. `copy` has no effect."""
        return self.to(pytype_to_dtype(dtype))

    def copy(self) -> Tensor | Any:
        """A copy through which gradients flow."""
        return torch.clone(self)

    def assign_value(self, value: Any) -> Tensor | Any:
        """Overwrite the elements in place, unseen by autograd, and return the tensor."""
        with torch.no_grad():
            return self.copy_(_methods.tensor_of(value, self))

    def set_const_arg(self, const_arg: builtins.bool = True) -> Tensor:
        """Accepted and without effect: there is no graph."""
        return self

    def expand_dims(self, axis: int) -> Tensor | Any:
        """The tensor with a new dimension of size 1 at `axis`."""
        return torch.unsqueeze(self, axis)

    def fill(self, value: Any) -> Tensor | Any:
        """A new tensor of this shape and type, with `value` in every element."""
        return torch.full_like(self, value)

    def reverse(self, axis: Any) -> Tensor | Any:
        """The tensor with the order of its elements reversed along the given axes."""
        return torch.flip(self, axis)

    def reverse_sequence(
        self, seq_lengths: Any, seq_dim: int = 0, batch_dim: int = 0
    ) -> Tensor | Any:
        """The tensor with the first `seq_lengths[i]` steps of each sequence `i` reversed."""
        return _methods.reversed_sequences(self, seq_lengths, seq_dim, batch_dim)

    def inv(self) -> Tensor | Any:
        """The reciprocal of each element."""
        return torch.reciprocal(self)

    def invert(self) -> Tensor | Any:
        """The bitwise complement of each element."""
        return torch.bitwise_not(self)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Tensor | Any:
        """The positions at which the values `v` would keep this sorted tensor in order."""
        return torch.searchsorted(self, _methods.tensor_of(v, self), side=side, sorter=sorter)

    def ptp(self, axis: Any = None, keepdims: builtins.bool = False) -> Tensor | Any:
        """The maximum minus the minimum, along `axis` or over the tensor."""
        return self.amax(axis, keepdims) - self.amin(axis, keepdims)

    def top_k(self, k: int, sorted: builtins.bool = True) -> tuple[Tensor | Any, ...]:
        """The `k` largest values along the last axis, in order, and their int32 indices."""
        return tuple(_reducing.CLASHING["topk"](self, k))

    def argmax_with_value(
        self, axis: int = 0, keep_dims: builtins.bool = False
    ) -> tuple[Tensor | Any, ...]:
        """The largest values along `axis`, and then their indices."""
        return tuple(torch.max(self, axis, keep_dims))

    def argmin_with_value(
        self, axis: int = 0, keep_dims: builtins.bool = False
    ) -> tuple[Tensor | Any, ...]:
        """The smallest values along `axis`, and then their indices."""
        return tuple(torch.min(self, axis, keep_dims))

    def gather_elements(self, dim: int, index: Any) -> Tensor | Any:
        """For each element of `index`, the element at that position along `dim`."""
        return dispatch(pick, (self, index, _methods.slabs(self, dim, elements=True, wraps=True)))

    def gather_nd(self, indices: Any) -> Tensor | Any:
        """The entries at the coordinates that the last dimension of `indices` holds."""
        return dispatch(pick, (self, indices, _methods.points(indices)))

    def inplace_update(self, v: Any, indices: Any) -> Tensor | Any:
        """A copy with the rows `indices` set to `v`. As in MindSpore 2, it is not in place."""
        return dispatch(put_rows, (self, v, _methods.row_numbers(indices), "update"))

    def scatter_sub(x: Tensor, indices: Any, updates: Any) -> Tensor | Any:
        """A copy, with `updates` subtracted at the coordinates in `indices`."""
        return dispatch(put, (x, indices, updates, _methods.points(indices), "sub"))

    def scatter_mul(x: Tensor, indices: Any, updates: Any) -> Tensor | Any:
        """A copy, multiplied by `updates` at the coordinates in `indices`."""
        return dispatch(put, (x, indices, updates, _methods.points(indices), "mul"))

    def scatter_div(x: Tensor, indices: Any, updates: Any) -> Tensor | Any:
        """A copy, divided by `updates` at the coordinates in `indices`."""
        return dispatch(put, (x, indices, updates, _methods.points(indices), "div"))

    def scatter_max(x: Tensor, indices: Any, updates: Any) -> Tensor | Any:
        """A copy, raised to at least `updates` at the coordinates in `indices`."""
        return dispatch(put, (x, indices, updates, _methods.points(indices), "max"))

    def scatter_min(x: Tensor, indices: Any, updates: Any) -> Tensor | Any:
        """A copy, lowered to at most `updates` at the coordinates in `indices`."""
        return dispatch(put, (x, indices, updates, _methods.points(indices), "min"))

    def unsorted_segment_max(self, segment_ids: Any, num_segments: Any) -> Tensor | Any:
        """For each segment, the maximum of the rows that `segment_ids` assigns to it."""
        return dispatch(segments.segment_reduce, (self, segment_ids, int(num_segments), "max"))

    def unsorted_segment_min(self, segment_ids: Any, num_segments: Any) -> Tensor | Any:
        """For each segment, the minimum of the rows that `segment_ids` assigns to it."""
        return dispatch(segments.segment_reduce, (self, segment_ids, int(num_segments), "min"))

    def unsorted_segment_prod(self, segment_ids: Any, num_segments: Any) -> Tensor | Any:
        """For each segment, the product of the rows that `segment_ids` assigns to it."""
        return dispatch(segments.segment_reduce, (self, segment_ids, int(num_segments), "prod"))

    __setitem__ = _assignment.setitem


def tensor(
    input_data: Any = None,
    dtype: Any = None,
    shape: Any = None,
    init: Any = None,
    const_arg: bool = False,
) -> Tensor:
    """The same as `Tensor(...)`."""
    return Tensor(input_data, dtype, shape, init, const_arg)


class _NoValue(Pending):
    def resolve(self, rank: Any, tensor: Any, wanted: Any) -> Any:
        raise ShapeError(
            f"The tensor used at {user_line()} has sizes that are None, so it only describes an "
            "input for compile or set_inputs. Pass a tensor with values."
        )


class _Unsized(Tensor):
    """As in MindSpore, -1 stands for a size that is not known, and (-2,) for any shape."""

    _sizes: tuple[int, ...]
    _declared_sizes: tuple[int | Symbol, ...] | None  # for the planner

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._sizes

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


def _described(shape: Any, dtype: torch.dtype) -> Any:
    sizes = (
        (-2,) if shape is None else tuple(int(n) if hasattr(n, "__index__") else -1 for n in shape)
    )
    if all(n >= 0 for n in sizes):
        return tag(torch.zeros(sizes, dtype=dtype, device=current().device), None)
    result: Any = placeholder(tuple(max(n, 1) for n in sizes), dtype, current().device)
    result.__class__ = _Unsized
    result._sizes, result._pending = sizes, _NoValue()
    known = (
        n if n >= 0 else s if isinstance(s, Symbol) else Symbol()
        for n, s in zip(sizes, shape or ())
    )
    result._declared_sizes = None if sizes == (-2,) else tuple(known)
    return result


def _operator(name: str) -> Any:
    """Goes straight to dispatch: that is quicker, and torch's own would refuse a NumPy array."""
    method = getattr(torch.Tensor, f"__{name}__")

    def operator(self: Tensor, other: Any) -> Any:
        return method(self, other) if dispatch_is_off() else dispatch(method, (self, other))

    return operator


def _define_operator(name: str, function: Any) -> None:
    """Make a closure an operator method of `Tensor`, under the name by which pickle finds it."""
    function.__name__, function.__qualname__ = f"__{name}__", f"Tensor.__{name}__"
    function.__module__ = __name__
    function.__doc__ = f"Python's `{function.__name__}`, computed on the global values."
    setattr(Tensor, function.__name__, function)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]:
    _define_operator(_name, _operator(_name))
    _define_operator(f"r{_name}", _operator(f"r{_name}"))
    _define_operator(f"i{_name}", _assignment.augmented(_name))
for _name in ["matmul", "rmatmul", "eq", "ne", "lt", "le", "gt", "ge"]:
    _define_operator(_name, _operator(_name))

never_compile(Tensor.shape.fget, *filter(inspect.isfunction, vars(Tensor).values()))  # type: ignore[attr-defined]
