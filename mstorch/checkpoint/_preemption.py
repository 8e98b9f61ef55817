"""SIGTERM, noted when it comes and acted on between two steps."""

from __future__ import annotations

import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .._runtime.base import user_line
from .._runtime.comm import agree
from ._state import connected


class _Handler:
    """It also calls the handler that the program had, if there was one."""

    has_come = False
    is_polled = False  # whether the program asks `preempted`, and so ends by itself

    def __init__(self) -> None:
        self.before = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _Handler.has_come = True
        if callable(self.before):
            self.before(number, frame)


def _is_installed() -> bool:
    return isinstance(signal.getsignal(signal.SIGTERM), _Handler)


def _install() -> bool:
    """Returns whether it has. Python lets only the main thread do so."""
    if _is_installed() or threading.current_thread() is not threading.main_thread():
        return False
    _Handler()
    return True


def _uninstall() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, handler.before or signal.SIG_DFL)
    _Handler.has_come = _Handler.is_polled = False


os.register_at_fork(after_in_child=_uninstall)  # A pool of workers is ended with SIGTERM.


def has_had_sigterm() -> bool:
    return _Handler.has_come


@contextmanager
def deferring_sigterm() -> Iterator[None]:
    """SIGTERM does not end the process inside the block, but at its end unless it raises."""
    installed = _install()
    try:
        yield
    finally:
        restores = installed and not _Handler.is_polled
        is_due = restores and _Handler.has_come
        if restores:
            _uninstall()
    if is_due and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.raise_signal(signal.SIGTERM)


def preempted() -> bool:
    """Whether any rank has had SIGTERM. All ranks call it, and get the same answer.

    From the first call on, SIGTERM no longer ends the process: save, and end it yourself.
    """
    rank = connected()
    _install()
    _Handler.is_polled = _is_installed()
    if rank.mesh.is_process and not _Handler.is_polled:
        message = f"preempted() at {user_line()} cannot catch SIGTERM from this thread."
        warnings.warn(f"{message} Call it once on the main thread first.", stacklevel=2)
    return any(agree(rank.transport, "asks whether the job is preempted", _Handler.has_come))
