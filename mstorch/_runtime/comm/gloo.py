"""The transport for CPU ranks: direct messages on one gloo group that spans the world."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from .groups import ProcessGroups, reduce_op
from .pairwise import Messages, PairwiseTransport, stamp
from .transport import MAIN, MIRROR, Group, Request, Wait
from .watchdog import Watchdog

_RING_BYTES = 2**20


class GlooTransport(PairwiseTransport):
    watchdog: Watchdog

    def __init__(self, backend: dist.ProcessGroup, registered: bool = True) -> None:
        super().__init__(backend.rank(), backend.size())
        self.backend, self.watchdog = backend, Watchdog(self.rank)
        self.groups = ProcessGroups(backend.group_name, self.watchdog) if registered else None
        # gloo aborts the process if a message finds its buffer gone, as after a failed step.
        self.flying: dict[int, tuple[list[dist.Work], Sequence[int]]] = {}

    def process_group(self, group: Group) -> dist.ProcessGroup | None:
        return self.groups.get(group) if self.groups else None

    def prepare(self, group: Group, channel: int = MAIN) -> None:
        if self.groups and len(group) > 1 and channel == MIRROR:
            self.groups.get(group, channel)

    def start(self, request: Request) -> Wait[Tensor]:
        """A large bucket goes round gloo's ring, which works in place and on its own thread."""
        x, group = request.sends[0], request.group
        bucket = request.scratch and request.channel == MIRROR and x.nbytes >= _RING_BYTES
        if not (bucket and self.groups and x.dtype in (torch.float32, torch.float64)):
            return super().start(request)
        options = dist.AllreduceOptions()
        options.reduceOp = reduce_op(request.op)
        options.timeout = timedelta(seconds=self.watchdog.limit)
        wait = self._flight([self.groups.get(group, MIRROR).allreduce([x], options)], group)
        return lambda: wait() or x

    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait[None]:
        """Messages meet by their stamp: gloo itself aborts on a long one, and takes a short one."""
        peers, works = [peer for peer, _ in receives + sends], []
        try:
            for post, messages in ((self.backend.recv, receives), (self.backend.send, sends)):
                for peer, x in messages:
                    works.append(post([x], peer, stamp(kind, channel, x.dtype, x.numel())))
        except RuntimeError as error:
            self._flight(works, peers)
            raise self.watchdog.failure_for(error, peers) from error
        return self._flight(works, peers)

    def _flight(self, works: list[dist.Work], peers: Sequence[int]) -> Wait[None]:
        self.flying[id(works)] = works, peers
        return lambda: self._land(works, peers)

    def _land(self, works: list[dist.Work], peers: Sequence[int]) -> None:
        watchdog, limit = self.watchdog, timedelta(seconds=self.watchdog.limit)
        watchdog.awaited = peers
        try:
            while works:
                works.pop().wait(limit)
        except RuntimeError as error:
            raise watchdog.failure_for(error, peers) from error
        finally:
            watchdog.awaited = ()
        self.flying.pop(id(works), None)

    def drain(self) -> None:
        for flight in list(self.flying.values()):
            self._land(*flight)
