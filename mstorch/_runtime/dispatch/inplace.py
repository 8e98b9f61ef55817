"""Keeping views and their bases in step, where a view needed a redistribution and so is a copy.

Such a view remembers the call that made it. A write to it is carried back through that call, and a
write to its base makes it stale, so that its next use makes the call again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from ..._sharding.layout import Layout
from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    no_dispatch,
    tensors_in,
    user_line,
    with_tensors,
)
from ..base.torch_private import in_transform
from ..data_parallel import check_writes, forget_gathered, read
from ..redistribute import redistribution
from ..state import Rank, current
from ..tensor import (
    Geometry,
    Pending,
    ShardedTensor,
    alias,
    base_storage,
    geometry,
    global_shape,
    held_layout,
    is_copy,
    layout_of,
    lineage,
    meta,
    pending_of,
    raw_data,
    tag,
)
from .pending import DeferredOp, resolve, resolve_all
from .rule import RULES

T = TypeVar("T")
_CLONE = "CloneBackward0"


def run(rank: Rank, func: Function, *args: object, **kwargs: object) -> Any:
    """An operator call of the engine's own: no rewrite applies, and no plan counts it."""
    from .operate import call_of, operate  # They build on this module.

    return operate(rank, call_of(rank, func, args, kwargs)).result


def gathered(rank: Rank, tensor: Tensor) -> Tensor:
    """The global value, which may share memory and must not be written."""
    tensor = resolve(rank, tensor)
    held = held_layout(rank, tensor)
    return read(redistribution(rank, held, Layout.replicated(held.shape, rank.world)), tensor)


@dataclass(slots=True)
class ViewSource:
    """A view is result number `index` of this call. With no `func`, only the layout has changed."""

    base: Tensor
    func: Function | None
    args: Args
    kwargs: Kwargs
    index: int
    tracked: bool  # whether autograd was recording
    memory: UntypedStorage  # of the first tensor up the chain of bases that is no copy
    reshapes: int  # how often the base had been reshaped in place

    def is_current(self) -> bool:
        is_same = base_storage(replacement(self.base)) is self.memory
        return is_same and _reshapes(self.base) == self.reshapes

    def check(self) -> None:
        if not self.is_current():
            raise ParallelError(
                f"The view used at {user_line()} came from other ranks, and its base has since "
                "been given other data or another shape. Take the view again, or clone() it first."
            )

    def read(self, rank: Rank, layout: Layout) -> Tensor:
        self.check()
        with torch.set_grad_enabled(self.tracked):
            if self.func:
                return tensors_in(run(rank, self.func, *self.args, **self.kwargs))[self.index]
            return in_layout(rank, resolve(rank, self.base), layout)

    def write(self, rank: Rank, value: Tensor) -> None:
        self.check()
        rule = RULES.get(self.func) if self.func else None
        if self.func is None:
            run(rank, Tensor.copy_, self.base, value)
        elif rule and rule.write_back and len(tensors_in((self.args, self.kwargs))) == 1:
            rule.write_back(value, self.index, *self.args, **self.kwargs)
        else:
            self._write_replicated(rank, self.func, value)

    def _write_replicated(self, rank: Rank, func: Function, value: Tensor) -> None:
        """For any view: take it of a full copy of the base, and write there."""
        strides = geometry.geometry_of(self.base).strides
        full = geometry.restrided(strides, torch.clone(gathered(rank, self.base)))
        given = tensors_in((self.args, self.kwargs))
        others = (full if t is self.base else gathered(rank, t) for t in given)
        args, kwargs = with_tensors((self.args, self.kwargs), others)
        tensors_in(func(*args, **kwargs))[self.index].copy_(gathered(rank, value))
        run(rank, Tensor.copy_, self.base, tag(alias(full), held_layout(rank, full)))


def _reshapes(tensor: Tensor) -> int:
    return vars(tensor).get("_reshapes", 0)


class _CopiedViews(WeakKeyDictionary[UntypedStorage, list["ref[ShardedTensor]"]]):
    """For the memory of a base, the views of it that are copies."""


def has_copies(rank: Rank, base: Tensor) -> bool:
    return base.layout is torch.strided and base.untyped_storage() in rank.caches[_CopiedViews]


def _register(rank: Rank, view: ShardedTensor, source: ViewSource, where: Geometry) -> None:
    view._geometry, vars(view)["_source"] = where, source
    known = rank.caches[_CopiedViews].setdefault(source.memory, [])
    known.append(ref(view))
    if len(known) % 64 == 0:  # A base that is never written must not collect dead references.
        known[:] = [entry for entry in known if entry() is not None]


def link(
    rank: Rank,
    view: Tensor,
    base: Tensor,
    where: Geometry,
    call: tuple[Function | None, Args, Kwargs, int] = (None, (), {}, 0),
) -> None:
    """Note that `view` would share memory with `base` on one device, but does not here."""
    if base.layout is torch.strided:
        source = ViewSource(
            base, *call, torch.is_grad_enabled(), base_storage(base), _reshapes(base)
        )
        _register(rank, cast(ShardedTensor, view), source, Geometry(*where[:2], True))


def inherit(rank: Rank, view: ShardedTensor, base: Tensor, func: Function | None = None) -> None:
    """`view` is all of `base` under another name, as after `func`."""
    view._geometry = where = getattr(base, "_geometry", None)
    view._lineage = lineage.of(base)
    if where and where.is_copy:
        link(rank, view, base, where, (func, (base,), {}, 0))
    meta.same_value(rank, view, base)


