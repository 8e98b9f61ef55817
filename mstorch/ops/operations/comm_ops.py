"""Collectives for per-rank programs, in `data_parallel` and `hybrid_parallel` mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.base import ParallelError, ShapeError, no_dispatch, user_line
from ..._runtime.dispatch import resolved
from ..._runtime.manual import collectives, neighbors
from ..._runtime.redistribute import gather_rows
from ..._runtime.state import Rank, current
from ..._runtime.tensor import consistency, is_global, is_sharded
from ...common.sparse_tensor import RowTensor
from ...communication import GlobalComm
from .._arguments import at, choice, shape_of
from .._overflow import is_status
from .._types import Result
from ..primitive import Primitive

_WORLD = GlobalComm.WORLD_COMM_GROUP


class ReduceOp:
    """The reductions that AllReduce and ReduceScatter offer."""

    SUM, MAX, MIN, PROD = "sum", "max", "min", "prod"


class _Collective(Primitive):
    def __init__(self, group: str, op: str = ReduceOp.SUM) -> None:
        super().__init__()
        if not isinstance(group, str):
            raise TypeError(f"{self.name} at {user_line()} takes a group's name, not {group!r}.")
        if op not in (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PROD):
            raise ValueError(f"{self.name} at {user_line()} takes a ReduceOp, not {op!r}.")
        self.group, self.op = group, op
        # The members compare shapes on first use, unless the net makes a new one in every call.
        self._compare = current().step is None

    def _send(self, collective: Any, x: Any, *options: Any) -> Any:
        result = collective(x, self.group, self._compare, *options)
        self._compare &= current().config.is_trial
        return result


class _VirtualDataset(Primitive):
    """Marks where a batch enters a graph. Here the root call has seen to that already."""

    def __call__(self, *inputs: Any) -> Any:
        return inputs if len(inputs) > 1 else inputs[0]


def _is_one_value(rank: Rank, x: torch.Tensor | RowTensor) -> bool:
    """Unlike a constant or a rank's own number. Only a net's first call compares the values."""
    if isinstance(x, RowTensor):
        return True
    if not is_global(x):
        return False
    if rank.is_dry_run or not consistency.is_first_call(rank):
        return True
    with no_dispatch():
        x = resolved(rank, x)
        return is_sharded(x) or not consistency.differences(rank, {"input": x})


def _joins_stages(group: str, x: torch.Tensor | RowTensor) -> bool:
    """Whether a step names the group of this rank and its counterparts in the other stages.

    MindSpore's stages have zeros for each other's results, so programs add them up in that group.
    """
    rank = current()
    if not (rank.step and rank.config.global_view) or group not in rank.mesh.groups:
        return False
    size = max(rank.world // rank.config.stages, 1)
    if sorted(rank.mesh.groups[group]) != [*range(rank.index % size, rank.world, size)]:
        return False
    if rank.config.stages > 1 and not (rank.step.has_pipeline and _is_one_value(rank, x)):
        raise ParallelError(
            f"AllReduce at {user_line()} joins pipeline stages, which it can do only for a result "
            "of a pipeline that has run in this call. Any other tensor is one global value, of "
            "which no stage has its own. Reduce the stages' own values outside the net."
        )
    return True


class AllReduce(_Collective):
    """The sum, or another reduction, of the members' tensors. RowTensors can be summed.

    Between pipeline stages it returns a pipeline's result as it is: each stage has the others'.
    So it does for the status of `NPUGetFloatStatus` and its sum, which are those of all ranks.
    """

    def __init__(self, op: str = ReduceOp.SUM, group: str = _WORLD) -> None:
        super().__init__(group, op)

    def __call__(self, x: torch.Tensor | RowTensor) -> Any:
        if self.op in (ReduceOp.SUM, ReduceOp.MAX) and (
            is_status(x) or _joins_stages(self.group, x)
        ):
            return x
        if not isinstance(x, RowTensor):
            return self._send(collectives.all_reduce, x, self.op)
        if self.op != ReduceOp.SUM:
            raise ValueError(f"AllReduce at {user_line()} can only sum a RowTensor.")
        rank = current()
        peers = collectives.enter(
            rank, "all_reduce", self.group, bool(x._layout and x._layout.axes)
        )
        with no_dispatch():
            return RowTensor._of(gather_rows(peers, x._rows.merged()), x.dense_shape, None)


class AllGather(_Collective):
    """The members' tensors, joined along axis 0."""

    def __init__(self, group: str = _WORLD) -> None:
        super().__init__(group)

    def __call__(self, x: torch.Tensor) -> Result:
        return self._send(collectives.all_gather, x, bool(self.attrs.get("mean_flag")))


