"""Refusing the calls that reach a shard without passing `__torch_function__`.

Constructors such as `torch.Tensor(x)`, TorchScript and `torch.func` go straight to torch's kernels,
and would take a shard for the global tensor. A dispatch mode sees them, but it costs every kernel a
Python call. So it watches a net's first call, `verify`, and all of a job that checks collectives.
After any call, a net's sharded results that need no gradient keep watch themselves.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import NoReturn

import torch
from torch import Tensor

from ..base import Args, Function, Kwargs, ParallelError, no_dispatch, tensors_in, user_line
from ..base.torch_private import (
    QuietMode,
    detached_as,
    dispatch_is_off,
    in_backward,
    in_transform,
    intercept_data_assignment,
    is_transform_code,
    no_python_kernels,
    returns_one_tensor,
)
from ..comm import DebugTransport
from ..state import Rank, current
from ..tensor import ShardedTensor, deferred_init_of, is_sharded, layout_of, tag
from .inplace import inherit
from .pending import resolve

_SET = torch.ops.aten.set_.source_Tensor


def hides_value(tensor: Tensor) -> bool:
    """Whether a kernel that takes the tensor as it stands would miss its global value."""
    pending = tensor._pending if isinstance(tensor, ShardedTensor) else None
    return is_sharded(tensor) or bool(pending and not pending.shows_value)


def bypass_refusal(what: str, tensor: Tensor) -> ParallelError:
    state = f"sharded as {layout_of(tensor)}" if is_sharded(tensor) else "not computed yet"
    return ParallelError(
        f"{what} at {user_line()} would take this rank's part of a tensor that is {state} for all "
        "of it. Constructors, TorchScript and torch.func do not ask mstorch: pass them "
        "full_tensor(), or use clone(), to() and the function's Python form."
    )


def refuse_transform(tensor: Tensor, caller: FrameType) -> None:
    if is_transform_code(caller) and hides_value(tensor):
        raise bypass_refusal("A torch.func transform", tensor)


def refuse_within_transform(tensors: Sequence[Tensor]) -> None:
    """A transformed function may also reach a sharded tensor that is not among its arguments."""
    for tensor in filter(hides_value, tensors) if in_transform() else ():
        if not deferred_init_of(tensor):
            raise bypass_refusal("A torch.func transform", tensor)


def _check_data(tensor: Tensor, value: Tensor) -> None:
    """Outside a step, no mode sees `plain.data = value`. Our own tensors have a setter."""
    if isinstance(tensor, ShardedTensor) or not hides_value(value) or dispatch_is_off():
        return
    if not deferred_init_of(value):
        raise ParallelError(
            f"Setting a plain tensor's data at {user_line()} would hand out this rank's shard of "
            "a tensor for all of it. Write to it with copy_(), or assign the value's full_tensor()."
        )
    with no_dispatch():
        resolve(current(), value)


_DATA_CHECK = intercept_data_assignment(_check_data)


class _NoTensor:
    """TorchScript drops the text of an error that a kernel raises, but not of one that is raised
    while torch describes a result that is no tensor. Everywhere else the two come out the same.
    """

    def __init__(self, error: ParallelError) -> None:
        self.error = error

    def __repr__(self) -> NoReturn:
        raise self.error


def check_kernel(func: Function, args: Args, kwargs: Kwargs | None) -> object:
    """The engine runs its kernels with dispatch off, and autograd runs those of backward."""
    if func is _SET and args[0] is args[1]:  # as in `register_parametrization`
        return args[0]
    if not (dispatch_is_off() or in_backward()):
        for tensor in filter(hides_value, tensors_in((args, kwargs))):
            error = bypass_refusal(f"The kernel {func}", tensor)
            if returns_one_tensor(func):
                return _NoTensor(error)
            raise error
    with no_dispatch():
        return func(*args, **kwargs or {})


def armed(rank: Rank, result: Tensor) -> Tensor:
    """A sharded result that checks the kernels it meets, for when no mode is watching.

    Only a new tensor can be made so, and one in a graph must stay the tensor that the graph has.
    """
    if not is_sharded(result) or getattr(result, "_is_param", False) or rank.is_dry_run:
        return result
    if result.requires_grad or result.is_sparse:
        return result
    guarded = tag(detached_as(ShardedTensor.result_class, result), layout_of(result))
    inherit(rank, guarded, result)
    return guarded


def check_armed(func: Function, types: Sequence[type], args: Args, kwargs: Kwargs | None) -> object:
    if not ShardedTensor.classes.issuperset(types):
        return NotImplemented
    with no_python_kernels():
        return check_kernel(func, args, kwargs)


class Tripwire(QuietMode):
    def __torch_dispatch__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return check_kernel(func, args, kwargs)


def tripwire(rank: Rank, wanted: bool = False) -> AbstractContextManager[object]:
    is_due = rank.world > 1 and (wanted or isinstance(rank.transport, DebugTransport))
    return Tripwire() if is_due and not Tripwire.is_innermost() else nullcontext()


@contextmanager
def without_tripwire() -> Iterator[None]:
    """For code that has only plain tensors. torch.compile refuses to run under a dispatch mode."""
    was_on = Tripwire.is_innermost()
    if was_on:
        Tripwire().__exit__()
    try:
        yield
    finally:
        if was_on:
            Tripwire().__enter__()


def follow_debug_switch(rank: Rank) -> None:
    """Watch this thread from now on, or no longer, as the rank checks collectives or not."""
    if Tripwire.is_innermost():
        Tripwire().__exit__()
    tripwire(rank).__enter__()
