"""What an in-place write makes stale: redistributed copies, and views that are really copies."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from torch import Tensor, UntypedStorage

from ..._sharding.layout import Layout
from ..base import ParallelError, user_line
from ..data_parallel import forget_gathered
from ..state import Rank
from ..tensor import Pending, ShardedTensor, layout_of
from .pending import DeferredOp, resolve, resolve_all


class _Stale(Pending):
    def __init__(self, layout: Layout | None, line: str) -> None:
        self.layout, self.line = layout, line

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        raise ParallelError(
            f"The view used at {user_line()} was gathered from other ranks, so it has missed "
            f"the write to its base at {self.line}. Take the view again, or clone() it first."
        )


class Replaced(Pending):
    """A tensor that stands for another from now on. Autograd keeps what it has saved of it."""

    result: Tensor

    def __init__(self, result: Tensor) -> None:
        self.result, self.layout, self.read = result, layout_of(result), False

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        self.read = True
        return resolve(rank, self.result, wanted)


def replace_with(tensor: ShardedTensor, result: Tensor) -> None:
    tensor._layout, tensor._pending, tensor._copy_of = None, Replaced(result), None


class _CopiedViews(WeakKeyDictionary[UntypedStorage, WeakValueDictionary[int, ShardedTensor]]):
    """For the memory of a base, the views of it that are copies."""


def mark_copy(rank: Rank, view: Tensor, base: Tensor) -> None:
    """Note that `view` would share memory with `base` on one device, but does not here."""
    assert isinstance(view, ShardedTensor)
    view._copy_of = viewed = getattr(base, "_copy_of", None) or ref(base.untyped_storage())
    if (storage := viewed()) is not None:
        rank.caches[_CopiedViews].setdefault(storage, WeakValueDictionary())[id(view)] = view


def before_write(rank: Rank, targets: Sequence[Tensor]) -> None:
    """Call this before changing tensors in place."""
    if any(getattr(target, "_copy_of", None) for target in targets):
        raise ParallelError(
            f"The write at {user_line()} goes to a view that needed a redistribution, so it would "
            "not reach the view's base. Assign to the base (x[i] = x[i] + y), or clone()."
        )
    if rank.step:
        resolve_all(rank, DeferredOp)
        forget_gathered(rank, targets)
        rank.step.copies.clear()


def after_write(rank: Rank, targets: Sequence[Tensor]) -> None:
    """Call this once tensors have changed in place."""
    if rank.step:
        rank.step.copies.clear()
    copied = rank.caches[_CopiedViews]
    for target in targets if copied else ():
        views = None if target.is_sparse else copied.pop(target.untyped_storage(), None)
        for view in list(views.values()) if views else ():
            if view._copy_of is not None:
                view._layout, view._pending = None, _Stale(view._layout, user_line())
