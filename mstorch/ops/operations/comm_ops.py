"""Collectives for per-rank programs, in `data_parallel` and `hybrid_parallel` mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._runtime import collectives
from ..._runtime.errors import user_line
from ..._runtime.rank import current
from ..._runtime.rows import gather_rows
from ..._runtime.torch_private import no_dispatch
from ...common.sparse_tensor import RowTensor
from ...communication import GlobalComm
from ..primitive import Primitive

_WORLD = GlobalComm.WORLD_COMM_GROUP


class ReduceOp:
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
        self._compare = current().call is None

    def _send(self, collective: Any, x: Any, *options: Any) -> Any:
        result = collective(x, self.group, self._compare, *options)
        self._compare &= current().rehearsal
        return result


class AllReduce(_Collective):
    """The sum, or another reduction, of the members' tensors. RowTensors can be summed."""

    def __init__(self, op: str = ReduceOp.SUM, group: str = _WORLD) -> None:
        super().__init__(group, op)

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, RowTensor):
            return self._send(collectives.all_reduce, x, self.op)
        if self.op != ReduceOp.SUM:
            raise ValueError(f"AllReduce at {user_line()} can only sum a RowTensor.")
        rank = current()
        group = collectives.enter(
            rank, "all_reduce", self.group, bool(x._layout and x._layout.axes)
        )
        with no_dispatch():
            return RowTensor._of(gather_rows(rank, x._rows.merged(), group), x.dense_shape, None)


class AllGather(_Collective):
    """The members' tensors, joined along axis 0."""

    def __init__(self, group: str = _WORLD) -> None:
        super().__init__(group)

    def __call__(self, x: Any) -> Any:
        return self._send(collectives.all_gather, x, bool(self.attrs.get("mean_flag")))


class ReduceScatter(_Collective):
    """This member's share, along axis 0, of the reduction of the members' tensors."""

    def __init__(self, op: str = ReduceOp.SUM, group: str = _WORLD) -> None:
        super().__init__(group, op)

    def __call__(self, x: Any) -> Any:
        return self._send(collectives.reduce_scatter, x, self.op)


class Broadcast(_Collective):
    """The root's tuple of tensors. The root gets the sum of the gradients, and the others zeros."""

    def __init__(self, root_rank: int, group: str = _WORLD) -> None:
        super().__init__(group)
        self.root_rank = root_rank

    def __call__(self, x: Sequence[Any]) -> tuple[Any, ...]:
        if not isinstance(x, (tuple, list)):
            raise TypeError(f"Broadcast at {user_line()} takes a tuple of tensors, as in (x,).")
        return tuple(self._send(collectives.broadcast, item, self.root_rank) for item in x)


class AlltoAll(_Collective):
    """Sends block i along `split_dim` to member i, and joins what arrives along `concat_dim`."""

    def __init__(
        self, split_count: int, split_dim: int, concat_dim: int, group: str = _WORLD
    ) -> None:
        super().__init__(group)
        self.split_count, self.split_dim, self.concat_dim = split_count, split_dim, concat_dim

    def __call__(self, x: Any) -> Any:
        return self._send(
            collectives.all_to_all, x, self.split_count, self.split_dim, self.concat_dim
        )


__all__ = ["AllGather", "AllReduce", "AlltoAll", "Broadcast", "ReduceOp", "ReduceScatter"]
