"""The context: the parallel mode, the devices and the data set's layout.

It is read when a net is called or compiled, not when it is built.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, NamedTuple

import torch

from ._missing import NotOffered
from ._runtime.base import user_line
from ._runtime.pipeline import SCHEDULES
from ._runtime.state import GLOBAL_VIEW_MODES, LOCAL_VIEW_MODES, current, devices, position
from ._sharding.named import Layout

__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "ParallelMode",
    "get_auto_parallel_context",
    "get_context",
    "reset_auto_parallel_context",
    "set_auto_parallel_context",
    "set_context",
    "set_deterministic",
    "set_device",
    "set_ps_context",
]

GRAPH_MODE, PYNATIVE_MODE = 0, 1


class ParallelMode:
    """The values of the option `parallel_mode`."""

    STAND_ALONE = "stand_alone"
    DATA_PARALLEL, HYBRID_PARALLEL = LOCAL_VIEW_MODES
    SEMI_AUTO_PARALLEL, AUTO_PARALLEL = GLOBAL_VIEW_MODES
    MODE_LIST = (STAND_ALONE, *LOCAL_VIEW_MODES, *GLOBAL_VIEW_MODES)


class _Option(NamedTuple):
    default: Any
    kinds: type | tuple[type, ...]
    expected: str = ""
    accepts: Callable[[Any], bool] = lambda _: True


def _one_of(*values: Any) -> _Option:
    return _Option(values[0], type(values[0]), f"one of {values}", lambda value: value in values)


def _between(default: int, low: int, high: int) -> _Option:
    return _Option(default, int, f"from {low} to {high}", lambda value: low <= value <= high)


def _is_dataset_strategy(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("data_parallel", "full_batch")
    return all(
        e.is_mapped if isinstance(e, Layout) else type(e) is tuple and all(map(_is_count, e))
        for e in value
    )


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_fusion(value: dict[str, Any]) -> bool:
    kinds = {key: settings for key, settings in value.items() if key != "openstate"}
    known = set(kinds) <= {"allreduce", "allgather", "reducescatter"}
    return known and all(map(_is_bucket_setting, kinds.values()))


def _is_bucket_setting(settings: Any) -> bool:
    if not isinstance(settings, dict) or settings.get("mode") not in ("auto", "size", "index"):
        return False
    config = settings.get("config")
    if settings["mode"] == "size":
        return isinstance(config, (int, float)) and config >= 0
    return settings["mode"] == "auto" or _is_index_list(config)


def _is_optimizer_config(value: dict[str, Any]) -> bool:
    checks: dict[str, Callable[[Any], bool]] = {
        "gradient_accumulation_shard": lambda v: isinstance(v, bool),
        "parallel_optimizer_threshold": lambda v: type(v) is int and v >= 0,
        "optimizer_weight_shard_size": lambda v: v == -1 or _is_count(v),
        "optimizer_level": lambda v: v in ("level1", "level2", "level3"),
    }
    return all(key in checks and checks[key](item) for key, item in value.items())


def _is_pipeline_config(value: dict[str, Any]) -> bool:
    known = {"pipeline_interleave": (False, True), "pipeline_scheduler": SCHEDULES}
    return all(item in known.get(key, ()) for key, item in value.items())


def _is_strategy_files(value: dict[str, Any]) -> bool:
    kinds: dict[str, Any] = dict.fromkeys(("save_file", "load_file"), (str, PathLike))
    kinds["only_trainable_params"] = bool
    return all(isinstance(item, kinds.get(key, ())) for key, item in value.items())


def _is_index_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(type(n) is int and n >= 0 for n in value)


_ON, _OFF, _TEXT = _Option(True, bool), _Option(False, bool), _Option("", str)

_PARALLEL = {
    "device_num": _between(1, 1, 4096),
    "global_rank": _between(0, 0, 4095),
    "parallel_mode": _one_of(*ParallelMode.MODE_LIST),
    "gradients_mean": _OFF,
    "loss_repeated_mean": _ON,
    "gradient_fp32_sync": _ON,
    "full_batch": _OFF,
    "dataset_strategy": _Option(
        "data_parallel",
        (str, tuple),
        "'data_parallel', 'full_batch' or a tuple of counts for each input",
        _is_dataset_strategy,
    ),
    "search_mode": _one_of("dynamic_programming", "recursive_programming", "sharding_propagation"),
    "sharding_propagation": _OFF,
    "strict": _OFF,
    "parameter_broadcast": _OFF,
    "enable_parallel_optimizer": _OFF,
    "parallel_optimizer_config": _Option(
        {},
        dict,
        "like {'parallel_optimizer_threshold': 64, 'optimizer_weight_shard_size': -1, "
        "'gradient_accumulation_shard': False, 'optimizer_level': 'level1'}",
        _is_optimizer_config,
    ),
    "optimizer_weight_shard_size": _between(-1, -1, 4096),
    "optimizer_weight_shard_aggregated_save": _OFF,
    "pipeline_stages": _between(1, 1, 4096),
    "auto_pipeline": _OFF,
    "pipeline_segments": _between(1, 1, 4096),
    "pipeline_result_broadcast": _OFF,
    "pipeline_interleave": _OFF,
    "pipeline_config": _Option(
        {},
        dict,
        f"like {{'pipeline_interleave': True, 'pipeline_scheduler': one of {SCHEDULES}}}",
        _is_pipeline_config,
    ),
    "grad_accumulation_step": _between(1, 1, 2**31),
    "strategy_ckpt_save_file": _TEXT,
    "strategy_ckpt_load_file": _TEXT,
    "strategy_ckpt_config": _Option(
        {}, dict, "like {'save_file': path, 'load_file': path}", _is_strategy_files
    ),
    "group_ckpt_save_file": _TEXT,
    "all_reduce_fusion_config": _Option([], (list, tuple), "a list of counts", _is_index_list),
    "comm_fusion": _Option(
        {}, dict, "like {'allreduce': {'mode': 'size', 'config': 32}}", _is_fusion
    ),
    "communi_parallel_mode": _one_of(
        "all_group_parallel", "same_server_group_parallel", "no_group_parallel"
    ),
    "enable_alltoall": _OFF,
    "force_fp32_communication": _OFF,
    "init_param_in_compile": _ON,
}
# Options for which mstorch implements only the default, each with the reason that it gives.
_ONLY_DEFAULT = {
    "auto_pipeline": "Set pipeline_stages, and give the cells their pipeline_stage.",
    "grad_accumulation_step": "It must be 1: wrap the net in GradAccumulation instead.",
}
_OLD_NAMES = {"mirror_mean": "gradients_mean", "auto_parallel_search_mode": "search_mode"}

_SETTINGS = {
    "mode": _one_of(PYNATIVE_MODE, GRAPH_MODE),
    "device_target": _one_of("CPU", "GPU", "Ascend"),
    "device_id": _between(0, 0, 4095),
    "save_graphs": _Option(False, (bool, int)),
    "save_graphs_path": _Option(".", str),
    "enable_ge": _OFF,
    "enable_sparse": _OFF,
    "enable_graph_kernel": _OFF,
    "enable_compile_cache": _OFF,
    "pynative_synchronize": _OFF,
    "reserve_class_name_in_scope": _ON,
    "max_call_depth": _Option(1000, int),
    "max_device_memory": _Option("1024GB", str),
    "recompute_comm_overlap": _Option(False, (bool, str)),
    "variable_memory_max_size": _TEXT,
    "jit_level": _one_of("O0", "O1", "O2"),
    "infer_boost": _one_of("off", "on"),
    "deterministic": _one_of("OFF", "ON"),
    **dict.fromkeys(["jit_config", "ascend_config", "gpu_config", "aoe_config"], _Option({}, dict)),
    **dict.fromkeys(
        [
            "check_bprop",
            "disable_format_transform",
            "enable_auto_mixed_precision",
            "enable_reduce_precision",
            "load_compile_cache",
            "precompile_only",
            "save_compile_cache",
        ],
        _OFF,
    ),
    **dict.fromkeys(
        [
            "aoe_tune_mode",
            "auto_tune_mode",
            "compile_cache_path",
            "env_config_path",
            "exec_order",
            "graph_kernel_flags",
            "memory_offload",
            "memory_optimize_level",
            "mempool_block_size",
            "print_file_path",
        ],
        _TEXT,
    ),
    **dict.fromkeys(
        [
            "debug_level",
            "inter_op_parallel_num",
            "jit_syntax_level",
            "op_timeout",
            "runtime_num_threads",
        ],
        _Option(0, int),
    ),
}


def _known(caller: str, table: dict[str, _Option], key: str) -> str:
    key = _OLD_NAMES.get(key, key) if table is _PARALLEL else key
    if key not in table:
        from difflib import get_close_matches

        near = get_close_matches(key, table, 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(table)}."
        raise ValueError(f"{caller} at {user_line()} has no option {key!r}. {hint}")
    return key


def _checked(caller: str, table: dict[str, _Option], given: dict[str, Any]) -> dict[str, Any]:
    """Validate all the options before any is set, so that a bad one changes nothing."""
    values = {_known(caller, table, key): value for key, value in given.items()}
    for key, value in values.items():
        option = table[key]
        kinds = option.kinds if isinstance(option.kinds, tuple) else (option.kinds,)
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{caller} at {user_line()}: {key} must be {names}, not {value!r}.")
        if key in _ONLY_DEFAULT and value > option.default:
            raise NotOffered(
                f"{caller} at {user_line()}: {key} cannot be {value}. {_ONLY_DEFAULT[key]}"
            )
        if not option.accepts(value):
            raise ValueError(
                f"{caller} at {user_line()}: {key} cannot be {value!r}. "
                f"It must be {option.expected}."
            )
    return values


def with_options(caller: str, before: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The parallel options `before`, with those that a user has given."""
    options, values = dict(before), _checked(caller, _PARALLEL, given)
    full_batch = values.pop("full_batch", None)
    if full_batch:
        values.setdefault("dataset_strategy", "full_batch")
    elif full_batch is not None and options.get("dataset_strategy") == "full_batch":
        del options["dataset_strategy"]
    if config := values.get("parallel_optimizer_config"):
        values["parallel_optimizer_config"] = options.get("parallel_optimizer_config", {}) | config
    return options | values


