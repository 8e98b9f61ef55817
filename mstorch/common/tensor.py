"""`Tensor`: a torch tensor that also answers to MindSpore's spellings.

Where the two give one name two meanings, the keywords or the types of the arguments decide.
"""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np
import torch

from .._rules.lookup import Form, lookup
from .._runtime.dispatch import dispatch, register_class
from .._runtime.dtensor import adopt
from .._runtime.errors import calling_modules, user_line
from .._runtime.lazy import Lazy
from .._runtime.pending import finished
from .._runtime.rank import current
from .._runtime.shard import Shard, lasting, layout_of, tag
from .._runtime.torch_private import dispatch_is_off, no_dispatch
from ._whole import Whole
from .dtype import pytype_to_dtype

__all__ = ["Tensor"]

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "keep_dims": "keepdim"}


def _torch_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}


def _means_torch() -> bool:
    """Whether the nearest calling module is a plain torch one."""
    modules = [] if dispatch_is_off() else calling_modules()
    return dispatch_is_off() or (bool(modules) and not hasattr(modules[0], "construct"))


def copy_of(data: Any, dtype: Any = None) -> Any:
    """A new tensor of ours with no gradient, on the rank's device. Dispatch must be off."""
    rank, dtype = current(), None if dtype is None else pytype_to_dtype(dtype)
    device = None if rank.device.type == "cpu" else rank.device
    if isinstance(data, torch.Tensor):
        data = finished(rank, adopt(rank, data))
        device = None if data.is_meta else device
        shard = data.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        return tag(shard, layout_of(data))
    if isinstance(data, (list, tuple)):
        data = _nested_values(data)
    if isinstance(data, (np.ndarray, np.generic)):
        source = torch.from_numpy(np.require(np.asarray(data), requirements=["C", "W"]))
        return tag(lasting(source.shape, dtype or source.dtype, rank.device).copy_(source), None)
    if not isinstance(data, (list, bool, int, float, complex)):
        raise TypeError(f"Tensor at {user_line()} takes numbers, arrays or tensors, not {data!r}.")
    return tag(torch.tensor(data, dtype=dtype, device=device), None)


def _nested_values(items: Any) -> Any:
    """A list of numbers as it is, and one that holds arrays or tensors as an array."""
    if isinstance(items, torch.Tensor):
        return items.asnumpy() if isinstance(items, Whole) else items.detach().cpu().numpy()
    if not isinstance(items, (list, tuple)):
        return items
    values = [_nested_values(item) for item in items]
    return np.array(values) if any(isinstance(v, np.ndarray) for v in values) else values


