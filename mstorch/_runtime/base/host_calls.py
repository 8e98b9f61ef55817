"""Functions that a replay calls again, since their work is not a fixed list of kernels."""

from collections.abc import Callable
from enum import Enum
from types import CodeType
from typing import TypeVar

from .pytree import Function

F = TypeVar("F", bound=Function)


class Effect(Enum):
    NOTHING = "a replay leaves it out, with all that it does"
    PEEKS = "it looks at the generators, and is left out unless its result is used"
    READS = "it changes no tensor, and may run twice"
    DRAWS = "it may write its arguments, and move the generator"
    LASTS = "it changes something that cannot be taken back"
    KEEPS = "likewise, and it may hold on to its arguments"
    REFUSES = "a step that calls it cannot be captured; its docstring says why"


# A recording finds them by their code, so they cost nothing where nothing is recorded.
HOST_CALLS: dict[CodeType, tuple[Function, Effect]] = {}


def host_call(effect: Effect) -> Callable[[F], F]:
    """Its results may be tensors, tokens and objects. Any other must be the same every time."""

    def register(function: F) -> F:
        HOST_CALLS[function.__code__] = function, effect
        return function

    return register
