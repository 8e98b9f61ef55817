"""Losses."""

from . import loss
from .loss import *  # noqa: F403

__all__ = []
__all__ += loss.__all__
