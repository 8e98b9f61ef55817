"""`Primitive`: a function, its attributes and a strategy."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from .._runtime.base import user_line
from .._runtime.dispatch import Strategy, dispatch
from .._runtime.state import current
from .._sharding.named import Layout, as_counts

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Primitive", "constexpr", "prim_attr_register"]

Counts = tuple[tuple[int, ...], ...]
Entries = tuple[tuple[int, ...] | Layout, ...]  # a strategy as users write it

# Attributes that change layouts, and on which the ranks must therefore agree.
_FLAGS = ("forward_reduce_scatter", "data_parallel", "enable_nd_tp")
_SPLITS = ("manual_split", "manual_split_with_offset")


class Primitive:
    """An operator that can be given a strategy."""

    in_strategy: Any = None
    out_strategy: Counts | None = None
    _strategy: Strategy | None = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name or type(self).__name__
        self.attrs: dict[str, Any] = {}

    def shard(
        self, in_strategy: Entries | None = None, out_strategy: Entries | None = None
    ) -> Self:
        """Say how the operator's tensors are sharded, and return the primitive itself.

        The strategy holds in `semi_auto_parallel` and `auto_parallel` mode, and never changes the
        result.

        Args:
            in_strategy: For each tensor input, into how many blocks each dimension is split, or a
                `Layout`. The number of devices that it needs must divide the world's.
            out_strategy: The same for each output. By default it follows from the inputs'.

        Example:
            >>> import mstorch as ms
            >>> ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
            >>> def rank():
            ...     matmul = ms.ops.MatMul().shard(((4, 1), (1, 2)))
            ...     return matmul(ms.ops.ones((8, 3)), ms.ops.ones((3, 6))).sharding
            >>> print(ms.simulate(rank, 8)[0])
            [8/4, 6/2]
        """
        for what, counts in (("in_strategy", in_strategy), ("out_strategy", out_strategy)):
            if counts is not None and not _is_counts(counts):
                raise TypeError(
                    f"{self.name}.shard at {user_line()} cannot use {counts!r} as {what}.\n"
                    "A strategy is a tuple with a tuple of ints or a Layout for each tensor, as in "
                    "((4, 1), (1, 2)), or ((4, 1),) for one tensor."
                )
        if in_strategy is None and out_strategy is not None:
            raise ValueError(f"{self.name}.shard at {user_line()}: out_strategy needs in_strategy.")
        return self._shard(in_strategy, out_strategy)

    set_strategy = shard

    def _shard(self, counts: Any, out_counts: Any = None, line: str = "") -> Any:
        self.in_strategy, self.out_strategy, self._strategy = counts, out_counts, None
        if counts is not None:
            flags = [name for name in _FLAGS if self.attrs.get(name)]
            flags += [f"{name}={self.attrs[name]}" for name in _SPLITS if name in self.attrs]
            # If a net sets a strategy as it runs, the ranks compare it only in the first call.
            compared = current().step is not None
            counts = counts if callable(counts) else tuple(map(as_counts, counts))
            out_counts = out_counts and tuple(map(as_counts, out_counts))
            self._strategy = Strategy(
                self.name, counts, out_counts, frozenset(flags), line or user_line(), self, compared
            )
        return self

    def add_prim_attr(self, name: str, value: Any) -> Self:
        """Set an attribute, and return the primitive."""
        if name in ("in_strategy", "strategy"):
            return self.shard(value, self.out_strategy)
        if name == "out_strategy":
            return self.shard(self.in_strategy, value)
        self.attrs[name] = value
        setattr(self, name, value)
        if self._strategy:
            self._shard(self.in_strategy, self.out_strategy, self._strategy.line)
        return self

    def set_device(self, device_target: str) -> Self:
        """Accepted and without effect: an operator runs on its rank's device."""
        return self.add_prim_attr("primitive_target", device_target)

    def recompute(self, mode: bool = True) -> Self:
        """Accepted and without effect: only a Cell is recomputed."""
        return self

    def _run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        strategy = self._strategy
        if strategy and not (rank := current()).config.global_view:
            if (
                rank.world > 1
                and rank.config.mode == "stand_alone"
                and not callable(strategy.counts)
            ):
                warnings.warn(
                    f"The strategy set at {strategy.line} is ignored in stand_alone mode. "
                    "Call set_auto_parallel_context(parallel_mode='semi_auto_parallel').",
                    stacklevel=3,
                )
            strategy = None
        return dispatch(func, args, kwargs, strategy, self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"The primitive {self.name} at {user_line()} defines no computation.")

    def __repr__(self) -> str:
        strategy = f", in_strategy={self.in_strategy}" if self.in_strategy else ""
        return f"Prim[{self.name}{strategy}]"


def _is_counts(value: Any) -> bool:
    return isinstance(value, tuple) and all(
        entry.is_mapped
        if isinstance(entry, Layout)
        else isinstance(entry, tuple) and all(type(count) is int for count in entry)
        for entry in value
    )


def prim_attr_register(fn: Callable[..., None]) -> Callable[..., None]:
    """Decorates a primitive's `__init__`, whose arguments become its attributes."""

    @wraps(fn)
    def init(self: Primitive, *args: Any, **kwargs: Any) -> None:
        Primitive.__init__(self)
        given = inspect.signature(fn).bind(self, *args, **kwargs)
        given.apply_defaults()
        for name, value in list(given.arguments.items())[1:]:
            self.add_prim_attr(name, value)
        fn(self, *args, **kwargs)

    return init


def constexpr(
    fn: Any = None,
    get_instance: bool = True,
    name: str | None = None,
    reuse_result: bool = True,
    check: bool = True,
) -> Any:
    """Marks a function that MindSpore runs while it compiles. Here it simply runs."""

    def mark(function: Any) -> Any:
        return function if get_instance else lambda: function

    return mark if fn is None else mark(fn)


_primexpr = constexpr
