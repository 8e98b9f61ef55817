"""Messages between two ranks, and barriers. No gradient passes through them."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base import ParallelError, no_dispatch, user_line
from ..comm import Wait, agree
from ..dispatch import resolved
from ..state import Rank, current, position, process_group
from ..tensor import home, is_sharded, tag
from .collectives import enter, own_group

T = TypeVar("T")


class Message(NamedTuple):
    """A tensor for the rank `peer`, or the shape and type of one that it sends."""

    peer: int
    content: Tensor | tuple[Sequence[int], torch.dtype]


class _InFlight:
    """By peer, the messages that nobody has waited for. They must finish in their order."""

    def __init__(self) -> None:
        self.waits: dict[int, deque[Wait[Tensor]]] = defaultdict(deque)

    def add(self, peer: int, wait: Wait[Tensor]) -> Callable[[], None]:
        queue = self.waits[peer]
        queue.append(wait)

        def finish() -> None:
            with no_dispatch():
                while wait in queue:
                    queue.popleft()()

        return finish


def _start(rank: Rank, peer: int, content: object) -> tuple[Tensor, Callable[[], None]]:
    cause = rank.cause("is called by the program")
    if isinstance(content, Tensor):
        # The program may write to its tensor before the message has left.
        x = torch.detach(resolved(rank, content))
        data = x.to(home(rank, x), memory_format=torch.contiguous_format, copy=True)
        wait = rank.transport.send(data, peer, cause)
    else:
        assert isinstance(content, tuple)
        data = torch.empty(tuple(content[0]), dtype=content[1], device=rank.device)
        wait = rank.transport.receive(data, peer, cause)
    return tag(data, None), rank.caches[_InFlight].add(peer, wait)


def post(what: str, name: str, messages: Sequence[Message]) -> tuple[list[Tensor], Wait[None]]:
    """Start messages in the named group. Returns their tensors, and a function that fills them."""
    rank = current()
    sent = [m.content for m in messages if isinstance(m.content, Tensor)]
    group = enter(rank, what, name, any(map(is_sharded, sent))).group
    for peer, _ in messages:
        if peer not in group or peer == rank.index:
            raise ParallelError(
                f"{what} at {user_line()}: rank {rank.index} needs another rank of {list(group)}, "
                f"not {peer!r}."
            )

    def turn(i: int) -> tuple[int, bool]:
        """Both ranks of a pair start with what the lower one sends."""
        peer, content = messages[i]
        return peer, isinstance(content, Tensor) == (peer < rank.index)

    with no_dispatch():
        started = {i: _start(rank, *messages[i]) for i in sorted(range(len(messages)), key=turn)}

    def finish() -> None:
        for _, wait in started.values():
            wait()

    return [started[i][0] for i in range(len(messages))], finish


def gather_objects(what: str, name: str, value: T) -> list[T]:
    """Each member's Python value. It involves no tensor, so it is allowed in every mode."""
    rank = current()
    if position(rank)[1] > 1:
        process_group.join(rank)
    return agree(rank.transport, f"calls {what}", value, own_group(rank, what, name))
