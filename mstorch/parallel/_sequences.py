"""`cp_size`: hooks that shard the sequence where tokens first appear, and keep it sharded."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._runtime.base import Args, Kwargs, ParallelError, map_distinct, no_dispatch, user_line
from .._runtime.dispatch import redistribute, watch_for_sequences
from .._runtime.state import Rank, current
from .._runtime.tensor import held_layout, is_global
from .._sharding.layout import Axes, Axis, Cut, Layout, independent, without
from ._styles import is_table

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
_HOOK = "_shards_sequence"


class _Seen:
    """In a step: whether any module has had a sharded sequence."""

    any = False


@dataclass(frozen=True)
class ShardSequence:
    """A module's pre-hook. It acts on ids or on vectors, in a batch of sequences."""

    axis: Axis
    batch_first: bool  # whether the model's layers have the batch before the sequence
    ndims: tuple[int, ...] = (3,)  # 2 for ids, and 4 for vectors with heads before the sequence
    inputs: int = 1  # how many of the positional ones are sequences
    widths: frozenset[int] = frozenset()  # of a block, which also takes the axis off other dims

    def __call__(self, module: nn.Module, args: Args, kwargs: dict[str, Any]) -> Inputs | None:
        rank = current()
        if rank.world % (self.axis.stride * self.axis.size):  # as on verify's one device
            return None
        shard = partial(self._shard, rank, module.training)
        with no_dispatch():
            if args:
                return (*map_distinct(shard, args[: self.inputs]), *args[self.inputs :]), kwargs
            first = next((name for name, value in kwargs.items() if is_global(value)), None)
            return ((), {**kwargs, first: shard(kwargs[first])}) if first else None

    def _shard(self, rank: Rank, training: bool, tensor: Tensor) -> Tensor:
        """What does not come from the model's inputs, such as positions, is sliced where needed."""
        if (
            not is_global(tensor)
            or len((held := held_layout(rank, tensor)).shape) not in self.ndims
        ):
            return tensor
        if self.widths and held.shape[-1] not in self.widths:
            return tensor
        layout = self._layout(held, self._dim(held, training))
        if not independent((*layout.axes, self.axis)):
            watch_for_sequences(rank, (self.axis,))
            if rank.step:
                rank.step.parts[_Seen].any = True
        return tensor if layout is held else redistribute(rank, tensor, layout)

    def _dim(self, held: Layout, training: bool) -> int:
        """Ids may be transposed after their lookup, so there the longer dimension counts."""
        first, second, *rest = held.shape
        if len(rest) == 2:
            return 2
        if self.batch_first:
            return 0 if training and second == 1 else 1
        return 1 if not rest and second > first else 0

    def _layout(self, held: Layout, dim: int) -> Layout:
        axes: Axes = (self.axis,)
        has_it = [not independent(cut.axes + axes) for cut in held.cuts]
        if has_it[dim] or (any(has_it) and not self.widths) or held.shape[dim] < self.axis.size:
            return held
        cuts = [
            Cut.even(cut.bounds[-1], without(cut.axes, self.axis)) if is_taken else cut
            for cut, is_taken in zip(held.cuts, has_it)
        ]
        cuts[dim] = cuts[dim].refined(axes)
        return Layout(held.world, cuts)


def _hooks(model: nn.Module, axis: Axis) -> Iterator[tuple[nn.Module, ShardSequence]]:
    """Tables are where text begins, and blocks where patches or frames have become tokens."""
    modules = list(model.modules())
    orders = [m.batch_first for m in modules if isinstance(m, nn.MultiheadAttention)]
    hook = partial(ShardSequence, axis, not orders or any(orders))
    lists = (m for m in modules if isinstance(m, (nn.ModuleList, nn.Sequential)))
    items = {id(item) for each in lists for item in each}
    has_any = False
    for module in reversed(modules):
        if is_table(module) and not isinstance(module, nn.EmbeddingBag):
            yield module, hook(ndims=(2,))
        elif isinstance(module, nn.MultiheadAttention):
            yield module, ShardSequence(axis, module.batch_first, inputs=3)
        elif isinstance(module, nn.Linear):
            yield module, hook()
        elif id(module) in items and (widths := _widths(module)):
            yield module, hook(widths=widths)
        elif module is model and not has_any and all(w.ndim < 3 for w in model.parameters()):
            yield module, hook(ndims=(3, 4), inputs=3)  # It is written with functions alone.
        else:
            continue
        has_any = True


def _widths(block: nn.Module) -> frozenset[int]:
    """Those that its tokens may have. A convolution's last dimension is none of them."""
    return frozenset(n for weight in block.parameters() if weight.ndim == 2 for n in weight.shape)


def install(model: nn.Module, tp_size: int, cp_size: int) -> None:
    """Modules that have their hook keep it, so this also serves a model that has changed."""
    for module, hook in _hooks(model, Axis(tp_size, cp_size)):
        if _HOOK not in vars(module):
            vars(module)[_HOOK] = hook
            if module is not model:
                module.register_forward_pre_hook(hook, with_kwargs=True)
        elif vars(module)[_HOOK].axis != hook.axis:
            raise ParallelError(
                f"parallelize at {user_line()} finds a {type(module).__name__} that already shards "
                "its sequence, under another tp_size or cp_size. Start from a model that does not."
            )


def root_inputs(model: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The model's own pre-hooks would run before its inputs have become global values."""
    hook: ShardSequence | None = vars(model).get(_HOOK)
    return (hook and hook(model, args, dict(kwargs))) or (args, kwargs)


def report_if_unsharded(rank: Rank, model: nn.Module, cp_size: int) -> None:
    """At the end of a model's first call."""
    if rank.world > 1 and rank.step and rank.step.first and not rank.step.parts[_Seen].any:
        warnings.warn(
            f"The call at {user_line()} has sharded nothing by cp_size={cp_size}, so those ranks "
            f"repeat each other's work. No embedding, linear layer or block of this "
            f"{type(model).__name__} got a batch of sequences of {cp_size} tokens or more, shaped "
            "(batch, length) or (batch, length, width).",
            stacklevel=1,
        )
