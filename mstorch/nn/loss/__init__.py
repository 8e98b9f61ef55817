"""Losses."""

from . import loss, margin
from .loss import *  # noqa: F403
from .margin import *  # noqa: F403

__all__ = []
__all__ += loss.__all__
__all__ += margin.__all__
