"""The weights of a model whose replicas each have their own batch.

The parameters are tensors of the world, so optimizers and checkpoints see global values. A replica
computes on a sub-mesh, or on plain tensors, and is handed each weight in that form.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Axes, Axis, Layout, merged
from ..base import Effect, host_call, no_dispatch, packing
from ..base.torch_private import after_backward, in_backward, plain_torch_function, version_of
from ..comm import MIRROR, Group, Transport
from ..redistribute import Peers
from ..state import Rank
from ..tensor import alias, held_layout, layout_of, lineage, raw_data, tag
from .unsynced import Unsynced
from .working import forbid_writes, lost_write

if TYPE_CHECKING:
    from .block_gathers import OnRequest


Errand = Callable[[object], None]  # a rank's part in a collective that only other replicas need


@dataclass(eq=False)
class Block:
    """Weights that are gathered together, whichever of them a replica goes on to use."""

    weights: list[Tensor] = field(default_factory=list)


class Replicated(NamedTuple):
    """A model, as its replicas share it."""

    weights: list[Tensor]
    dtypes: list[torch.dtype | None]  # in which each is used
    tables: set[int]  # the ids of those whose gradients are sparse
    buffers: list[tuple[dict[str, Tensor], str]]  # A module may assign new ones at any time.
    blocks: list[Block]
    is_tagged: bool  # whether its code needs our tensors even on one rank
    errands: Sequence[Errand] = ()


class _PlainCopy(Tensor):
    """A plain tensor that stands for a weight. Even writes to its `data` bump its version."""

    __torch_function__ = plain_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise lost_write()


class CopyVersions(list[tuple[Tensor, int]]):
    """Tensors that stand for weights, with their versions."""

    def add(self, copy: Tensor) -> None:
        self.append((copy, version_of(copy)))

    def check(self) -> None:
        with no_dispatch():
            if any(version_of(copy) != version for copy, version in self):
                raise lost_write()


def replica_axes(world: int, size: int) -> Axes:
    return merged([Axis(size, world // size)])


class ReplicaWeights(ABC):
    """One rank's side of that. Dispatch must be off in all methods but the context managers."""

    def __init__(self, world: Rank, replica: Rank, model: Replicated) -> None:
        self.world, self.replica, self.model = world, replica, model
        self.axes = replica_axes(world.world, replica.world)
        self.group = world.mesh.group(self.axes)
        world.transport.prepare(self.group, MIRROR)
        self.dtypes = dict(zip(map(id, model.weights), model.dtypes))
        self.is_tagged = model.is_tagged or replica.world > 1
        self.is_in_backward = False
        self.requests: OnRequest | None = None  # while the replicas generate

    @abstractmethod
    def in_use(self, weight: Tensor, block: Block) -> Tensor:
        """What the replica computes with."""

    @abstractmethod
    def call(self) -> AbstractContextManager[object]:
        """Around the outermost call of the model, or of a part of it."""

    def running(self, block: Block) -> AbstractContextManager[object]:
        """Around the call of a block's module."""
        return nullcontext()

    @abstractmethod
    def generating(self) -> AbstractContextManager[object]:
        """Around calls whose number differs between the replicas."""

    @contextmanager
    def _asking(self, requests: OnRequest) -> Iterator[None]:
        before, self.requests = self.requests, self.requests or requests
        try:
            yield
        finally:
            self.requests = before

    def close(self) -> None:  # noqa: B027
        """The model has changed, and another object takes over."""

    def _start_backward(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _finish_backward(self) -> None:
        """Leave the replicas' mean gradients in `.grad`."""

    def shared(self, tensor: Tensor) -> Tensor:
        """A weight or buffer as the replica sees it, in the same memory."""
        return self._handed_over(alias(tensor), tensor) if layout_of(tensor) else tensor

    def _copied(self, copy: Tensor, weight: Tensor) -> Tensor:
        if self.is_tagged:
            forbid_writes(self.replica, copy)
        else:
            copy.__class__ = _PlainCopy
        return self._handed_over(copy, weight)

    def _handed_over(self, fresh: Tensor, weight: Tensor) -> Tensor:
        if not self.is_tagged:
            return fresh
        stored, size = held_layout(self.world, weight), self.replica.world
        lineage.give(fresh, lineage.of(weight))
        return tag(fresh, Layout(size, (stored.in_use or stored).cuts) if size > 1 else None)

    def watch(self, results: Sequence[Tensor]) -> None:
        """Backward is to begin here, and not in a reentrant checkpoint's pass, which ends early."""
        for result in results:
            if result.grad_fn:
                result.grad_fn.register_prehook(lambda _: self.join_backward())

    def join_backward(self) -> None:
        if not self.is_in_backward:
            self.is_in_backward = True
            with no_dispatch():
                self._start_backward()
            after_backward(self._after_backward)

    def _after_backward(self) -> None:
        with no_dispatch(), torch.no_grad(), self._noting_failure():
            self._finish_backward()
            if self.syncs() and len(self.group) > 1:
                self._share_buffers()
        self.is_in_backward = False

    def syncs(self) -> bool:
        deferring = self.world.caches[Unsynced].deferring
        return not (deferring and any(id(weight) in deferring for weight in self.model.weights))

    def peers(self, why: str) -> Peers:
        """The ranks of the other replicas that hold the same shards as this one."""
        return Peers(self.world, self.group, why)

    def _share_buffers(self) -> None:
        """As under DDP, all go on with the first replica's running statistics."""
        buffers = [raw_data.__get__(table[name]) for table, name in self.model.buffers]
        for _, group in groupby(sorted(buffers, key=_kind), _kind):
            alike, cause = list(group), self.world.cause("shares the first replica's buffers")
            flat = packing.packed(alike)
            first = self.world.transport.broadcast(flat, self.group[0], self.group, cause)
            packing.unpack(first, alike)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.world.has_failed = True
            raise

    def _recover(self) -> None:
        """A pass that raised may have left collectives in flight, and never reached its end."""
        if not in_backward():
            self.world.has_failed |= self.is_in_backward
            self.world.recover()
            self.is_in_backward = False


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.device.type}"


def unused_and_late(peers: Peers, unused: set[int], late: set[int]) -> tuple[set[int], list[int]]:
    """The weights that no replica has a gradient for, and those that any has added to again."""
    return _merged_notes(peers.rank.transport, peers.group, unused, late)


@host_call(Effect.READS)  # Its answer may stay the same when another replica's path does not.
def _merged_notes(
    transport: Transport, group: Group, unused: set[int], late: set[int]
) -> tuple[set[int], list[int]]:
    unuseds, lates = zip(*transport.all_gather_object((unused, late), group, "exchanges sizes"))
    return unused.intersection(*unuseds), sorted(set().union(*lates))
