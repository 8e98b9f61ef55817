"""Cells: layers, losses, optimizers and training wrappers."""

from . import activation, basic, cell, containers, embedding, loss, optim, wrap
from .activation import *  # noqa: F403
from .basic import *  # noqa: F403
from .cell import *  # noqa: F403
from .containers import *  # noqa: F403
from .embedding import *  # noqa: F403
from .loss import *  # noqa: F403
from .optim import *  # noqa: F403
from .wrap import *  # noqa: F403

__all__ = []
__all__ += activation.__all__
__all__ += basic.__all__
__all__ += cell.__all__
__all__ += containers.__all__
__all__ += embedding.__all__
__all__ += loss.__all__
__all__ += optim.__all__
__all__ += wrap.__all__
