"""Options of the search for strategies, and the machine that it plans for."""

from __future__ import annotations

import os
from typing import Any

from .._planning.machines import MACHINES, SEARCH_FIGURES, machine_named, machine_of
from .._runtime.base import user_line
from .._runtime.state import current
from ..context import _OFF, _between, _checked, _known, _one_of, _Option

__all__ = [
    "get_algo_parameters",
    "get_cost_model_context",
    "reset_algo_parameters",
    "reset_cost_model_context",
    "set_algo_parameters",
    "set_cost_model_context",
]


def _number(default: float) -> _Option:
    return _Option(default, (int, float), "0 or more", lambda value: value >= 0)


_POSITIVE = _Option(None, (int, float), "more than 0", lambda value: 0 < value < float("inf"))

_ALGORITHM = {
    "fully_use_devices": _OFF,
    "elementwise_op_strategy_follow": _OFF,
    "enable_algo_approxi": _OFF,
    "algo_approxi_epsilon": _Option(0.1, float, "above 0 and at most 1", lambda e: 0 < e <= 1),
    "tensor_slice_align_enable": _OFF,
    "tensor_slice_align_size": _between(16, 1, 1024),
}

_COST_MODEL = {
    "device_memory_capacity": _POSITIVE,
    "machine": _Option(None, str, f"one of {tuple(MACHINES)}, or a file", bool),
    **dict.fromkeys(SEARCH_FIGURES, _POSITIVE),
    # MindSpore's own coefficients, which have no effect.
    "costmodel_alpha": _number(1.0),
    "costmodel_beta": _number(400.0),
    "costmodel_gamma": _number(0.001),
    "costmodel_communi_threshold": _number(2048.0),
    "costmodel_communi_const": _number(3072.0),
    "costmodel_communi_bias": _number(1024.0),
    "run_phase": _one_of(0, 1),
    "costmodel_allreduce_fusion_algorithm": _one_of(0, 1, 2),
    "costmodel_allreduce_fusion_times": _number(0),
    "costmodel_allreduce_fusion_tail_percent": _number(0.1),
    "costmodel_allreduce_fusion_tail_time": _number(0.1),
    "costmodel_allreduce_fusion_allreduce_inherent_time": _number(0.1),
    "costmodel_allreduce_fusion_allreduce_bandwidth": _number(0.1),
    "costmodel_allreduce_fusion_computation_time_parameter": _number(0.1),
}


def _given() -> dict[str, Any]:
    return current().context.settings.get("cost_model", {})


def _set(caller: str, table: dict[str, _Option], options: dict[str, Any]) -> None:
    current().context.settings["cost_model"] = {**_given(), **_checked(caller, table, options)}


def _reset(table: dict[str, _Option]) -> None:
    current().context.settings["cost_model"] = {k: v for k, v in _given().items() if k not in table}


def set_algo_parameters(**kwargs: Any) -> None:
    """With `fully_use_devices`, the search replicates no operator that it can shard."""
    _set("set_algo_parameters", _ALGORITHM, kwargs)


def get_algo_parameters(attr_key: str) -> Any:
    """The value of an option of `set_algo_parameters`, or its default."""
    key = _known("get_algo_parameters", _ALGORITHM, attr_key)
    return _given().get(key, _ALGORITHM[key].default)


def reset_algo_parameters() -> None:
    """Restore the defaults of `set_algo_parameters`."""
    _reset(_ALGORITHM)


def set_cost_model_context(**kwargs: Any) -> None:
    """Say what the search plans for: `device_memory_capacity`, in bytes, and the `machine`.

    A machine is the path of a file from `mstorch.calibrate`, or "cpu" or "gpu" for nominal figures.
    These can be replaced one by one: `flops`, `half_flops`, `memory_bandwidth`, `bandwidth` and
    `network_bandwidth` (a second), `ranks_per_host`, and `latency` (in seconds).
    """
    if isinstance(name := kwargs.get("machine"), (str, os.PathLike)) and name not in MACHINES:
        try:
            machine_named(name)
        except ValueError as error:
            raise ValueError(f"set_cost_model_context at {user_line()}: {error}") from None
        kwargs["machine"] = os.path.abspath(name)
    _set("set_cost_model_context", _COST_MODEL, kwargs)


def get_cost_model_context(attr_key: str) -> Any:
    """The value of an option of `set_cost_model_context`, or the machine's own figure."""
    key = _known("get_cost_model_context", _COST_MODEL, attr_key)
    figures = vars(machine_of(current().context.settings))
    return _given().get(key, figures.get(key, _COST_MODEL[key].default))


def reset_cost_model_context() -> None:
    """Restore the defaults of `set_cost_model_context`."""
    _reset(_COST_MODEL)
