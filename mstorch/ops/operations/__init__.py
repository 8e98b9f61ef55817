"""The primitives: operators that take a strategy."""

from typing import TYPE_CHECKING, Any

from . import (
    array_ops,
    comm_ops,
    conv_ops,
    image_ops,
    index_ops,
    loss_ops,
    math_ops,
    nn_ops,
    norm_ops,
    optimizer_ops,
    random_ops,
    reduce_ops,
    scatter_ops,
)
from .array_ops import *  # noqa: F403
from .comm_ops import *  # noqa: F403
from .conv_ops import *  # noqa: F403
from .image_ops import *  # noqa: F403
from .index_ops import *  # noqa: F403
from .loss_ops import *  # noqa: F403
from .math_ops import *  # noqa: F403
from .nn_ops import *  # noqa: F403
from .norm_ops import *  # noqa: F403
from .optimizer_ops import *  # noqa: F403
from .random_ops import *  # noqa: F403
from .reduce_ops import *  # noqa: F403
from .scatter_ops import *  # noqa: F403

__all__ = []
__all__ += array_ops.__all__
__all__ += comm_ops.__all__
__all__ += conv_ops.__all__
__all__ += image_ops.__all__
__all__ += index_ops.__all__
__all__ += loss_ops.__all__
__all__ += math_ops.__all__
__all__ += nn_ops.__all__
__all__ += norm_ops.__all__
__all__ += optimizer_ops.__all__
__all__ += random_ops.__all__
__all__ += reduce_ops.__all__
__all__ += scatter_ops.__all__

if TYPE_CHECKING:  # It cannot read an `__all__` that `defined_in` computes.

    def __getattr__(name: str) -> Any: ...
