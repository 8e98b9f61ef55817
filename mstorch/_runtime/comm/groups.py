"""torch's process groups, opened by their members alone when they are first needed."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ..base.torch_private import named_group
from .transport import MAIN, Group, in_worker
from .watchdog import Watchdog


def torch_limit(seconds: float) -> timedelta:
    """The time-out to give to torch. It comes after ours, which has the better report."""
    return timedelta(seconds=seconds + 120)


def reduce_op(name: str) -> dist.ReduceOp:
    return getattr(dist.ReduceOp, {"prod": "PRODUCT", "fmax": "MAX"}.get(name, name.upper()))


class ProcessGroups:
    """Groups on the default backend. `prefix` keeps their names apart from an earlier init's."""

    def __init__(self, prefix: str, watchdog: Watchdog) -> None:
        self.prefix, self.watchdog, self.pid = prefix, watchdog, os.getpid()
        assert dist.group.WORLD
        self.opened = {(tuple(range(dist.get_world_size())), MAIN): dist.group.WORLD}

    def get(self, group: Group, channel: int = MAIN) -> dist.ProcessGroup:
        key = tuple(sorted(group)), channel
        if key not in self.opened:
            if os.getpid() != self.pid:
                raise in_worker()
            name = f"mstorch-{self.prefix}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
            opening = self.watchdog.queue(self, group)
            try:
                self.opened[key] = named_group(name, [*key[0]], torch_limit(self.watchdog.limit))
            finally:
                opening.done = True
        return self.opened[key]

    def close(self, on_host: Iterable[dist.ProcessGroup]) -> None:
        """Let go of all the groups, and take `on_host` out of torch's registry.

        gloo's threads end only with the last reference to their group. One of them may free a
        collective's tensors well after its result is out. If Python is ending by then, that aborts
        the process.
        """
        for group in on_host:
            with suppress(ValueError):  # The program has destroyed all groups.
                dist.destroy_process_group(group)
        self.opened.clear()
        self.watchdog.queued.clear()
