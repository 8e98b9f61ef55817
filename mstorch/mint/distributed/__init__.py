"""`communication.comm_func` with torch.distributed's signatures: results go into the arguments.

They are written as values, so a gradient does not pass through them. A group is a name.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from ... import communication
from ..._missing import NotOffered, explain_missing
from ..._runtime.base import ShapeError, user_line
from ..._runtime.manual import messages
from ...communication import comm_func
from ...communication._comm_helper import _is_initialized
from ...communication.comm_func import _WORLD, CommHandle, P2POp, _handle, isend, send
from ...ops import ReduceOp

__all__ = [
    "P2POp",
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "get_global_rank",
    "get_group_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "irecv",
    "is_available",
    "is_initialized",
    "isend",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "send",
]

_Group = str | None
_Done = CommHandle | None


def is_available() -> bool:
    """True: ranks can always communicate."""
    return True


def is_initialized() -> bool:
    """Whether `init_process_group` or `communication.init` has been called."""
    return _is_initialized()


def init_process_group(
    backend: str = "hccl",
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
) -> None:
    """`communication.init`. The launcher decides the ranks; any that are given must be its own."""
    is_own = world_size in (-1, get_world_size()) and rank in (-1, get_rank())
    if init_method not in (None, "env://") or not is_own:
        raise NotOffered(
            f"init_process_group at {user_line()} takes its address and ranks from the launcher, "
            f"which has made this rank {get_rank()} of {get_world_size()}."
        )
    communication.init(backend, timeout=timeout)


def destroy_process_group(group: _Group = None) -> None:
    """Free a group's name, or by default close the connections."""
    if group in (None, _WORLD):
        communication.release()
    elif group:
        communication.destroy_group(group)


def new_group(ranks: Sequence[int] | None = None) -> str:
    """The name of the group of these ranks, by default all."""
    if ranks is None:
        return _WORLD
    communication.create_group(name := f"group of {sorted(ranks)}", ranks)
    return name


def get_rank(group: _Group = None) -> int:
    """This rank's position in a group."""
    return communication.get_rank(group or _WORLD)


def get_world_size(group: _Group = None) -> int:
    """The number of ranks in a group."""
    return communication.get_group_size(group or _WORLD)


def get_process_group_ranks(group: _Group = None) -> list[int]:
    """The ranks of the world that are in a group."""
    return communication.get_process_group_ranks(group or _WORLD)


def get_global_rank(group: _Group, group_rank: int) -> int:
    """The rank of the world at a position of a group."""
    return communication.get_world_rank_from_group_rank(group or _WORLD, group_rank)


def get_group_rank(group: _Group, global_rank: int) -> int:
    """A rank's position in a group."""
    return communication.get_group_rank_from_world_rank(global_rank, group or _WORLD)


def _write(targets: Sequence[Tensor], values: Sequence[Tensor], async_op: bool = False) -> _Done:
    given, needed = ([(x.dtype, tuple(x.shape)) for x in side] for side in (targets, values))
    if given != needed:
        raise ShapeError(f"The collective at {user_line()} needs outputs {needed}, not {given}.")
    with torch.no_grad():
        for target, value in zip(targets, values):
            target.copy_(value)
    return _handle(async_op)


def all_reduce(
    tensor: Tensor, op: str = "sum", group: _Group = None, async_op: bool = False
) -> _Done:
    """Replace the tensor by the reduction of the members' tensors."""
    return _write([tensor], comm_func.all_reduce(tensor, op, group)[:1], async_op)


def reduce(
    tensor: Tensor, dst: int, op: str = "sum", group: _Group = None, async_op: bool = False
) -> _Done:
    """Replace the tensor of the rank `dst` by the reduction."""
    result = comm_func.reduce(tensor, dst, op, group)
    return _write([tensor], [result], async_op) if dst == get_rank() else _handle(async_op)


def broadcast(tensor: Tensor, src: int, group: _Group = None, async_op: bool = False) -> _Done:
    """Replace the tensor by that of the rank `src`."""
    return _write([tensor], [comm_func.broadcast(tensor, src, group)], async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: _Group = None, async_op: bool = False
) -> _Done:
    """Join the members' tensors along axis 0."""
    result, _ = comm_func.all_gather_into_tensor(input_tensor, group)
    return _write([output_tensor], [result], async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: str = "sum", group: _Group = None, async_op: bool = False
) -> _Done:
    """Write this member's rows of the reduction."""
    return _write([output], comm_func.reduce_scatter_tensor(input, op, group)[:1], async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: str = "sum",
    group: _Group = None,
    async_op: bool = False,
) -> _Done:
    """Member i gets the reduction of the members' tensors i, which all have one shape."""
    result, _ = comm_func.reduce_scatter_tensor(torch.stack(list(input_list)), op, group)
    return _write([output], result.unbind(0), async_op)


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: _Group = None,
    async_op: bool = False,
) -> _Done:
    """Send tensor i to member i, and receive tensor i from it."""
    arrived, _ = comm_func.all_to_all_with_output_shape(
        output_tensor_list, input_tensor_list, group
    )
    return _write(output_tensor_list, arrived, async_op)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: _Group = None, async_op: bool = False
) -> _Done:
    """Fill the list with the members' tensors, whose shapes may differ."""
    return all_to_all(tensor_list, [tensor] * get_world_size(group), group, async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: _Group = None,
    async_op: bool = False,
) -> _Done:
    """Send each member a run of rows, and join those that arrive. By default the runs are equal."""
    result, _ = comm_func.all_to_all_single_with_output_shape(
        output, input, output_split_sizes, input_split_sizes, group
    )
    return _write([output], [result], async_op)


def barrier(group: _Group = None, async_op: bool = False, device_ids: object = None) -> _Done:
    """Wait until all members have called this. `device_ids` has no effect."""
    comm_func.barrier(group)
    return _handle(async_op)


def irecv(tensor: Tensor, src: int = 0, group: _Group = None, tag: int = 0) -> CommHandle:
    """Start receiving from the rank `src`. The handle's `wait` fills the tensor."""
    result, handle = comm_func.irecv(tensor, src, group, tag)

    def finish() -> None:
        handle.wait()
        _write([tensor], [result])

    return CommHandle(finish)


def recv(tensor: Tensor, src: int = 0, group: _Group = None, tag: int = 0) -> int:
    """Fill the tensor with what the rank `src` sends. Returns 0."""
    irecv(tensor, src, group, tag).wait()
    return 0


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[CommHandle]:
    """Pass these messages together, and fill the tensors of those that are received."""
    for op, result in zip(p2p_op_list, comm_func.batch_isend_irecv(p2p_op_list)):
        if not op._sends:
            _write([comm_func._tensor(op.tensor)], [result])
    return [CommHandle()]


def all_gather_object(object_list: list[object], obj: object, group: _Group = None) -> None:
    """Fill the list with the members' Python values."""
    object_list[:] = messages.gather_objects("all_gather_object", group or _WORLD, obj)


def broadcast_object_list(
    object_list: list[object], src: int = 0, group: _Group = None, device: object = None
) -> None:
    """Fill the list with the Python values of the rank `src`. `device` has no effect."""
    root, own = get_group_rank(group, src), object_list if src == get_rank() else []
    object_list[:] = messages.gather_objects("broadcast_object_list", group or _WORLD, own)[root]


explain_missing(__name__)
