"""Keeping gathered weights out of what autograd saves: it saves how to get them again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import Function, no_dispatch, torch_private, user_line
from ..comm import Wait
from ..state import current


class SavedTensor(NamedTuple):
    """An event: autograd keeps a tensor for backward."""

    tensor: Tensor


class _Dropped(NamedTuple):
    source: Tensor
    version: int
    again: Callable[[], Tensor]


def drop_after_use(value: Tensor, source: Tensor, again: Callable[[], Tensor]) -> None:
    """Where autograd would save `value` or a view of it, backward is to call `again` instead.

    `value` has memory of its own, and `again` gives its like for as long as `source` is unchanged.
    """
    if torch.is_grad_enabled():
        version = torch_private.version_of(source)
        vars(value.untyped_storage())["_dropped"] = _Dropped(source, version, again)


class Refetch:
    """A dropped weight that backward gets once, however often this rank has saved it."""

    def __init__(self, again: Callable[[], Tensor]) -> None:
        self.again, self.value = again, list[Tensor]()

    def hold(self) -> None:
        with no_dispatch():
            self.value = [self.again()]

    def release(self) -> None:
        self.value = []

    def __call__(self) -> Tensor:
        return self.value[0] if self.value else self.again()


def refetches(values: Sequence[Tensor]) -> list[Refetch]:
    """For code in which the ranks save these weights unequally often, and yet gather together."""
    hooks, found = torch_private.saved_tensors_hooks(), []
    for value in values if hooks and hooks[1] is _unpack else ():
        notes = vars(value.untyped_storage())
        if dropped := notes.get("_dropped"):
            found.append(Refetch(dropped.again))
            notes["_dropped"] = dropped._replace(again=found[-1])
    return found


def _check_version(tensor: Tensor, version: int) -> None:
    """Autograd leaves this check to the hooks."""
    if torch_private.version_of(tensor) != version:
        raise RuntimeError(
            f"The backward pass at {user_line()} needs a tensor that has been modified by an "
            "in-place operation."
        )


def _kept(tensor: Tensor, version: int) -> Tensor:
    with no_dispatch():
        _check_version(tensor, version)
    return tensor


def _fetched(dropped: _Dropped, size: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
    with no_dispatch():
        _check_version(dropped.source, dropped.version)
        return dropped.again().as_strided(size, strides, offset)


def _pack(outer: tuple[Function, Function] | None, saved: Tensor) -> Wait[Tensor]:
    """A function that gives a saved tensor back. Activations go to the user's own hooks."""
    if (rank := current()).observers:
        rank.notify(SavedTensor(saved))
    with no_dispatch():
        has_storage = saved.layout is torch.strided
        if has_storage and (dropped := getattr(saved.untyped_storage(), "_dropped", None)):
            view = saved.shape, saved.stride(), int(saved.storage_offset())
            return partial(_fetched, dropped, *view)
        kept = torch.detach(saved)
        if outer:
            return partial(outer[1], outer[0](kept))
        return partial(_kept, kept, torch_private.version_of(saved))


def _unpack(packed: Wait[Tensor]) -> Tensor:
    return packed()


def past_checkpoint() -> AbstractContextManager[object]:
    """Code inside saves its tensors although a checkpoint is running, and drops weights."""
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, None), _unpack)


def dropping_weights() -> AbstractContextManager[object]:
    """Around forward. A checkpoint that is already running saves nothing anyway."""
    outer = torch_private.saved_tensors_hooks()
    if torch_private.in_checkpoint() or (outer and outer[1] is _unpack):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, outer), _unpack)
