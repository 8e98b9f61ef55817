"""MindSpore's checkpoint files, `.ckpt` and `.safetensors`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._missing import NotOffered, absent, explain_missing
from .._runtime.base import user_line
from .._runtime.state import current
from ..checkpoint._background import is_saving
from ..checkpoint._files import PathLike, read_file
from ..checkpoint._live import is_sliced
from ..checkpoint._named import as_parameter, load_by_name, named_tensors, refuse_encryption
from ..checkpoint._named_save import NamedSave
from ..checkpoint._participants import Participants
from ..checkpoint._stored import CheckpointError
from ..common.parameter import Parameter
from ._distributed_checkpoints import (
    build_searched_strategy,
    convert_checkpoint_by_rank,
    convert_checkpoints,
    load_distributed_checkpoint,
    merge_pipeline_strategys,
    merge_sliced_parameter,
    rank_list_for_convert,
    rank_list_for_transform,
    restore_group_info_list,
    transform_checkpoint_by_rank,
    transform_checkpoints,
)
from ._file_arguments import check_async_save, check_format, check_types

__all__ = [
    "async_ckpt_thread_status",
    "build_searched_strategy",
    "convert_checkpoint_by_rank",
    "convert_checkpoints",
    "export",
    "load_checkpoint",
    "load_distributed_checkpoint",
    "load_param_into_net",
    "merge_pipeline_strategys",
    "merge_sliced_parameter",
    "rank_list_for_convert",
    "rank_list_for_transform",
    "restore_group_info_list",
    "save_checkpoint",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
]

explain_missing(__name__)

Choice = Callable[[str], bool]

export = absent("export", __name__)


def _by_name(save_obj: Any) -> dict[str, Any]:
    if isinstance(save_obj, torch.nn.Module):
        return named_tensors(save_obj)
    if isinstance(save_obj, Mapping):
        return dict(save_obj)
    values: dict[str, Any] = {}
    for item in save_obj:
        if isinstance(item, Mapping) and {"name", "data"} <= item.keys():
            name, value = item["name"], item["data"]
        elif isinstance(item, Parameter):
            name, value = item.name, item
        else:
            raise TypeError(
                f"save_checkpoint at {user_line()} takes a list of Parameters or of dicts with "
                f"'name' and 'data', and got a {type(item).__name__} in it."
            )
        if values.setdefault(name, value) is not value:
            raise ValueError(f"save_checkpoint at {user_line()} got two values named {name!r}.")
    return values


def save_checkpoint(
    save_obj: Any,
    ckpt_file_name: PathLike,
    integrated_save: bool = True,
    async_save: bool | str = False,
    append_dict: Mapping[str, Any] | None = None,
    enc_key: bytes | None = None,
    enc_mode: str = "AES-GCM",
    choice_func: Choice | None = None,
    crc_check: bool = False,
    format: str = "ckpt",
    **kwargs: Any,
) -> None:
    """Write a net, a list of Parameters or a dict of tensors.

    Sharded tensors are gathered, so then every rank must call it. Without `integrated_save`, a rank
    writes its own slices by itself, and needs a file name of its own. With `async_save`, it returns
    once the values are copied, and the next save, load or exit waits for the file.
    """
    check_types(
        "save_checkpoint",
        save_obj=(save_obj, (torch.nn.Module, Mapping, list, tuple)),
        ckpt_file_name=(ckpt_file_name, (str, os.PathLike)),
        integrated_save=(integrated_save, bool),
        async_save=(async_save, (bool, str)),
        append_dict=(append_dict, (Mapping, type(None))),
        crc_check=(crc_check, bool),
    )
    check_format("save_checkpoint", format)
    refuse_encryption(enc_key)
    check_async_save(async_save)
    rank, path = current(), os.path.abspath(ckpt_file_name)
    if os.path.isdir(path):
        raise IsADirectoryError(f"save_checkpoint at {user_line()} needs a file name, not {path}.")
    if not path.endswith((f".{format}", ".safetensors")):
        path += f".{format}"
    chosen = {n: v for n, v in _by_name(save_obj).items() if not choice_func or choice_func(n)}
    extra = append_dict or {}
    gathers = integrated_save and any(
        is_sliced(rank, v) for v in (*chosen.values(), *extra.values())
    )
    ranks = Participants(rank, "Saving", f"to {path}", None if gathers else (rank.index,))
    if not gathers:  # The slices of one save need one name, on which no message can agree here.
        ranks.id = f"{rank.mesh.job} after {rank.mesh.updates} updates"
    NamedSave(ranks, path, integrated_save, crc_check).run(save_obj, chosen, extra, not async_save)


def async_ckpt_thread_status() -> bool:
    """Whether a save is still being written in the background."""
    return is_saving()


def _prefixes(given: str | Sequence[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    prefixes = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    for prefix in prefixes:
        check_types("load_checkpoint", prefix=(prefix, str))
    if not prefixes or "" in prefixes:
        raise ValueError(f"load_checkpoint at {user_line()} takes no empty prefix.")
    return tuple(map(str, prefixes))


def load_checkpoint(
    ckpt_file_name: PathLike,
    net: torch.nn.Module | None = None,
    strict_load: bool = False,
    filter_prefix: str | Sequence[str] | None = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: str | Sequence[str] | None = None,
    choice_func: Choice | None = None,
    crc_check: bool = False,
    remove_redundancy: bool = False,
    format: str = "ckpt",
) -> dict[str, Any]:
    """A file's Parameters and strings by name, also loaded into `net` if there is one.

    Among several ranks, a large tensor is read at its first use, and only the shard in use.
    """
    check_types(
        "load_checkpoint",
        ckpt_file_name=(ckpt_file_name, (str, os.PathLike)),
        crc_check=(crc_check, bool),
    )
    check_format("load_checkpoint", format)
    refuse_encryption(dec_key)
    wanted, unwanted = _prefixes(specify_prefix) or ("",), _prefixes(filter_prefix)
    if specify_prefix or filter_prefix:
        choice_func = None  # as in MindSpore
    rank, values = current(), read_file(ckpt_file_name, crc_check)
    parameters = {
        name: value if isinstance(value, str) else as_parameter(rank, name, value)
        for name, value in values.items()
        if name.startswith(wanted) and not name.startswith(unwanted)
        if not choice_func or choice_func(name)
    }
    if not parameters:
        reason = "none of its names was chosen" if values else "it is empty"
        raise CheckpointError(f"{ckpt_file_name}, read at {user_line()}, gives nothing: {reason}.")
    if net is not None:
        load_param_into_net(net, parameters, strict_load, remove_redundancy)
    return parameters


def load_param_into_net(
    net: torch.nn.Module,
    parameter_dict: Mapping[str, Any],
    strict_load: bool = False,
    remove_redundancy: bool = False,
) -> tuple[list[str], list[str]]:
    """Load by name. Returns the net's names that were not loaded, and the dict's not used.

    A value is global, or this rank's slice. Unless `strict_load`, the dict's names may have a
    prefix, and its types another width. If a value does not fit, the net stays as it was.
    """
    check_types(
        "load_param_into_net",
        net=(net, torch.nn.Module),
        parameter_dict=(parameter_dict, Mapping),
        strict_load=(strict_load, bool),
        remove_redundancy=(remove_redundancy, bool),
    )
    for name, value in parameter_dict.items():
        check_types("load_param_into_net", name=(name, str), value=(value, (torch.Tensor, str)))
    if remove_redundancy and named_tensors(net).keys() - parameter_dict.keys():
        raise NotOffered(
            f"remove_redundancy at {user_line()} would need values from other ranks' files. "
            "Give all the files to load_distributed_checkpoint."
        )
    return load_by_name(current(), net, parameter_dict, strict_load)


def _update_param(param: Parameter, new_param: Parameter, strict_load: bool = False) -> None:
    """Load one value. Real programs import this private name of MindSpore's, and the next."""
    holder = torch.nn.Module()
    holder.value = param
    load_by_name(current(), holder, {"value": new_param}, strict_load)


def _get_merged_param_data(net: torch.nn.Module, *rest: Any) -> Any:
    """The data among the arguments, which end in it and a flag: it is a global value already."""
    return rest[-2]
