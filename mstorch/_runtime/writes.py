"""What an in-place write makes stale: remembered moves, and views that are really copies."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._sharding.layout import Layout
from .errors import ParallelError, user_line
from .pending import Deferred, settle, settle_all
from .rank import Rank
from .shard import Pending, layout_of


class _Stale(Pending):
    def __init__(self, layout: Layout | None, line: str) -> None:
        self.layout, self.line = layout, line

    def settle(self, rank: Rank, tensor: Any, wanted: Layout | None) -> Any:
        raise ParallelError(
            f"The view used at {user_line()} was gathered from other ranks, so it has missed "
            f"the write to its base at {self.line}. Take the view again, or clone() it first."
        )


class Replaced(Pending):
    """A tensor that stands for another from now on. Autograd keeps what it has saved of it."""

    def __init__(self, result: Any) -> None:
        self.result, self.layout, self.read = result, layout_of(result), False

    def settle(self, rank: Rank, tensor: Any, wanted: Layout | None) -> Any:
        self.read = True
        return settle(rank, self.result, wanted)


def replace_with(tensor: Any, result: Any) -> None:
    tensor._layout, tensor._pending, tensor._copy_of = None, Replaced(result), None


def mark_copy(rank: Rank, view: Any, base: Any) -> None:
    """Note that `view` would share memory with `base` on one device, but does not here."""
    view._copy_of = getattr(base, "_copy_of", None) or weakref.ref(base.untyped_storage())
    if len(rank.copied_views) % 64 == 63:
        rank.copied_views = [ref for ref in rank.copied_views if ref() is not None]
    rank.copied_views.append(weakref.ref(view))


def before_write(rank: Rank, targets: Sequence[Tensor]) -> None:
    """Call this before changing tensors in place."""
    if any(getattr(target, "_copy_of", None) for target in targets):
        raise ParallelError(
            f"The write at {user_line()} goes to a view that needed a move between ranks, so it "
            "would not reach the view's base. Assign to the base (x[i] = x[i] + y), or clone()."
        )
    if rank.call:
        if rank.call.pending:
            settle_all(rank, Deferred)
        if rank.call.fetcher:
            rank.call.fetcher.forget(targets)
        rank.call.moves.clear()


def after_write(rank: Rank, targets: Sequence[Tensor]) -> None:
    """Call this once tensors have changed in place."""
    if rank.call:
        rank.call.moves.clear()
    if not rank.copied_views:
        return
    written = {id(target.untyped_storage()) for target in targets if not target.is_sparse}
    views, rank.copied_views = [ref() for ref in rank.copied_views], []
    for view in views:
        if view is None or view._copy_of is None or view._copy_of() is None:
            continue
        if id(view._copy_of()) in written:
            view._layout, view._pending = None, _Stale(view._layout, user_line())
        else:
            rank.copied_views.append(weakref.ref(view))