class ReduceScatter(_Collective):
    """This member's shard, along axis 0, of the reduction of the members' tensors."""

    def __init__(self, op: str = ReduceOp.SUM, group: str = _WORLD) -> None:
        super().__init__(group, op)

    def __call__(self, x: torch.Tensor) -> Result:
        return self._send(collectives.reduce_scatter, x, self.op)


class Broadcast(_Collective):
    """The root's tuple of tensors. The root gets the sum of the gradients, and the others zeros."""

    def __init__(self, root_rank: int, group: str = _WORLD) -> None:
        super().__init__(group)
        self.root_rank = root_rank

    def __call__(self, x: Sequence[torch.Tensor]) -> tuple[Result, ...]:
        if not isinstance(x, (tuple, list)):
            raise TypeError(f"Broadcast at {user_line()} takes a tuple of tensors, as in (x,).")
        return tuple(self._send(collectives.broadcast, item, self.root_rank) for item in x)


class AlltoAll(_Collective):
    """Sends block i along `split_dim` to member i, and joins what arrives along `concat_dim`."""

    def __init__(
        self, split_count: int, split_dim: int, concat_dim: int, group: str = _WORLD
    ) -> None:
        super().__init__(group)
        if any(type(n) is not int for n in (split_count, split_dim, concat_dim)):
            raise TypeError(f"{at(self)}: split_count, split_dim and concat_dim must be ints.")
        self.split_count, self.split_dim, self.concat_dim = split_count, split_dim, concat_dim

    def __call__(self, x: torch.Tensor) -> Result:
        return self._send(
            collectives.all_to_all, x, self.split_count, self.split_dim, self.concat_dim
        )


class _Neighbors(Primitive):
    """Every member of the group calls it, and its backward, even one with nothing to exchange.

    As in MindSpore, the attributes are checked at the call.
    """

    def __init__(self, send_rank_ids: Any, recv_rank_ids: Any, group: str) -> None:
        super().__init__()
        self.send_rank_ids, self.recv_rank_ids, self.group = send_rank_ids, recv_rank_ids, group
        self._compare = current().step is None

    def _listed(self, name: str, value: Any, least: int, count: int | None = None) -> list[int]:
        if not isinstance(value, list) or any(type(item) is not int for item in value):
            raise TypeError(f"{at(self)}: {name} must be a list of ints, not {value!r}.")
        if min(value, default=least) < least or count not in (None, len(value)):
            raise ValueError(
                f"{at(self)}: {name} needs {count or 'its'} numbers to be at least {least}, "
                f"unlike {value}."
            )
        return value

    def _exchange(self, sends: Any, receives: Any, dtype: Any) -> list[Any]:
        if not isinstance(self.group, str):
            raise TypeError(f"{at(self)} takes a group's name, not {self.group!r}.")
        result = neighbors.exchange(self.name, self.group, self._compare, sends, receives, dtype)
        self._compare &= current().config.is_trial
        return result


class NeighborExchange(_Neighbors):
    """Sends each of a tuple of tensors to one member, and returns the tuple that arrives."""

    def __init__(
        self,
        send_rank_ids: list[int],
        recv_rank_ids: list[int],
        recv_shapes: tuple[list[int], ...],
        send_shapes: tuple[list[int], ...],
        recv_type: torch.dtype,
        group: str = _WORLD,
    ) -> None:
        super().__init__(send_rank_ids, recv_rank_ids, group)
        self.recv_shapes, self.send_shapes, self.recv_type = recv_shapes, send_shapes, recv_type

    def _side(self, side: str, peers: Any, shapes: Any) -> list[tuple[int, tuple[int, ...]]]:
        peers = self._listed(f"{side}_rank_ids", peers, 0)
        if not isinstance(shapes, tuple):
            raise TypeError(f"{at(self)}: {side}_shapes must be a tuple of lists, not {shapes!r}.")
        shapes = [tuple(self._listed(f"each of {side}_shapes", shape, 0)) for shape in shapes]
        if len(shapes) != len(peers):
            raise ValueError(f"{at(self)} has {len(shapes)} {side}_shapes for the ranks {peers}.")
        return list(zip(peers, shapes))

    def __call__(self, tensor: Sequence[torch.Tensor] = ()) -> tuple[Result, ...]:
        sends = self._side("send", self.send_rank_ids, self.send_shapes)
        receives = self._side("recv", self.recv_rank_ids, self.recv_shapes)
        if not isinstance(self.recv_type, torch.dtype) or not isinstance(tensor, (tuple, list)):
            raise TypeError(f"{at(self)} takes a tuple of tensors, and a dtype as recv_type.")
        given = [(tuple(x.shape), x.dtype) for x in tensor]
        if given != [(shape, self.recv_type) for _, shape in sends]:
            raise ShapeError(
                f"{at(self)} sends shapes {self.send_shapes} of {self.recv_type}, not {given}."
            )
        parts = [(peer, x) for (peer, _), x in zip(sends, tensor)]
        return tuple(self._exchange(parts, receives, self.recv_type))


