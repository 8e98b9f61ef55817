"""The cores on which gloo's threads run, and how the kernel schedules them."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch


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


class Cores(NamedTuple):
    """What a rank may use."""

    host: str
    numbers: frozenset[int]
    threads: int

    @staticmethod
    def own() -> "Cores":
        numbers = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        return Cores(socket.gethostname(), frozenset(numbers), torch.get_num_threads())


def are_crowded(ranks: Sequence[Cores]) -> bool:
    cores = frozenset[int]().union(*(rank.numbers for rank in ranks))
    is_one_host = len({rank.host for rank in ranks}) == 1
    return is_one_host and len(cores) <= sum(rank.threads for rank in ranks)
