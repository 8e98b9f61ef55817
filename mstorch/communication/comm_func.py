"""Collectives as functions that return their results, for programs in the local view.

`src`, `dst` and `peer` are ranks of the world. With `async_op`, a collective is complete when it
returns all the same. Collectives are differentiable, and messages between two ranks are not. Two
ranks must start their messages to each other in one order, unless they use `batch_isend_irecv`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from .._missing import NotOffered, explain_missing
from .._runtime.base import ShapeError, user_line
from .._runtime.manual import collectives, messages
from .._runtime.state import current
from .management import GlobalComm, get_group_rank_from_world_rank, get_group_size, get_rank

__all__ = [
    "CommHandle",
    "P2POp",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single_with_output_shape",
    "all_to_all_with_output_shape",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "gather_into_tensor",
    "irecv",
    "isend",
    "recv",
    "reduce",
    "reduce_scatter_tensor",
    "scatter_tensor",
    "send",
]

_WORLD = GlobalComm.WORLD_COMM_GROUP
_Shaped = torch.Tensor | Sequence[int]
_Result = Any  # a tensor with MindSpore's methods, whose class is defined beside this package


class CommHandle:
    """What an asynchronous call returns."""

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        """Return once the call's result may be read."""
        finish, self._finish = self._finish, None
        if finish:
            finish()


def _handle(async_op: bool) -> CommHandle | None:
    return CommHandle() if async_op else None


def _tensor(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"The call at {user_line()} sends a Tensor, not {type(value).__name__}.")
    return value


def _run(collective: Callable[..., _Result], x: object, group: str | None, *options: object) -> Any:
    # Inside a net, comparing shapes in every call would stall a GPU.
    return collective(_tensor(x), group or _WORLD, current().step is None, *options)


def _reduction(op: str) -> str:
    if op not in ("sum", "prod", "min", "max"):
        raise TypeError(f"The collective at {user_line()} takes a ReduceOp, not {op!r}.")
    return op


def all_reduce(
    tensor: torch.Tensor, op: str = "sum", group: str | None = _WORLD, async_op: bool = False
) -> tuple[_Result, CommHandle | None]:
    """The reduction of the members' tensors, and a handle if `async_op`."""
    return _run(collectives.all_reduce, tensor, group, _reduction(op)), _handle(async_op)


def all_gather_into_tensor(
    tensor: torch.Tensor, group: str | None = _WORLD, async_op: bool = False
) -> tuple[_Result, CommHandle | None]:
    """The members' tensors, joined along axis 0, and a handle if `async_op`."""
    return _run(collectives.all_gather, tensor, group, False), _handle(async_op)


def reduce_scatter_tensor(
    tensor: torch.Tensor, op: str = "sum", group: str | None = _WORLD, async_op: bool = False
) -> tuple[_Result, CommHandle | None]:
    """This member's rows of the reduction, and a handle if `async_op`."""
    return _run(collectives.reduce_scatter, tensor, group, _reduction(op)), _handle(async_op)


def broadcast(tensor: torch.Tensor, src: int = 0, group: str | None = _WORLD) -> _Result:
    """The tensor of the rank `src`."""
    return _run(collectives.broadcast, tensor, group, _place(src, group))


def _place(rank: int, group: str | None) -> int:
    return get_group_rank_from_world_rank(rank, group or _WORLD)


def _only_for(place: int, result: _Result, group: str | None) -> _Result:
    """The others' zero depends on the result, so that they take part in backward."""
    if place == get_rank(group or _WORLD):
        return result
    return result.reshape(-1)[:0].sum().to(result.dtype).reshape(1)


def reduce(tensor: torch.Tensor, dst: int, op: str = "sum", group: str | None = _WORLD) -> _Result:
    """The reduction on the rank `dst`, and `[0]` on the others."""
    return _only_for(_place(dst, group), all_reduce(tensor, op, group)[0], group)


def _exchange(x: torch.Tensor, group: str | None, sends: list[int], receives: list[int]) -> _Result:
    return collectives.exchange_rows(_tensor(x), group or _WORLD, False, sends, receives)


def _seat(group: str | None) -> tuple[int, int]:
    return get_rank(group or _WORLD), get_group_size(group or _WORLD)


def gather_into_tensor(tensor: torch.Tensor, dst: int = 0, group: str | None = _WORLD) -> _Result:
    """The members' tensors, joined along axis 0, on the rank `dst`, and `[0]` on the others."""
    root, (own, size), rows = _place(dst, group), _seat(group), sum(_tensor(tensor).shape[:1])
    sends = [rows * (i == root) for i in range(size)]
    return _only_for(root, _exchange(tensor, group, sends, [rows * (own == root)] * size), group)


