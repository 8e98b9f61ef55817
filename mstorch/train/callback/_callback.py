"""The names that real programs import from this private module of MindSpore's."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partialmethod

from ._base import Callback, CallbackList, RunContext
from ._base import _InternalCallbackParam as InternalCallbackParam

__all__ = ["Callback", "CallbackManager", "InternalCallbackParam", "RunContext", "set_cur_net"]


def set_cur_net(net: object) -> None:
    """MindSpore copies this net's weights from the device before a save. Here a save does that."""


class CallbackManager(Callback):
    """One callback that passes each event on to several."""

    def __init__(self, callbacks: Callback | list[Callback] | None) -> None:
        self._callbacks, self._stack = CallbackList(callbacks).callbacks, ExitStack()

    def __enter__(self) -> CallbackManager:
        for callback in self._callbacks:
            self._stack.enter_context(callback)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.__exit__(*error or [None] * 3)

    def _pass_on(self, event: str, run_context: RunContext) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(run_context)


for _event, _method in vars(Callback).items():
    if callable(_method) and not _event.startswith("_"):
        setattr(CallbackManager, _event, partialmethod(CallbackManager._pass_on, _event))
