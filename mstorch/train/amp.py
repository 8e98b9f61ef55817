"""The path of mixed precision in MindSpore 1.x."""

from .. import amp
from ..amp import *  # noqa: F403

__all__ = []
__all__ += amp.__all__
