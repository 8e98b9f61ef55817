"""The user's autograd.Functions, which take and give shards without the engine's knowledge."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from .errors import ParallelError, frames, user_line
from .torch_private import forward_grad_enabled
from .tree import tensors_in

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


def _running() -> Iterator[tuple[FrameType, Any]]:
    """The frames of `Function.apply` on the stack, each with the first argument of its callee."""
    if forward_grad_enabled() or torch.is_inference_mode_enabled():
        return
    first = None
    for frame in frames():
        if frame.f_code is _APPLY:
            yield frame, first
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def is_function_input(tensor: torch.Tensor) -> bool:
    """Whether a running Function has noted the tensor's present shape for its gradient."""
    return any(t is tensor for frame, _ in _running() for t in tensors_in(frame.f_locals["args"]))


def refuse_functions() -> None:
    """Call this on meeting a cut tensor: a Function's backward would compute nonsense on shards."""
    for frame, ctx in _running():
        function = frame.f_locals["cls"]
        tracked = any(t.requires_grad for t in tensors_in(frame.f_locals["args"]))
        if tracked and getattr(ctx, "next_functions", True) and function is not CheckpointFunction:
            raise ParallelError(
                f"The autograd.Function {function.__name__} at {user_line(frame)} meets a cut "
                "tensor and needs a gradient, but its backward would see only this rank's "
                "shard. Write it as a Cell with a Cell.bprop method, or use a tensor hook."
            )
