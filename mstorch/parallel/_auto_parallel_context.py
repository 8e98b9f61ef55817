"""MindSpore's private object for the parallel context, which real programs use."""

from collections.abc import Callable, Sequence
from functools import partial

from .._missing import describe
from .._runtime.state import current
from ..context import _PARALLEL, get_auto_parallel_context, set_auto_parallel_context


class _AutoParallelContext:
    """`get_X()` and `set_X(value)` for each option X."""

    def __getattr__(self, name: str) -> Callable[..., object]:
        verb, _, option = name.partition("_")
        if verb not in ("get", "set") or option not in _PARALLEL:
            raise AttributeError(describe(f"auto_parallel_context().{name}"))
        if verb == "get":
            return partial(get_auto_parallel_context, option)
        return lambda value: set_auto_parallel_context(**{option: value})

    def get_device_num_is_set(self) -> bool:
        return current().config.device_num is not None

    def set_all_reduce_fusion_split_indices(self, indices: Sequence[int], group: str = "") -> None:
        """MindSpore keeps a list for each group, and here all groups share the latest."""
        set_auto_parallel_context(all_reduce_fusion_config=list(indices))


auto_parallel_context = _AutoParallelContext
