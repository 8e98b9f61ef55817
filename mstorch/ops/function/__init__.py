"""The operators as functions, by family."""

from . import array_func, index_func, loss_func, math_func, nn_func, random_func, reduce_func
from .array_func import *  # noqa: F403
from .index_func import *  # noqa: F403
from .loss_func import *  # noqa: F403
from .math_func import *  # noqa: F403
from .nn_func import *  # noqa: F403
from .random_func import *  # noqa: F403
from .reduce_func import *  # noqa: F403

__all__ = []
__all__ += array_func.__all__
__all__ += index_func.__all__
__all__ += loss_func.__all__
__all__ += math_func.__all__
__all__ += nn_func.__all__
__all__ += random_func.__all__
__all__ += reduce_func.__all__
