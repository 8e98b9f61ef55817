"""How the kernel schedules gloo's threads."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start inside do not take a core from a running thread when they wake.

    gloo's socket thread spins on a lock that the sender holds. If it displaces that sender, as it
    does where all cores are busy, a small message waits for the rest of a time slice.
    """
    with ExitStack() as restore:
        with suppress(OSError):  # A sandbox may refuse these calls.
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
