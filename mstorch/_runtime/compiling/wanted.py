"""A compiled call that has yet to reach its modules: they start a step, gather or find a stage."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.nn import Module

from ..base import Function

Wrap = Callable[[Module, Function], Function]


class _Wanted(threading.local):
    wrap: Wrap | None = None


wanted = _Wanted()


@contextmanager
def wanting(wrap: Wrap | None) -> Iterator[None]:
    before, wanted.wrap = wanted.wrap, wrap
    try:
        yield
    finally:
        wanted.wrap = before


def as_wanted(module: Module, forward: Function) -> Function:
    """What to call in place of a module's forward, once all is ready for that."""
    return wanted.wrap(module, forward) if wanted.wrap else forward
