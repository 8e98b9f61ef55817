"""What `module.weight` means while a model computes: the weight in the form in which it is used.

Everywhere else it is the parameter itself, which optimizers and checkpoints hold. A module looks
its tensors up in two dicts, so these are replaced, and nothing has to be swapped in and out.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._runtime.base import Function
from .._runtime.base.torch_private import (
    dispatch_is_off,
    in_backward,
    module_tables,
    never_compile,
    replace_tables,
)
from ._styles import has_forward

if TYPE_CHECKING:
    from ._forward import Forward


class Running(threading.local):
    """Whether this thread is inside a model's forward. A copy of the model is not."""

    depth = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Running, ()

    @contextmanager
    def inside(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def computes(self) -> bool:
        """A checkpoint may run any function in backward. Unlike a hook, it records a graph."""
        is_inside = self.depth or (in_backward() and torch.is_grad_enabled())
        return bool(is_inside) and not dispatch_is_off()


class InUse(dict[str, "Tensor | None"]):
    """A module's parameters, or its buffers."""

    owner: Forward | None = None  # An unpickled dict has its items before its attributes.
    module: nn.Module
    are_weights: bool

    def __getitem__(self, name: str) -> Tensor | None:
        tensor = super().__getitem__(name)
        if tensor is None or not (self.owner and self.owner.running.computes()):
            return tensor
        return self.owner.in_use(tensor, self.module, self.are_weights)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        """Models ask their first parameter for their type and device."""
        if self.owner and self.owner.running.computes():
            return ((name, self[name]) for name in list(self))
        return super().items()


class Entry:
    """Replaces a submodule's `forward`, so that calling it alone is like calling the model."""

    compiles_as_wanted = True

    def __init__(self, owner: Forward, module: nn.Module, forward: Function) -> None:
        self.owner, self.module, self.__wrapped__ = owner, module, forward
        self.was_alone = False  # whether its latest call was, which a checkpoint then repeats

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, is_outside = self.owner, not self.owner.running.depth
        if not in_backward():
            self.was_alone = is_outside
        run = owner.enter if is_outside and self.was_alone else owner.compute
        return run(self.module, self.__wrapped__, args, kwargs)


never_compile(Entry.__call__, InUse.__getitem__)


def install_tables(owner: Forward) -> None:
    for module in owner.module.modules():
        tables = [t if isinstance(t, InUse) else InUse(t) for t in module_tables(module)[:2]]
        for table, are_weights in zip(tables, (True, False)):
            table.owner, table.module, table.are_weights = owner, module, are_weights
        replace_tables(module, *tables)


def install_entries(owner: Forward) -> None:
    for module in owner.module.modules():
        has_weights = next(module.parameters(), None) is not None
        if module is owner.module or not (has_weights and has_forward(module)):
            continue
        if isinstance(forward := module.forward, Entry):
            forward.owner = owner
        else:
            vars(module)["forward"] = Entry(owner, module, forward)
