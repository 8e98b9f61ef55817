"""The path of these transforms in MindSpore 1.x."""

from . import transforms
from .transforms import *  # noqa: F403

__all__ = []
__all__ += transforms.__all__
