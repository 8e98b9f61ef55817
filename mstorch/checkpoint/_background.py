"""Saves that go on in a thread, and seeing to it that none fails unnoticed."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent import futures

from .._runtime.state import Rank


class BackgroundSave(futures.Future[None]):
    """A save that is being written. It cannot be cancelled, as other ranks count on it."""

    def __init__(self, rank: Rank, what: str) -> None:
        super().__init__()
        self.mesh, self.what = rank.mesh, what
        self.is_reported = False  # whether the program has been told how it ended
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_reported = super().exception(timeout), True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def has_failed_unseen(self) -> bool:
        return self.done() and not self.is_reported and super().exception() is not None

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(None)

        # Python waits for a thread that is no daemon, before it runs any exit handler.
        threading.Thread(target=run, name="mstorch save", daemon=False).start()


started: list[BackgroundSave] = []
os.register_at_fork(after_in_child=started.clear)  # The threads stay with the parent.


def wait_for_saves() -> None:
    futures.wait(list(started))


def is_saving() -> bool:
    return not all(save.done() for save in started)


def finish_saves(rank: Rank) -> None:
    """Wait, and raise the error of this rank's last save unless the program has seen it."""
    own = [save for save in started if save.mesh is rank.mesh]
    futures.wait(own)
    ended = {save for save in started if save.done() and not save.has_failed_unseen()}
    started[:] = [save for save in started if save not in ended and save not in own]
    for save in filter(BackgroundSave.has_failed_unseen, own):
        save.result()


@atexit.register
def _fail_if_a_save_has() -> None:
    """A job whose last checkpoint is missing must not look as if it had succeeded."""
    failed = [save for save in started if save.has_failed_unseen()]
    for save in failed:
        print(f"{save.what} failed in the background: {save.exception()}", file=sys.stderr)
    if failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exit handler has no other way to change the status.
