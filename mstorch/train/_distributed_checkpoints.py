"""MindSpore's functions for per-rank checkpoint files and strategy files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from .._planning import group_file, strategy_file
from .._runtime.base import no_dispatch, user_line
from .._runtime.state import current
from .._sharding.layout import Cut, Layout, block_of, count_of, matrix_axes, merged
from ..checkpoint._files import PathLike, write_file, write_files
from ..checkpoint._live import held_by
from ..checkpoint._named import as_parameter, load_by_name, refuse_encryption
from ..checkpoint._needed_ranks import ranks_needed
from ..checkpoint._placements import Placement, Placements
from ..checkpoint._slices import (
    join_slices,
    merge_files,
    merge_folder,
    noted_layout,
    shards_for,
)
from ..checkpoint._stored import CheckpointError, StoredTensor, Values, stacked
from ..checkpoint._strategy_files import AnyStrategies, merged_stages, read_strategies
from ..checkpoint._unnoted import is_foreign, require_equal_copies, require_unequal_blocks
from ..common.parameter import Parameter
from ._file_arguments import check_format, check_types

_PATH = (str, os.PathLike)


def _strategies(path: PathLike | None) -> AnyStrategies | None:
    return None if path is None else read_strategies(path)


def _target(path: PathLike | None) -> AnyStrategies | None:
    target = _strategies(path)
    if isinstance(target, Placements) and len(target.stages) <= target.stages[-1]:
        raise CheckpointError(
            f"The strategy file {path}, read at {user_line()}, has only the pipeline stages "
            f"{target.stages}. Give the folder of all stages' strategy files."
        )
    return target


def _check_rank(rank_id: int, strategies: AnyStrategies | None) -> None:
    if type(rank_id) is not int:
        raise TypeError(f"The rank_id at {user_line()} must be an int, not {rank_id!r}.")
    if rank_id < 0 or (strategies and rank_id >= strategies.device_num):
        raise ValueError(f"The strategy at {user_line()} has no rank {rank_id}.")


def build_searched_strategy(strategy_filename: PathLike) -> Mapping[str, Layout | Placement]:
    """The layouts in a strategy file, by the names of parameters and optimizer state."""
    check_types("build_searched_strategy", strategy_filename=(strategy_filename, _PATH))
    try:
        found = read_strategies(strategy_filename)
    except FileNotFoundError as error:
        raise ValueError(str(error)) from error
    if isinstance(found, Placements):
        return {name: found.owner(name)[1] for name in found.entries}
    return found.parameters


def merge_pipeline_strategys(src_strategy_dirs: PathLike, dst_strategy_file: PathLike) -> None:
    """Write one strategy file for all pipeline stages, from a folder of the ranks' files."""
    check_types(
        "merge_pipeline_strategys",
        src_strategy_dirs=(src_strategy_dirs, _PATH),
        dst_strategy_file=(dst_strategy_file, _PATH),
    )
    if not os.path.isdir(src_strategy_dirs):
        raise NotADirectoryError(f"{src_strategy_dirs}, given at {user_line()}, is no folder.")
    strategy_file.replace_file(dst_strategy_file, merged_stages(Path(src_strategy_dirs)))


def restore_group_info_list(group_info_file_name: PathLike) -> list[int]:
    """The ranks whose checkpoint files can replace those of the rank that wrote this file."""
    check_types("restore_group_info_list", group_info_file_name=(group_info_file_name, _PATH))
    return group_file.read(group_info_file_name)


