"""Loading pickles that name what a release had, and what has since moved or been renamed.

A pickle names classes and functions by their defining module, however private that is, and
attributes by their names. Whoever moves or renames one that users' objects hold adds it here.
Nothing is imported until a pickle asks for it, so the launcher still loads no torch.
"""

from __future__ import annotations

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_ERRORS = ("IndexRangeError", "ParallelError", "ShapeError", "StrategyError")

# For each module that a release had and that is gone, where its names are now.
MOVED: dict[str, dict[str, str]] = {
    "mstorch._rules.layers": {"bias_add": "mstorch._rules.pointwise.layers:bias_add"},
    "mstorch._runtime.buckets": {"Store": "mstorch._runtime.data_parallel:BucketStore"},
    "mstorch._runtime.errors": {name: f"mstorch._runtime.base:{name}" for name in _ERRORS},
    "mstorch._runtime.fetcher": {"Order": "builtins:object"},  # `rebuild_tensor` drops it
    "mstorch._runtime.guide": {"interned": "mstorch._runtime.dispatch:interned"},
    "mstorch._runtime.rows": {"Rows": "mstorch._runtime.redistribute:SparseGrad"},
    "mstorch._runtime.rule": {"Strategy": "mstorch._runtime.dispatch:Strategy"},
    "mstorch._runtime.simulation": {"simulate": "mstorch:simulate"},
    "mstorch.common._whole": {
        "Whole": "mstorch.common._global:GlobalTensor",
        "_Size": "mstorch.common._global:_Size",
        "_rebuild": "mstorch._released:rebuild_tensor",
    },
}
# The keys that `rename` replaces: a field of a plan's `Op`, and state of a parallelized module.
_RENAMED = {
    "turn": "key",
    "whole_by_default": "full_batch_by_default",
    "cuts_batch": "shards_batch",
}
# A tensor's flags, and the `Role` that each has become. The first one that is set decides.
_ROLES = {
    "_on_host": "HOST_COUNTER",
    "_is_state": "OPTIMIZER_STATE",
    "_saves_plain": "EXPORTED",
    "_unused": "UNUSED_GRADIENT",
    "_follows": "LIKE_PARAMETER",
}
_CACHES = ("_order", "_choices")  # a tensor's; the next step fills them again


def rename(stored: dict[str, Any]) -> dict[str, Any]:
    """Give a dict today's keys. It is changed in place, since other objects may share it."""
    for old in _RENAMED.keys() & stored.keys():
        stored[_RENAMED[old]] = stored.pop(old)
    return stored


def rebuild_tensor(
    kind: type, shard: object, requires_grad: bool, attributes: dict[str, Any], owner: int | None
) -> object:
    """Unpickle a tensor whose `TensorState` was stored as separate attributes."""
    engine, stored = resolve_name("mstorch._runtime.tensor"), attributes.get
    role = next((role for flag, role in _ROLES.items() if stored(flag)), "ORDINARY")
    state = engine.TensorState(engine.Role[role], stored("_agreed", False), stored("_token"))
    gone = {*_ROLES, *_CACHES, "_agreed", "_token"}
    kept = {name: value for name, value in attributes.items() if name not in gone}
    rebuild = resolve_name("mstorch.common._pickling:rebuild")
    return rebuild(kind, shard, requires_grad, kept | {"_state": state}, owner)


class _Gone(ModuleType):
    """Stands in `sys.modules` for a module of `MOVED`, which is where pickle looks for it."""

    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(MOVED[self.__name__][name])


sys.modules.update({name: _Gone(name) for name in MOVED})
