"""Cells that wrap a network for training."""

from . import cell_wrapper, grad_reducer, loss_scale
from .cell_wrapper import *  # noqa: F403
from .grad_reducer import *  # noqa: F403
from .loss_scale import *  # noqa: F403

__all__ = []
__all__ += cell_wrapper.__all__
__all__ += grad_reducer.__all__
__all__ += loss_scale.__all__