def _even(shape: Sequence[int], count: int) -> list[int]:
    if not shape or shape[0] % count:
        raise ShapeError(
            f"The collective at {user_line()} cannot split the rows of shape {tuple(shape)} into "
            f"{count} equal parts."
        )
    return [shape[0] // count] * count


def scatter_tensor(tensor: torch.Tensor, src: int = 0, group: str | None = _WORLD) -> _Result:
    """This member's rows of the tensor of the rank `src`. The others give one of the same shape."""
    root, (own, size) = _place(src, group), _seat(group)
    parts = _even(_tensor(tensor).shape, size)
    receives = [rows * (i == root) for i, rows in enumerate(parts)]
    if own == root:
        return _exchange(tensor, group, parts, receives)
    return _exchange(tensor[:0], group, [0] * size, receives)


def _shape(given: _Shaped) -> tuple[int, ...]:
    return tuple(given.shape if isinstance(given, torch.Tensor) else given)


def all_to_all_single_with_output_shape(
    output_shape: _Shaped,
    tensor: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: str | None = None,
    async_op: bool = False,
) -> tuple[_Result, CommHandle | None]:
    """Send each member a run of rows, and join those that arrive. By default the runs are equal."""
    shape, size = _shape(output_shape), _seat(group)[1]
    sends = [*map(int, input_split_sizes or _even(_tensor(tensor).shape, size))]
    receives = [*map(int, output_split_sizes or _even(shape, size))]
    result = _exchange(tensor, group, sends, receives)
    return result.reshape(sum(receives), *shape[1:]), _handle(async_op)


def all_to_all_with_output_shape(
    output_shape_list: Sequence[_Shaped],
    input_tensor_list: Sequence[torch.Tensor],
    group: str | None = None,
    async_op: bool = False,
) -> tuple[tuple[_Result, ...], CommHandle | None]:
    """Send tensor i to member i. Returns those that arrive, which have the given shapes."""
    flat = [_tensor(x).reshape(-1) for x in input_tensor_list]
    if len({x.dtype for x in flat}) != 1:
        raise TypeError(f"all_to_all at {user_line()} sends a list of tensors of one type.")
    shapes = [*map(_shape, output_shape_list)]
    receives = [*map(prod, shapes)]
    joined = _exchange(torch.cat(flat), group, [x.numel() for x in flat], receives)
    parts = torch.split(joined, receives)
    return tuple(part.reshape(shape) for part, shape in zip(parts, shapes)), _handle(async_op)


def barrier(group: str | None = _WORLD) -> None:
    """Wait until all members have called this, and finished their work before it."""
    if (device := current().device).type == "cuda":
        torch.cuda.synchronize(device)
    messages.gather_objects("barrier", group or _WORLD, None)


def _untagged(tag: int) -> None:
    if tag != 0:
        raise NotOffered(
            f"The message at {user_line()} cannot have a tag: its order identifies it."
        )


def isend(
    tensor: torch.Tensor, dst: int = 0, group: str | None = _WORLD, tag: int = 0
) -> CommHandle:
    """Start sending a tensor to the rank `dst`."""
    _untagged(tag)
    message = messages.Message(dst, _tensor(tensor))
    return CommHandle(messages.post("send", group or _WORLD, [message])[1])


def irecv(
    tensor: torch.Tensor, src: int = 0, group: str | None = _WORLD, tag: int = 0
) -> tuple[_Result, CommHandle]:
    """Start receiving from the rank `src` into a new tensor like the given one."""
    _untagged(tag)
    message = messages.Message(src, (_tensor(tensor).shape, tensor.dtype))
    (result,), finish = messages.post("recv", group or _WORLD, [message])
    return result, CommHandle(finish)


def send(tensor: torch.Tensor, dst: int = 0, group: str | None = _WORLD, tag: int = 0) -> None:
    """Send a tensor to the rank `dst`."""
    isend(tensor, dst, group, tag).wait()


def recv(tensor: torch.Tensor, src: int = 0, group: str | None = _WORLD, tag: int = 0) -> _Result:
    """What the rank `src` sends, in a new tensor like the given one."""
    result, handle = irecv(tensor, src, group, tag)
    handle.wait()
    return result


class P2POp:
    """A message for `batch_isend_irecv`. To receive, `tensor` may be a shape with `recv_dtype`."""

    def __init__(
        self,
        op: str | Callable[..., object],
        tensor: _Shaped,
        peer: int,
        group: str | None = None,
        tag: int = 0,
        *,
        recv_dtype: torch.dtype | None = None,
    ) -> None:
        _untagged(tag)
        self.op, self.tensor, self.peer, self.group, self.tag = op, tensor, peer, group, tag
        self.recv_dtype = recv_dtype
        name = getattr(op, "__name__", op)
        if name not in ("isend", "irecv"):
            raise ValueError(f"P2POp at {user_line()} takes isend or irecv, not {op!r}.")
        self._sends = name == "isend"

    def _message(self) -> messages.Message:
        if self._sends:
            return messages.Message(self.peer, _tensor(self.tensor))
        dtype = getattr(self.tensor, "dtype", self.recv_dtype)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"At {user_line()}, a P2POp that receives a shape needs recv_dtype.")
        return messages.Message(self.peer, (_shape(self.tensor), dtype))


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> tuple[_Result, ...]:
    """Pass these messages together. Gives a tensor for each: what arrives, or 0 for a send."""
    groups = {op.group or _WORLD for op in p2p_op_list}
    if len(groups) != 1:
        raise ValueError(f"batch_isend_irecv at {user_line()} takes messages of one group.")
    posted = [op._message() for op in p2p_op_list]
    tensors, finish = messages.post("batch_isend_irecv", groups.pop(), posted)
    finish()
    return tuple(x.new_zeros(()) if op._sends else x for op, x in zip(p2p_op_list, tensors))


explain_missing(__name__)
