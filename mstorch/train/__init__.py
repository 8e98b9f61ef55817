"""Training: `Model`, its callbacks and metrics, and checkpoint files."""

from . import model
from .model import *  # noqa: F403

__all__ = []
__all__ += model.__all__
