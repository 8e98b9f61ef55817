"""A model cut down to one block of each kind, so that tracing it takes no longer for its depth."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from typing import Any, Protocol

from torch import Tensor, nn

from .._runtime.base import Args, Kwargs, tensors_in
from ..parallel import _stage_marks


class Listener(Protocol):
    def begin(self, block: str | None, first_input: Tensor | None = None) -> None: ...

    def repeat(self, block: str, like: str) -> None: ...


class _StandIn(nn.Module):
    """It has no weights, and returns what the block before it did."""

    def __init__(self, like: nn.Module) -> None:
        super().__init__()
        self.like, self.latest = (like,), list[object]()

    def __getattr__(self, name: str) -> Any:
        """A model may ask its blocks which mask they want."""
        if name.startswith("_") or "like" not in vars(self):
            raise AttributeError(name)
        return getattr(self.like[0], name)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.latest[0]


def _kind(block: nn.Module) -> object:
    """Blocks of one class may differ in their weights, or in a setting such as a window."""
    settings = tuple(
        (type(module), key, value)
        for module in block.modules()
        for key, value in vars(module).items()
        if value is None or isinstance(value, (str, bool))
    )
    return settings, tuple((name, weight.shape) for name, weight in block.named_parameters())


class Skeleton:
    """Blocks go by their names in the full model."""

    def __init__(self, model: Any) -> None:
        self.full, names = model, {module: name for name, module in model.named_modules()}
        self.blocks = [names[block] for block in _stage_marks.repeated_blocks(model)]
        self.likes: dict[str, str] = {}  # for each block that is left out, the one that is traced
        kept: dict[object, str] = {}
        for before, name in zip(["", *self.blocks], self.blocks):
            if _list_of(before) != _list_of(name):
                kept = {}  # A first block's input comes from elsewhere, so it stands for no other.
            elif (like := kept.setdefault(_kind(model.get_submodule(name)), name)) != name:
                self.likes[name] = like
        left_out = {id(model.get_submodule(name)): nn.Identity() for name in self.likes}
        self.reduced = deepcopy(model, left_out)
        for name, like in self.likes.items():
            self.reduced.set_submodule(name, _StandIn(self.reduced.get_submodule(like)))
        self.stages: Callable[[int], tuple[dict[str, int], list[Counter[str]]]] = cache(
            self._stages
        )

    def _stages(self, count: int) -> tuple[dict[str, int], list[Counter[str]]]:
        """Each block's stage, and for each stage how often it stores a weight like a traced one."""
        marks = _stage_marks.balanced_marks(self.full, count, False) if count > 1 else {}
        homes, stored = _stage_marks.homes(self.full, marks), [Counter[str]() for _ in range(count)]
        traced = {
            f"{block}.{name}": f"{like}.{name}"
            for block, like in self.likes.items()
            for name, _ in self.full.get_submodule(block).named_parameters()
        }
        for name, weight in self.full.named_parameters():
            stored[homes[id(weight)][1]][traced.get(name, name)] += 1
        return {name: marks.get(self.full.get_submodule(name), 0) for name in self.blocks}, stored

    def copy(self, listener: Listener) -> Any:
        """A reduced model that tells the listener which block it is in."""
        model, latest = deepcopy(self.reduced), list[object]()

        def enter(name: str, _: nn.Module, args: Args, kwargs: Kwargs) -> None:
            if name in self.likes:
                listener.repeat(name, self.likes[name])
            else:
                latest.clear()
                listener.begin(name, next(iter(tensors_in((args, kwargs))), None))

        def leave(is_last: bool, _: nn.Module, args: Args, result: object) -> None:
            latest[:] = [] if is_last else [result]
            if is_last:
                listener.begin(None)

        for name, after in zip(self.blocks, [*self.blocks[1:], ""]):
            block = model.get_submodule(name)
            if isinstance(block, _StandIn):
                block.latest = latest
            block.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            block.register_forward_hook(partial(leave, _list_of(name) != _list_of(after)))
        return model


def _list_of(block: str) -> str | None:
    return block.rpartition(".")[0] if block else None
