"""What a piece of code asks of the emulated device."""

import ctypes
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from .device import library


@dataclass
class Counts:
    """Each by the innermost line outside torch, and by kernel."""

    kernels: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)  # kernels that the host waits for


@contextmanager
def counting():
    counts = Counts()

    @ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_int)
    def note(name, launches, waits):
        frame = sys._getframe().f_back
        while frame and frame.f_globals.get("__name__", "").startswith(("torch", "emulator")):
            frame = frame.f_back
        key = f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "-", name.decode()
        counts.kernels[key] += launches
        counts.syncs.update([key] * waits)

    library.set_note(note)
    try:
        yield counts
    finally:
        library.set_note(None)
