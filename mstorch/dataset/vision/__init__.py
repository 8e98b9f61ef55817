"""Transforms for images."""

from . import c_transforms, py_transforms, transforms, utils
from .transforms import *  # noqa: F403
from .utils import *  # noqa: F403

__all__ = ["c_transforms", "py_transforms"]
__all__ += transforms.__all__
__all__ += utils.__all__