def in_layout(rank: Rank, tensor: Tensor, layout: Layout) -> ShardedTensor:
    """A view of a tensor that has nothing pending, in the given layout."""
    held = held_layout(rank, tensor)
    result = tag(alias(read(redistribution(rank, held, layout), tensor)), layout)
    inherit(rank, result, tensor)
    if held is not layout:
        link(rank, result, tensor, geometry.geometry_of(tensor))
    return result


class Replaced(Pending):
    """A tensor that stands for another from now on. Autograd keeps what it has saved of it."""

    result: Tensor

    def __init__(self, result: Tensor) -> None:
        self.result, self.layout, self.was_read = result, layout_of(result), False

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        self.result, self.was_read = resolve(rank, self.result, wanted), True
        return self.result


def replacement(tensor: T) -> T | Tensor:
    """The tensor that has taken its place, or else itself."""
    found: T | Tensor = tensor
    while isinstance(pending := pending_of(found), Replaced):
        found = pending.result
    return found


def replace_with(tensor: ShardedTensor, result: Tensor) -> None:
    tensor._layout, tensor._pending, tensor._geometry = None, Replaced(result), None
    vars(tensor).pop("_source", None)


class _Stale(Pending):
    layout: Layout

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        return _become(rank, tensor, vars(tensor)["_source"].read(rank, self.layout))


def _become(rank: Rank, view: ShardedTensor, fresh: Tensor) -> Tensor:
    """Give a view its new value. If no graph is involved, it stays the same tensor."""
    assert isinstance(fresh, ShardedTensor)
    if view.grad_fn or fresh.grad_fn or view.is_inference() != fresh.is_inference():
        replace_with(view, fresh)
        return fresh
    raw_data.__set__(view, fresh)
    view._layout, view._pending, view._geometry = fresh._layout, None, fresh._geometry
    if fresh._geometry and fresh._geometry.is_copy:
        _register(rank, view, vars(fresh)["_source"], fresh._geometry)
    return view


def reshape_in_place(tensor: ShardedTensor, view_of: Callable[[Tensor], Tensor]) -> None:
    """Make a tensor that is no trainable leaf a view of what it was. Dispatch must be on."""
    rank = current()
    with no_dispatch():
        target = resolve(rank, tensor)
        assert isinstance(target, ShardedTensor)
        before = tag(alias(target), target._layout)
        before._lineage, before._geometry = target._lineage, target._geometry
        if target._geometry and target._geometry.is_copy:
            _register(rank, before, vars(target)["_source"], target._geometry)
        meta.same_value(rank, before, tensor)
    after = view_of(before)
    with no_dispatch():
        for changed in {id(t): t for t in (target, tensor)}.values():
            meta.same_value(rank, changed, after)
            vars(changed)["_reshapes"] = _reshapes(changed) + 1
        after = _become(rank, target, resolve(rank, after))
        if tensor is not target:
            replace_with(tensor, after)
        if rank.step:
            rank.step.copies.clear()


def like_the_write(clone: Tensor) -> torch.set_grad_enabled:
    """The grad mode in which a clone was written: `nn.init`, for one, switches it off inside."""
    node = clone.grad_fn
    return torch.set_grad_enabled(torch.is_grad_enabled() and not (node and node.name() == _CLONE))


def store(rank: Rank, view: Tensor, value: Tensor) -> None:
    """Make a new tensor of ours the value of a view that is a copy, and write it to the base."""
    assert isinstance(view, ShardedTensor) and isinstance(value, ShardedTensor) and view._geometry
    source, where = vars(view)["_source"], view._geometry
    if geometry.overlaps(global_shape(view), where.strides):
        raise ParallelError(
            f"The write at {user_line()} goes through a view whose elements overlap, and which "
            "came from other ranks. Write to its base, or clone() it first."
        )
    source.write(rank, value)
    if torch.is_grad_enabled() or not view.grad_fn:  # Otherwise its next use needs a new graph.
        _register(rank, value, source, where)
        _become(rank, view, value)


def _unwrapped(targets: Sequence[Tensor]) -> Sequence[Tensor]:
    """The wrappers of `torch.func` have no storage."""
    return [*map(torch.func.debug_unwrap, targets)]


def before_write(rank: Rank, targets: Sequence[Tensor]) -> None:
    """Call this before changing tensors' shards in place."""
    if any(map(is_copy, targets)):
        raise ParallelError(
            f"The update at {user_line()} goes to a view that came from other ranks, so it would "
            "not reach the view's base. Pass the base, or a clone()."
        )
    if rank.router:
        rank.router.writing(targets)
    if rank.step:
        targets = _unwrapped(targets) if in_transform() else targets
        check_writes(rank, targets)
        resolve_all(rank, DeferredOp)
        forget_gathered(rank, targets)
        rank.step.copies.clear()


def after_write(rank: Rank, targets: Sequence[Tensor]) -> None:
    """Call this once tensors have changed in place."""
    if step := rank.step:
        step.copies.clear()
        if step.written is not None and not in_transform():
            step.written.update(t.untyped_storage() for t in targets if t.layout is torch.strided)
    for target in targets:
        layout = getattr(target, "_layout", None)
        if layout and layout.axes and getattr(target, "_is_param", False):
            rank.mesh.updates += 1
            break
    if copies := rank.caches[_CopiedViews]:
        _make_stale(copies, _unwrapped(targets) if in_transform() else targets)


def _make_stale(copies: _CopiedViews, targets: Sequence[Tensor]) -> None:
    for target in targets:
        memory = target.untyped_storage() if target.layout is torch.strided else None
        for entry in copies.pop(memory, ()) if memory is not None else ():
            view = entry()
            if view is not None and view._layout and is_copy(view) and base_storage(view) is memory:
                view._pending, view._layout = _Stale(view._layout), None
