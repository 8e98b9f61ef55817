"""Copying the next batch to the GPU, on a stream of its own, while the GPU works on this one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TypeVar

import torch

from .._runtime.base import no_dispatch, tensors_in
from .._runtime.state import current
from ._random import GlobalStates

Item = TypeVar("Item")
Batch = TypeVar("Batch")


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def prefetched(items: Iterable[Item], convert: Callable[[Item], Batch]) -> Iterator[Batch]:
    """`map(convert, items)`, where `convert` puts an item on the rank's device.

    It reads ahead only while reading draws nothing from the global generators. Otherwise the
    program's random numbers would depend on the device, and a resumed run would get others.
    """
    device = current().device
    if device.type != "cuda":
        yield from map(convert, items)
        return
    stream, rest = _copy_stream(device), iter(items)
    flying: list[Batch] = []

    def read() -> bool:
        """Start the next item's copy, if there is one. Returns whether reading has drawn."""
        before = GlobalStates.now()
        for item in rest:
            with torch.cuda.stream(stream):
                flying.append(convert(item))
            break
        return before != GlobalStates.now()

    read()
    draws = True  # The first read tells nothing, since a loader draws its order then.
    while flying:
        batch = _arrived(flying.pop(), stream, device)
        if draws:
            yield batch
            draws = read()
            continue
        try:
            draws = read()
        except Exception:
            yield batch
            raise
        yield batch


def _arrived(batch: Batch, stream: torch.cuda.Stream, device: torch.device) -> Batch:
    consumer = torch.cuda.current_stream(device)
    consumer.wait_stream(stream)
    with no_dispatch():
        for tensor in tensors_in(batch):
            if tensor.is_cuda and tensor.layout is torch.strided:
                tensor.record_stream(consumer)  # Or its memory would go to the next copy too early.
    return batch
