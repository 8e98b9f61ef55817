"""A trace of the operators and kernels that a rank runs."""

from __future__ import annotations

import os
import warnings
from enum import Enum
from pathlib import Path

import torch

from .._runtime.base import listing, user_line
from .._runtime.state import current, position

__all__ = ["Profiler", "ProfilerLevel"]


class ProfilerLevel(Enum):
    """How much Ascend's profiler collects. torch's has one level."""

    Level0, Level1, Level2 = "Level0", "Level1", "Level2"


class Profiler:
    """Records from its creation, or from `start`, until `stop` or `analyse`.

    Each recording is a file `output_path/profiler/rank_R_N.json`, in Chrome's trace format.
    """

    def __init__(
        self,
        output_path: str | os.PathLike[str] = "./data",
        start_profile: bool = True,
        profile_memory: bool = False,
        with_stack: bool = False,
        **others: object,
    ) -> None:
        if asked := [name for name, value in others.items() if value]:
            message = f"Profiler at {user_line()} records what torch's does, and ignores"
            warnings.warn(f"{message} {listing(asked)}.", stacklevel=2)
        self._folder, self._written = Path(output_path, "profiler").resolve(), 0
        self._memory, self._stack = profile_memory, with_stack
        self._running: torch.profiler.profile | None = None
        if start_profile:
            self.start()

    def start(self) -> None:
        """Begin a recording, unless one is running."""
        if self._running is None:
            running = torch.profiler.profile(profile_memory=self._memory, with_stack=self._stack)
            running.start()
            self._running = running

    def stop(self) -> None:
        """End the running recording, if there is one, and write it."""
        running, self._running = self._running, None
        if running is not None:
            running.stop()
            self._folder.mkdir(parents=True, exist_ok=True)
            name = f"rank_{position(current())[0]}_{self._written}.json"
            running.export_chrome_trace(str(self._folder / name))
            self._written += 1

    def analyse(self) -> None:
        """The same as `stop`: a trace needs no further work."""
        self.stop()
