"""Cells: layers, losses, optimizers and training wrappers."""

from . import cell, layer, loss, optim, wrap
from .cell import *  # noqa: F403
from .layer import *  # noqa: F403
from .loss import *  # noqa: F403
from .optim import *  # noqa: F403
from .wrap import *  # noqa: F403

__all__ = []
__all__ += cell.__all__
__all__ += layer.__all__
__all__ += loss.__all__
__all__ += optim.__all__
__all__ += wrap.__all__