class Tensor(Whole):
    """A copy of `input_data`, which keeps NumPy's data type; or with `init`, a lazy tensor."""

    def __new__(
        cls, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None
    ) -> Any:
        if init is not None and input_data is None:
            return init._tensor(shape, dtype)
        with no_dispatch():
            return copy_of(input_data, dtype)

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
        return isinstance(self._pending, Lazy)

    def init_data(self) -> Tensor:
        """Draw the whole value now."""
        with no_dispatch():
            finished(current(), self)
        return self

    def value(self) -> Tensor:
        return self

    def astype(self, dtype: Any, copy: builtins.bool = True) -> Any:
        return self.to(pytype_to_dtype(dtype))

    def copy(self) -> Any:
        return torch.clone(self)

    def expand_dims(self, axis: int) -> Any:
        return torch.unsqueeze(self, axis)

    @property
    def T(self) -> Any:  # type: ignore[override]
        return torch.permute(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:  # type: ignore[override]
        return torch.transpose(self, -2, -1)

    def transpose(self, *axes: Any, **dims: int) -> Any:
        """Two dimensions are swapped, a longer list or a tuple is a permutation, none reverses."""
        if dims or (len(axes) == 2 and isinstance(axes[0], int)):
            return torch.transpose(self, *axes, **dims)
        if not axes:
            return self.T
        return torch.permute(self, axes if isinstance(axes[0], int) else axes[0])

    def flatten(self, *args: Any, order: str = "C", **kwargs: Any) -> Any:
        if args and isinstance(args[0], str):
            order, args = args[0], args[1:]
        return torch.flatten(self.T if order == "F" else self, *args, **kwargs)

    def squeeze(self, *args: Any, **kwargs: Any) -> Any:
        dims = [d for d in (*args, *kwargs.values()) if d is not None and d != ()]
        return (
            torch.squeeze(self, dims[0] if len(dims) == 1 else dims)
            if dims
            else torch.squeeze(self)
        )

    def split(self, split_size: Any, *args: Any, **kwargs: Any) -> Any:
        return torch.Tensor.split(self, split_size, *args, **_torch_keywords(kwargs))

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """MindSpore's `gather(indices, axis)`, or torch's `gather(dim, index)`."""
        if "input_indices" not in kwargs and not (args and isinstance(args[0], torch.Tensor)):
            return torch.gather(self, *args, **kwargs)
        given = dict(zip(("input_indices", "axis"), args), **kwargs)
        form = Form(int(given["axis"]))
        return dispatch(lookup, (self, given["input_indices"], form))

    def sum(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and not isinstance(args[1], builtins.bool):
            args, kwargs = args[:1], dict(zip(("dtype", "keepdim"), args[1:]), **kwargs)
        return _reduce(torch.sum, self, *args, **_torch_keywords(kwargs))

    def mean(self, *args: Any, **kwargs: Any) -> Any:
        return _reduce(torch.mean, self, *args, **_torch_keywords(kwargs))

    def amax(self, *args: Any, **kwargs: Any) -> Any:
        return _reduce(torch.amax, self, *args, **_torch_keywords(kwargs))

    def amin(self, *args: Any, **kwargs: Any) -> Any:
        return _reduce(torch.amin, self, *args, **_torch_keywords(kwargs))

    def any(self, *args: Any, **kwargs: Any) -> Any:
        return _reduce(torch.any, self, *args, **_torch_keywords(kwargs))

    def all(self, *args: Any, **kwargs: Any) -> Any:
        return _reduce(torch.all, self, *args, **_torch_keywords(kwargs))

    def prod(self, *args: Any, **kwargs: Any) -> Any:
        return _reduce(_product, self, *args, **_torch_keywords(kwargs))

    def max(self, *args: Any, **kwargs: Any) -> Any:
        """With `axis=` the values alone; with a positional or `dim=` axis also the indices."""
        return _extreme(torch.max, torch.amax, self, args, kwargs)

    def min(self, *args: Any, **kwargs: Any) -> Any:
        return _extreme(torch.min, torch.amin, self, args, kwargs)

    def std(self, *args: Any, **kwargs: Any) -> Any:
        """Divides by n in a Cell or outside any module, and by n - 1 in a plain torch Module."""
        return _spread(torch.std, self, args, kwargs)

    def var(self, *args: Any, **kwargs: Any) -> Any:
        return _spread(torch.var, self, args, kwargs)


def _operator(name: str) -> Any:
    """Goes straight to dispatch: that is quicker, and torch's own would refuse a NumPy array."""
    method = getattr(torch.Tensor, f"__{name}__")

    def operator(self: Tensor, other: Any) -> Any:
        return method(self, other) if dispatch_is_off() else dispatch(method, (self, other))

    return operator


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
]:
    for _spelling in (_name, f"r{_name}", f"i{_name}"):
        if hasattr(torch.Tensor, f"__{_spelling}__"):
            setattr(Tensor, f"__{_spelling}__", _operator(_spelling))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(Tensor, f"__{_name}__", _operator(_name))

Shard.result_class = Tensor
register_class(Tensor)


def _reduce(func: Any, x: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """None and () both mean all dimensions."""
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    if not isinstance(dim, int) and not dim:
        dim = tuple(range(x.ndim))
    return func(x, dim, keepdim, **kwargs)


def _product(x: Tensor, dim: Any, keepdim: bool, **kwargs: Any) -> Any:
    for each in sorted(
        (d % x.ndim for d in ([dim] if isinstance(dim, int) else dim)), reverse=True
    ):
        x = torch.prod(x, each, keepdim, **kwargs)  # type: ignore[assignment]
    return x


def _extreme(with_indices: Any, values: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    indices = kwargs.pop("return_indices", False)
    by_axis = not _NUMPY_KEYWORDS.keys().isdisjoint(kwargs)
    if not indices and (by_axis or (args and isinstance(args[0], (tuple, list, type(None))))):
        return _reduce(values, x, *args, **_torch_keywords(kwargs))
    return with_indices(x, *args, **_torch_keywords(kwargs))


def _spread(func: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    for_mindspore = not {"axis", "ddof", "keepdims"}.isdisjoint(kwargs)
    for_torch = kwargs or any(isinstance(arg, bool) for arg in args[:2]) or _means_torch()
    if for_torch and not for_mindspore:
        return func(x, *args, **kwargs)
    given = dict(zip(("axis", "ddof", "keepdims"), args), **kwargs)
    dim = None if given.get("axis") == () else given.get("axis")
    return func(x, dim, correction=int(given.get("ddof", 0)), keepdim=given.get("keepdims", False))
