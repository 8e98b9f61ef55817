"""Cells: layers, losses, optimizers and training wrappers."""

from typing import TYPE_CHECKING, Any

from .._missing import explain_missing
from . import cell, dynamic_lr, layer, learning_rate_schedule, loss, metrics, optim, utils, wrap
from .cell import *  # noqa: F403
from .dynamic_lr import *  # noqa: F403
from .layer import *  # noqa: F403
from .learning_rate_schedule import *  # noqa: F403
from .loss import *  # noqa: F403
from .metrics import *  # noqa: F403
from .optim import *  # noqa: F403
from .wrap import *  # noqa: F403

__all__ = ["utils"]
__all__ += cell.__all__
__all__ += dynamic_lr.__all__
__all__ += layer.__all__
__all__ += learning_rate_schedule.__all__
__all__ += loss.__all__
__all__ += metrics.__all__
__all__ += optim.__all__
__all__ += wrap.__all__

explain_missing(__name__)

if TYPE_CHECKING:  # It cannot read an `__all__` that `defined_in` computes.

    def __getattr__(name: str) -> Any: ...
