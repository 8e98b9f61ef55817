"""Training: `Model`, its callbacks and metrics, and checkpoint files."""

from .._missing import explain_missing
from . import amp, callback, loss_scale_manager, metrics, model, serialization
from .amp import build_train_network
from .callback import *  # noqa: F403
from .loss_scale_manager import *  # noqa: F403
from .metrics import *  # noqa: F403
from .model import *  # noqa: F403
from .serialization import *  # noqa: F403

__all__ = ["amp", "build_train_network"]
__all__ += callback.__all__
__all__ += loss_scale_manager.__all__
__all__ += metrics.__all__
__all__ += model.__all__
__all__ += serialization.__all__

explain_missing(__name__)
