"""The errors that users see."""

from collections.abc import Iterable


class ParallelError(RuntimeError, ValueError):
    """The ranks, their inputs or the context do not fit together."""


class StrategyError(ParallelError):
    """A strategy has no meaning for its operator, or the ranks disagree on it."""


class ShapeError(RuntimeError, ValueError):
    """The shapes of an operator's inputs do not fit, on any number of devices."""


class IndexRangeError(IndexError, RuntimeError, ValueError):
    """An index lies outside its table, its `manual_split` block or the classes."""


def listing(items: Iterable[object]) -> str:
    """'a, b and c'."""
    words = [str(item) for item in items]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
