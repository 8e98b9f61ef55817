"""Starting communication, and asking about ranks and groups."""

from . import management
from .management import *  # noqa: F403

__all__ = []
__all__ += management.__all__
