"""What is known of a size that varies from call to call."""

from __future__ import annotations

from .._runtime.base import user_line

__all__ = ["Symbol"]


class Symbol:
    """A size `divisor * n + remainder` with `n >= 1`, for `Tensor(shape=...)`.

    It is at least `min`, and at most `max` if that is above `min`. With `unique`, all dimensions
    that have this Symbol are equally long.
    """

    def __init__(
        self, max: int = 0, min: int = 1, divisor: int = 1, remainder: int = 0, unique: bool = False
    ) -> None:
        if {type(n) for n in (max, min, divisor, remainder)} != {int} or type(unique) is not bool:
            raise TypeError(f"Symbol at {user_line()} takes ints, and a bool as unique.")
        self.max, self.min, self.unique = max, min, unique
        self.divisor, self.remainder = divisor, remainder
        if min < 1 or not 0 <= remainder < divisor or not self._admits(self._near(1)):
            raise ValueError(
                f"At {user_line()}, no size fits {self}. It needs min >= 1, "
                "0 <= remainder < divisor, and room for divisor + remainder."
            )

    def __repr__(self) -> str:
        return f"Symbol({', '.join(f'{name}={value}' for name, value in vars(self).items())})"

    def _admits(self, size: int) -> bool:
        in_range = self.min <= size and (size <= self.max or self.max <= self.min)
        return in_range and size >= self.divisor and size % self.divisor == self.remainder

    def _near(self, size: int) -> int:
        """The next size that fits from `size` on, or else the largest."""
        size = max(size, self.min, self.divisor)
        size += (self.remainder - size) % self.divisor
        is_over = self.min < self.max < size
        return self.max - (self.max - self.remainder) % self.divisor if is_over else size
