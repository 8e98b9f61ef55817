"""The seed of initializers and dropout."""

from __future__ import annotations

import numpy as np
import torch

from .._runtime.base import user_line
from .._runtime.state import current

__all__ = ["get_seed", "manual_seed", "set_seed"]


def set_seed(seed: int) -> None:
    """Seed torch's generators, which seed every random operator, and NumPy's global one."""
    if isinstance(seed, bool) or not isinstance(seed, (int, np.integer)):
        raise TypeError(f"set_seed at {user_line()} takes an int, not {seed!r}.")
    if seed < 0:
        raise ValueError(f"set_seed at {user_line()} takes no negative seed: {seed}.")
    current().context.settings["seed"] = int(seed)
    current().context.streams.clear()
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)


def manual_seed(seed: int) -> torch.Generator:
    """Seed the random operators but not NumPy, and return torch's default generator."""
    return torch.manual_seed(seed)


def get_seed() -> int | None:
    """The seed last given to `set_seed`, or None."""
    return current().context.settings.get("seed")


def _get_graph_seed(op_seed: int | None, kernel_name: str) -> tuple[int, int]:
    """The two seeds for a random primitive. With (0, 0) it draws from the global generator."""
    return (get_seed() or 0, op_seed) if op_seed else (0, 0)
