"""The operators as functions. They take no strategy, and keep their inputs' layouts if they can."""

from . import function
from .composite import grad, value_and_grad
from .function import *  # noqa: F403

__all__ = ["grad", "value_and_grad"]
__all__ += function.__all__