def set_auto_parallel_context(**options: Any) -> None:
    """Set parallel options, by keyword. Those not named keep their values.

    They are read when a net is called or compiled, not when it is built. MindSpore's other options
    are accepted too, and docs/mindspore.md lists those without effect.

    Args:
        parallel_mode: "stand_alone", the default, ignores strategies. In "data_parallel" and
            "hybrid_parallel", each rank has its own tensors. "semi_auto_parallel" follows the
            strategies, and "auto_parallel" searches for those that are missing.
        device_num: The number of ranks, by default the job's. `explain` and `verify` take any.
        global_rank: The rank that a dry run plans for.
        full_batch: Whether every rank passes the global batch, and not its own rows.
        dataset_strategy: "data_parallel", "full_batch", or a tuple of counts for each input.
        gradients_mean: Whether "data_parallel" and "hybrid_parallel" average gradients over the
            ranks. By default they sum them.
        parameter_broadcast: Whether all ranks take rank 0's parameters at the first call.
        strict: Whether an operator that would gather its inputs and run replicated raises instead.
        search_mode: "dynamic_programming", "recursive_programming" or "sharding_propagation".
        enable_parallel_optimizer: Whether weights and optimizer state are sharded, as in ZeRO.
        parallel_optimizer_config: Its `optimizer_level`, `parallel_optimizer_threshold` and
            `optimizer_weight_shard_size`.
        pipeline_stages: The number of pipeline stages.
        pipeline_config: Its `pipeline_scheduler` names the schedule.
        strategy_ckpt_config: The `save_file` or `load_file` of a net's strategies.
        comm_fusion: The sizes of buckets in MiB: `{"allreduce": {"mode": "size", "config": 32}}`.
        force_fp32_communication: Whether sums of float16 and bfloat16 travel as float32.

    Example:
        >>> import mstorch as ms
        >>> ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
        >>> ms.get_auto_parallel_context("dataset_strategy")
        'full_batch'
    """
    current().configure(lambda before: with_options("set_auto_parallel_context", before, options))


