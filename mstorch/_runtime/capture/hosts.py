"""What a replay calls besides kernels."""

from contextlib import nullcontext

import torch
from torch import Tensor

from ..._sharding.layout import Shape
from ..base import Function, ParallelError, user_line
from ..base.torch_private import with_dispatch
from ..dispatch import Intercept
from ..state import StepContext, local
from .tape import HostContext


class Diverged(Exception):
    """A replay is given up, before it has changed anything. This holds the line of its check."""


def call_within(context: HostContext, func: Function, /, *args: object, **kwargs: object) -> object:
    """Make a host call as the step has made it."""
    rank = context.rank
    before = local.rank, rank.step, rank.pinned
    local.rank, rank.pinned = rank, context.pinned
    rank.step = StepContext(rank.config, backward=context.backward) if context.in_step else None
    try:
        if not context.dispatches:
            return func(*args, **kwargs)
        mode = Intercept() if context.in_step and rank.config.global_view else nullcontext()
        with with_dispatch(), torch.set_grad_enabled(context.tracks), mode:
            return func(*args, **kwargs)
    finally:
        local.rank, rank.step, rank.pinned = before


def changed_answer(line: str) -> ParallelError:
    return ParallelError(
        f"The captured step at {user_line()} cannot go on: at {line}, another rank has taken a "
        "path that it did not take when the step was recorded. Do not capture a step whose ranks "
        "use different weights or sizes from call to call."
    )


def require_form(result: Tensor, shape: Shape, strides: Shape, line: str) -> None:
    """An operator of the user's does not say whether its result's size depends on values."""
    if result.shape != shape or result.stride() != strides:
        raise ParallelError(
            f"The captured step at {user_line()} cannot go on: the operator at {line} returns "
            f"shape {tuple(result.shape)}, and returned {shape} when the step was recorded. Do not "
            "capture this step."
        )