# The row and column, in a 3 by 3 grid, of the neighbours clockwise from the top.
_COMPASS = (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0), (0, 0)


class NeighborExchangeV2(_Neighbors):
    """Sends the borders of an NCHW tensor, and surrounds it with those that arrive.

    The ranks are listed clockwise from the top, with -1 for none. The lengths are top, bottom,
    left and right. A corner that nobody sends holds zeros.
    """

    def __init__(
        self,
        send_rank_ids: list[int],
        send_lens: list[int],
        recv_rank_ids: list[int],
        recv_lens: list[int],
        data_format: str,
        group: str = _WORLD,
    ) -> None:
        super().__init__(send_rank_ids, recv_rank_ids, group)
        self.send_lens, self.recv_lens, self.data_format = send_lens, recv_lens, data_format

    def _side(self, side: str, peers: Any, lengths: Any) -> tuple[dict[Any, int], list[int]]:
        peers = self._listed(f"{side}_rank_ids", peers, -1, 8)
        found = {place: peer for place, peer in zip(_COMPASS, peers) if peer >= 0}
        if len(set(found.values())) < len(found):
            raise ValueError(f"{at(self)}: {side}_rank_ids lists a rank twice in {peers}.")
        return found, self._listed(f"{side}_lens", lengths, 0, 4)

    def __call__(self, *tensor: torch.Tensor) -> Result:
        targets, (top, bottom, left, right) = self._side("send", self.send_rank_ids, self.send_lens)
        sources, lengths = self._side("recv", self.recv_rank_ids, self.recv_lens)
        choice(self, "data_format", self.data_format, ["NCHW"])
        if len(tensor) != 1:
            raise ValueError(f"{at(self)} takes one tensor, not {len(tensor)}.")
        x, (*planes, height, width) = tensor[0], shape_of(self, tensor[0], 4)
        if max(top, bottom) > height or max(left, right) > width:
            raise ShapeError(f"{at(self)} cannot send {self.send_lens} of shape {x.shape}.")
        if any(side not in (*sources, (1, 1)) for i, j in sources for side in ((i, 1), (1, j))):
            raise ValueError(f"{at(self)} can receive a corner only with both sides next to it.")
        rows = slice(top), slice(None), slice(height - bottom, None)
        columns = slice(left), slice(None), slice(width - right, None)
        heights, widths = (lengths[0], height, lengths[1]), (lengths[2], width, lengths[3])
        sends = [(peer, x[:, :, rows[i], columns[j]]) for (i, j), peer in targets.items()]
        receives = [(peer, (*planes, heights[i], widths[j])) for (i, j), peer in sources.items()]
        # Sending itself nothing makes a rank's result, and so its backward, depend on the exchange.
        nothing = x[:, :, :0]
        *arrived, link = self._exchange(
            [*sends, (None, nothing)], [*receives, (None, tuple(nothing.shape))], x.dtype
        )
        blocks = {**dict(zip(sources, arrived)), (1, 1): torch.cat([x, link], 2)}

        def block(i: int, j: int) -> Any:
            return blocks[i, j] if (i, j) in blocks else x.new_zeros(*planes, heights[i], widths[j])

        used = [sorted({place[axis] for place in blocks}) for axis in (0, 1)]
        return torch.cat([torch.cat([block(i, j) for j in used[1]], 3) for i in used[0]], 2)


__all__ = [
    "AllGather",
    "AllReduce",
    "AlltoAll",
    "Broadcast",
    "NeighborExchange",
    "NeighborExchangeV2",
    "ReduceOp",
    "ReduceScatter",
]
