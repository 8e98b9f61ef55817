"""Choosing which parts of a network compute in half precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch

from .. import nn, ops
from .._runtime.base import map_tensors, user_line
from .._runtime.state import current

LEVELS = ("O0", "O1", "O2", "O3", "auto")


def get_white_list() -> list[type]:
    """The cells and primitives that level O1 runs in half precision."""
    return [
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Conv1dTranspose, nn.Conv2dTranspose),
        *(nn.Conv3dTranspose, nn.Dense, ops.Conv2D, ops.Conv3D, ops.Conv2DTranspose),
        *(ops.Conv3DTranspose, ops.Conv2DBackpropInput, ops.MatMul, ops.BatchMatMul, ops.PReLU),
        *(ops.ReLU, ops.Ger),
    ]


def get_black_list() -> list[type]:
    """The cells that level O2 keeps in float32."""
    return [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LayerNorm]


def cast(value: Any, dtype: torch.dtype) -> Any:
    """The floating-point tensors in a nested value, in another type."""
    return map_tensors(lambda t: t.to(dtype) if t.dtype.is_floating_point else t, value)


def _cast_result(dtype: torch.dtype, cell: Any, inputs: Any, result: Any) -> Any:
    return cast(result, dtype)


def _returns(cell: torch.nn.Module, dtype: torch.dtype) -> None:
    cell.register_forward_hook(partial(_cast_result, dtype))


@cache
def _halved(kind: type, dtype: torch.dtype) -> type:
    """A primitive's class that casts. The primitive stays the object that has the strategy."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), dtype)
        return cast(kind.__call__(self, *args, **kwargs), torch.float32)

    return type(kind.__name__, (kind,), {"__call__": __call__})


def _halve_only(cell: Any, kinds: tuple[type, ...], dtype: torch.dtype) -> None:
    if getattr(cell, "_compute_dtype", None):  # The user has chosen.
        return
    if issubclass(type(cell), kinds):
        _returns(cell.to_float(dtype), torch.float32)
        return
    for member in vars(cell).values():
        if isinstance(member, ops.Primitive) and isinstance(member, kinds):
            member.__class__ = _halved(member.__class__, dtype)  # type: ignore[arg-type]
    for child in cell.children():
        _halve_only(child, kinds, dtype)


def halve_except(network: nn.Cell, kinds: Sequence[type], dtype: torch.dtype) -> None:
    def spare(cell: Any) -> None:
        for child in cell.children():
            if issubclass(type(child), tuple(kinds)):
                _returns(child.to_float(torch.float32), dtype)
            else:
                spare(child)

    spare(network.to_float(dtype))


def _autocast(fn: Callable[..., Any], dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    # A cached cast of a weight would outlive a step that is taken inside.
    with torch.autocast(current().device.type, dtype, cache_enabled=False):
        return fn(*args, **kwargs)


def check_level(level: str) -> None:
    if level not in LEVELS:
        raise ValueError(f"The amp level at {user_line()} is {level!r}, not one of {LEVELS}.")


def _check(caller: str, network: Any, dtype: torch.dtype, kind: Any = nn.Cell) -> None:
    if not isinstance(network, kind):
        raise TypeError(f"{caller} at {user_line()} takes a Cell, not a {type(network).__name__}.")
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"{caller} at {user_line()} takes float16 or bfloat16, not {dtype}.")


def auto_mixed_precision(
    network: Any, amp_level: str = "O0", dtype: torch.dtype = torch.float16
) -> Any:
    """Change a network in place, and return it.

    O1 runs the white list in `dtype`, O2 all but the black list, and O3 everything. Their results
    are float32. "auto" is `torch.autocast`, and also takes a function or a torch Module.
    """
    check_level(amp_level)
    _check(
        "auto_mixed_precision", network, dtype, Callable if amp_level in ("O0", "auto") else nn.Cell
    )
    if amp_level == "O1":
        custom_mixed_precision(network, white_list=get_white_list(), dtype=dtype)
    elif amp_level in ("O2", "O3"):
        spared = get_black_list() if amp_level == "O2" else []
        custom_mixed_precision(network, black_list=spared, dtype=dtype)
    elif amp_level == "auto":
        if not isinstance(network, torch.nn.Module):
            return wraps(network)(partial(_autocast, network, dtype))
        network.forward = partial(_autocast, network.forward, dtype)
    return network


def custom_mixed_precision(
    network: Any,
    *,
    white_list: Sequence[type] | None = None,
    black_list: Sequence[type] | None = None,
    dtype: torch.dtype = torch.float16,
) -> Any:
    """Like level O1 with another list of cells and primitives, or O2 with another of cells."""
    _check("custom_mixed_precision", network, dtype)
    if (white_list is None) == (black_list is None):
        raise ValueError(
            f"custom_mixed_precision at {user_line()} needs a white_list or a black_list."
        )
    allowed = (nn.Cell,) if white_list is None else (nn.Cell, ops.Primitive)
    for kind in white_list or black_list or ():
        if not (isinstance(kind, type) and issubclass(kind, allowed)):
            raise TypeError(
                f"custom_mixed_precision at {user_line()} takes classes of cells, and in a "
                f"white_list also of primitives, not {kind!r}."
            )
    if white_list is not None:
        _halve_only(network, tuple(white_list), dtype)
    else:
        halve_except(network, black_list or (), dtype)
        _returns(network, torch.float32)
    return network