def _layout_from(
    name: str, entry: Layout | Placement | Sequence[Any], slices: list[StoredTensor]
) -> Layout:
    """From an entry of a strategy or of `parameter_layout_dict`, and the sizes of the slices."""
    if isinstance(entry, Layout):
        return entry
    if isinstance(entry, Placement):
        return entry.layout(name, entry.global_shape(slices[0].shape))
    if any(entry[5:6]):
        raise CheckpointError(
            f"At {user_line()}, the optimizer shards {name} further, and a parameter_layout_dict "
            "does not say how. Give the strategy from build_searched_strategy."
        )
    matrix, cuts = [*reversed(matrix_axes(entry[0])), ()], []
    for dim, places in enumerate(entry[1]):
        places = places if isinstance(places, (tuple, list)) else [places]
        axes = merged(axis for place in places for axis in matrix[place])
        sizes = {block_of(axes, rank): stored.shape[dim] for rank, stored in enumerate(slices)}
        cuts.append(Cut(axes, (0, *accumulate(sizes.get(i, 0) for i in range(count_of(axes))))))
    return Layout(count_of(sum(matrix, ())), cuts)


def merge_sliced_parameter(
    sliced_parameters: list[Any], strategy: Mapping[str, Any] | None = None
) -> Parameter:
    """The global value of a parameter, from every rank's slice in rank order.

    Slices from mstorch's files know where they belong. Others are placed by `strategy`, from
    `build_searched_strategy` or a `parameter_layout_dict`, or without one joined on axis 0.
    """
    check_types(
        "merge_sliced_parameter",
        sliced_parameters=(sliced_parameters, list),
        strategy=(strategy, (Mapping, type(None))),
    )
    for item in sliced_parameters:
        check_types("merge_sliced_parameter", slice=(item, Parameter))
    if len({item.name for item in sliced_parameters}) != 1:
        raise ValueError(f"merge_sliced_parameter at {user_line()} takes slices of one name.")
    rank, first = current(), sliced_parameters[0]
    name = first.name
    if strategy and name not in strategy:
        raise KeyError(f"The strategy given at {user_line()} has no parameter {name}.")
    with no_dispatch():
        slices = [
            replace(held_by(rank, item), slice_of=getattr(item, "_slice_of", None))
            for item in sliced_parameters
        ]
        if noted := noted_layout(name, slices):
            full = join_slices(name, *noted)
        elif strategy:
            layout = _layout_from(name, strategy[name], slices)
            if len(slices) != layout.world:
                raise CheckpointError(
                    f"At {user_line()}, {name} has {len(slices)} slices for {layout.world} ranks."
                )
            full = join_slices(name, by_rank := dict(enumerate(slices)), layout)
            if is_foreign(first):
                parts = require_equal_copies(name, by_rank, layout)
                if isinstance(entry := strategy[name], Placement) and entry.shape is None:
                    require_unequal_blocks(name, parts)
        else:
            if slices[1:] and is_foreign(first) and not first.layerwise_parallel:
                warnings.warn(
                    f"At {user_line()}, the slices of {name} are joined on axis 0, but their files "
                    "do not say that it was sharded so. Give the strategy from "
                    "build_searched_strategy, or set layerwise_parallel on them.",
                    stacklevel=2,
                )
            full = stacked(name, slices)
        return Parameter(full.read(), name, first.requires_grad, first.layerwise_parallel)


def rank_list_for_transform(
    rank_id: int,
    src_strategy_file: PathLike | None = None,
    dst_strategy_file: PathLike | None = None,
) -> list[int]:
    """The source ranks whose files a destination rank needs, highest first as in MindSpore."""
    source, target = _strategies(src_strategy_file), _target(dst_strategy_file)
    _check_rank(rank_id, target)
    return sorted(ranks_needed(rank_id, source, target), reverse=True) if source else [0]


def transform_checkpoint_by_rank(
    rank_id: int,
    checkpoint_files_map: Mapping[int, PathLike],
    save_checkpoint_file_name: PathLike,
    src_strategy_file: PathLike | None = None,
    dst_strategy_file: PathLike | None = None,
) -> None:
    """Write one destination rank's file, from the files of the source ranks that it needs."""
    check_types(
        "transform_checkpoint_by_rank",
        checkpoint_files_map=(checkpoint_files_map, Mapping),
        save_checkpoint_file_name=(save_checkpoint_file_name, _PATH),
    )
    target = _target(dst_strategy_file)
    _check_rank(rank_id, target)
    values = merge_files(checkpoint_files_map, _strategies(src_strategy_file))
    write_file(save_checkpoint_file_name, shards_for(values, target, rank_id))


