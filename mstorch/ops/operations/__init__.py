"""The primitives: operators that take a strategy."""

from . import array_ops, comm_ops, math_ops, nn_ops
from .array_ops import *  # noqa: F403
from .comm_ops import *  # noqa: F403
from .math_ops import *  # noqa: F403
from .nn_ops import *  # noqa: F403

__all__ = []
__all__ += array_ops.__all__
__all__ += comm_ops.__all__
__all__ += math_ops.__all__
__all__ += nn_ops.__all__