def get_auto_parallel_context(attr_key: str) -> Any:
    """The value of a parallel option, or its default."""
    rank, key = current(), _known("get_auto_parallel_context", _PARALLEL, attr_key)
    if key == "full_batch":
        return rank.config.options.get("dataset_strategy") == "full_batch"
    if key in ("global_rank", "device_num"):
        return rank.config.options.get(key, position(rank)[key == "device_num"])
    return _copied(rank.config.options.get(key, _PARALLEL[key].default))


def reset_auto_parallel_context() -> None:
    """Restore the parallel options' defaults. What `set_context` set stays."""
    current().configure(lambda _: {})


def set_context(**settings: Any) -> None:
    """Set general options, such as `device_target`. Most of MindSpore's have no effect."""
    rank, settings = current(), _checked("set_context", _SETTINGS, settings)
    devices.follow_settings(rank, settings)
    rank.context.settings.update(settings)


def set_device(device_target: str, device_id: int | None = None) -> None:
    """Work on the `"CPU"`, or on a `"GPU"`: the launcher's choice, or else number `device_id`."""
    number = {} if device_id is None else {"device_id": device_id}
    set_context(device_target=device_target, **number)


def set_ps_context(**settings: object) -> None:
    """Accepts only that parameter servers are off."""
    if settings.get("enable_ps"):
        raise NotOffered(
            f"set_ps_context at {user_line()} asks for parameter servers, which are not "
            "implemented. Shard the table with EmbeddingLookup's slice_mode instead."
        )


def set_deterministic(deterministic: bool) -> None:
    """Make torch choose deterministic kernels, and warn where it has none."""
    torch.use_deterministic_algorithms(deterministic, warn_only=True)


def get_context(attr_key: str) -> Any:
    """The value of an option of `set_context`, or its default."""
    rank, key = current(), _known("get_context", _SETTINGS, attr_key)
    if key == "device_target" and key not in rank.context.settings:
        return "GPU" if rank.device.type == "cuda" else "CPU"
    return _copied(rank.context.settings.get(key, _SETTINGS[key].default))


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, (dict, list)) else value