def transform_checkpoints(
    src_checkpoints_dir: PathLike,
    dst_checkpoints_dir: PathLike,
    ckpt_prefix: str,
    src_strategy_file: PathLike | None = None,
    dst_strategy_file: PathLike | None = None,
    process_num: int = 1,
    output_format: str = "ckpt",
) -> None:
    """From the last file in each `rank_N`, write `rank_M/<ckpt_prefix>M.ckpt` for a new strategy.

    Without `dst_strategy_file`, rank 0 gets the global tensors.
    """
    check_types("transform_checkpoints", ckpt_prefix=(ckpt_prefix, str))
    check_format("transform_checkpoints", output_format)
    target = _target(dst_strategy_file)
    sources, values = merge_folder(src_checkpoints_dir, _strategies(src_strategy_file))
    paths = {
        rank: Path(dst_checkpoints_dir, f"rank_{rank}", f"{ckpt_prefix}{rank}.{output_format}")
        for rank in range(target.device_num if target else 1)
    }
    write_files(((paths[i], shards_for(values, target, i)) for i in paths), sources.values())


rank_list_for_convert = rank_list_for_transform
convert_checkpoint_by_rank = transform_checkpoint_by_rank
convert_checkpoints = transform_checkpoints


def _unified(folder: PathLike | None) -> Values:
    files = sorted(Path(folder).glob("*.safetensors")) if folder else []
    if not files:
        raise CheckpointError(f"At {user_line()}, unified_safetensors_dir {folder} has no files.")
    return merge_files(dict(enumerate(files)), None)


def load_distributed_checkpoint(
    network: torch.nn.Module | None,
    checkpoint_filenames: Sequence[PathLike] | None = None,
    predict_strategy: Any = None,
    train_strategy_filename: PathLike | None = None,
    strict_load: bool = False,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    format: str = "ckpt",
    unified_safetensors_dir: PathLike | None = None,
    dst_safetensors_dir: PathLike | None = None,
    rank_id: int | None = None,
    output_format: str = "safetensors",
    name_map: Mapping[str, str] | None = None,
    max_process_num: int = 64,
    return_param_dict: bool = False,
) -> Any:
    """Load all ranks' files, in rank order, or a folder of unsharded `.safetensors`, into a net.

    Each rank reads only what it holds, whatever the net's strategy is. With no net, it writes
    `rank_N/net.safetensors` in `dst_safetensors_dir`, for the strategy file `predict_strategy`.
    """
    what, rank = "load_distributed_checkpoint", current()
    check_format(what, format)
    check_format(what, output_format)
    refuse_encryption(dec_key)
    if format == "safetensors" and not checkpoint_filenames:
        values = _unified(unified_safetensors_dir)
    elif isinstance(checkpoint_filenames, (list, tuple)) and checkpoint_filenames:
        path = train_strategy_filename or strategy_file.path_for(rank.config.options, "load")
        files, for_net = dict(enumerate(checkpoint_filenames)), network is not None
        values = merge_files(files, _strategies(path or None), for_net and not return_param_dict)
    else:
        raise ValueError(f"{what} at {user_line()} needs a list of files, one for each rank.")
    values = {(name_map or {}).get(name, name): value for name, value in values.items()}
    if network is None and dst_safetensors_dir is not None:
        target = _target(predict_strategy)
        _check_rank(rank_id or 0, target)
        ranks = range(target.device_num if target else 1) if rank_id is None else [rank_id]
        paths = {i: Path(dst_safetensors_dir, f"rank_{i}", f"net.{output_format}") for i in ranks}
        written = ((paths[i], shards_for(values, target, i)) for i in paths)
        write_files(written, checkpoint_filenames or ())
        return True
    check_types(what, network=(network, torch.nn.Module))
    assert network is not None
    if return_param_dict:
        return {n: v if isinstance(v, str) else as_parameter(rank, n, v) for n, v in values.items()}
    left_out = load_by_name(rank, network, values, strict_load)
    return left_out if format == "safetensors" else True
