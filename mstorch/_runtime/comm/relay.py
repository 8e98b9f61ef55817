"""The messages of a captured call, which are the same whether a rank replays it or not.

A replay may be given up until its first lasting effect. Whatever runs in its place then gets the
answers that have already come, so the other ranks see each message once.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, TypeVar, cast

from torch import Tensor

from ..base import Effect, host_call, packing
from ..base.torch_private import is_profiling, profiler_range

if TYPE_CHECKING:
    from .transport import Group, Request, Transport, Wait

T = TypeVar("T")


class Relay:
    """The messages of one captured call so far, with their answers."""

    def __init__(self, shapes: int = 0) -> None:
        self.shapes = shapes  # a digest of those of its arguments
        # A tape fixes the places of its messages. What depends on values is added when they leave.
        self.salts: dict[Transport, int] = {}
        self.log: list[object] = []
        self.count = 0  # of the messages that the present attempt has asked for
        self.keeps = False  # whether the attempt may still be given up
        self.ran_backward = False  # whether a backward pass has freed its graph

    def start_again(self) -> None:
        self.count, self.keeps = 0, False

    def end_trial(self) -> None:
        """The attempt will not be given up, so the answers that it has used may go."""
        self.keeps, self.log[: self.count] = False, [None] * min(self.count, len(self.log))


class _Relaying(threading.local):
    relay: Relay | None = None


relaying = _Relaying()


@contextmanager
def relayed(relay: Relay) -> Iterator[None]:
    before, relaying.relay = relaying.relay, relay
    try:
        yield
    finally:
        relaying.relay, relay.log = before, []


@host_call(Effect.READS)
def start_message(transport: Transport, request: Request, label: str = "") -> Wait[Tensor]:
    """A replay gives a `label`, for torch's profiler."""
    if label and is_profiling():
        with profiler_range(f"mstorch: start {label}"):
            return start_message(transport, request)
    relay = relaying.relay
    assert relay
    relay.count += 1
    if relay.count <= len(relay.log):
        return _answered(request, *cast("tuple[Request, Wait[Tensor]]", relay.log[relay.count - 1]))
    if request.place and (salt := relay.salts.get(transport)):
        request = request._replace(place=request.place + salt)
    wait = transport.start(request)
    if relay.keeps:
        relay.log.append((request, wait := cache(wait)))
    return wait


@host_call(Effect.READS)
def finish_message(wait: Wait[Tensor], label: str = "") -> Tensor:
    if label and is_profiling():
        with profiler_range(f"mstorch: wait for {label}"):
            return wait()
    return wait()


def _answered(request: Request, before: Request, wait: Wait[Tensor]) -> Wait[Tensor]:
    def answer() -> Tensor:
        result = wait()
        packing.copy_all(request.receives, before.receives)
        if request.receives:
            return result
        is_in_place = result.data_ptr() == before.sends[0].data_ptr()
        return request.sends[0].copy_(result) if is_in_place else result.clone()

    return answer


@host_call(Effect.READS)
def exchange(transport: Transport, value: T, group: Group | None, why: str) -> list[T]:
    relay = relaying.relay
    assert relay
    relay.count += 1
    if relay.count <= len(relay.log):
        return list(cast("list[T]", relay.log[relay.count - 1]))
    answers = transport.gather_objects(value, group, why)
    if relay.keeps:
        relay.log.append(list(answers))
    return answers
