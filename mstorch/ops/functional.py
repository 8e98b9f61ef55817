"""The operators as functions. They take no strategy, and keep their inputs' layouts if they can."""

import builtins
from functools import partial
from typing import TYPE_CHECKING, Any

from ._maps import HyperMap
from .composite import grad, value_and_grad
from .function import (
    array_func,
    index_func,
    loss_func,
    math_func,
    nn_func,
    random_func,
    reduce_func,
)
from .function.array_func import *  # noqa: F403
from .function.index_func import *  # noqa: F403
from .function.loss_func import *  # noqa: F403
from .function.math_func import *  # noqa: F403
from .function.nn_func import *  # noqa: F403
from .function.random_func import *  # noqa: F403
from .function.reduce_func import *  # noqa: F403

hyper_map, tuple_len, make_range = HyperMap(), len, builtins.range

__all__ = ["grad", "hyper_map", "make_range", "partial", "tuple_len", "value_and_grad"]
__all__ += array_func.__all__
__all__ += index_func.__all__
__all__ += loss_func.__all__
__all__ += math_func.__all__
__all__ += nn_func.__all__
__all__ += random_func.__all__
__all__ += reduce_func.__all__

if TYPE_CHECKING:  # It cannot read an `__all__` that `defined_in` computes.

    def __getattr__(name: str) -> Any: ...
