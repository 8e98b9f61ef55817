"""What MindSpore keeps about a parameter beside its value, and optimizers copy to their state."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

# These are the parameter's own attributes under another path.
SHARED = (
    "name",
    "_spellings",
    "requires_grad",
    "layerwise_parallel",
    "parallel_optimizer",
    "parallel_optimizer_comm_recompute",
    "comm_fusion",
    "requires_aggr",
    "cache_enable",
    "cache_shape",
)


class Notes(dict[str, object]):
    """What a program has put on `param_info`, such as a list of the state. Copies start empty."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return Notes, ()


class DetachedInfo(SimpleNamespace):
    """A parameter's options as they were. Assigning it to a `param_info` gives them to another."""

    def clone(self) -> DetachedInfo:
        return DetachedInfo(**{name: getattr(self, name) for name in SHARED})


class ParamInfo:
    """A view of one parameter's options."""

    _parameter: Any

    def __init__(self, parameter: object) -> None:
        vars(self)["_parameter"] = parameter

    def __getattr__(self, name: str) -> Any:
        if name in SHARED:
            return getattr(self._parameter, name)
        known = {} if name == "_parameter" else vars(self._parameter).get("_notes", {})
        if name not in known:
            raise AttributeError(f"A parameter's param_info has no attribute {name!r}.")
        return known[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name in SHARED:
            setattr(self._parameter, name, value)
        else:
            vars(self._parameter).setdefault("_notes", Notes())[name] = value

    def clone(self) -> DetachedInfo:
        return DetachedInfo(**{name: getattr(self, name) for name in SHARED})
