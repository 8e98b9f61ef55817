"""The user's autograd.Functions, whose backward gets local shards without the engine's knowledge.

Their arguments are gathered for them, but they may reach sharded tensors in other ways. A running
Function shows in two ways: forward-mode gradients are off, and its `forward` is on the stack.
"""

import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType

import torch
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from .errors import ParallelError
from .frames import frames, package_of, receiver, user_line
from .pytree import tensors_in
from .torch_private import in_custom_function, is_checkpoint_code, newest_function


@lru_cache(maxsize=4096)
def _function_of(code: CodeType) -> type[Function] | None:
    """The Function whose `forward` has this code, if there is one."""
    kinds = Function.__subclasses__()
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:
            return kind
        kinds += kind.__subclasses__()
    return None


def _running() -> Iterator[tuple[FrameType, type[Function]]]:
    if in_custom_function():
        yield from ((frame, kind) for frame in frames() if (kind := _function_of(frame.f_code)))


def _inputs(frame: FrameType) -> list[torch.Tensor]:
    """The tensors that a running `forward` was given. It may have rebound their names."""
    names, rest, _, values = inspect.getargvalues(frame)
    nodes = [node for node, _ in getattr(receiver(frame), "next_functions", ())]
    leaves = [getattr(node, "variable", None) for node in nodes]
    return tensors_in([*leaves, *(values.get(name or "") for name in (*names, rest))])


def is_function_input(tensor: torch.Tensor) -> bool:
    """Whether a running Function has noted the tensor's present shape for its gradient."""
    return any(t is tensor for frame, _ in _running() for t in _inputs(frame))


def refuse_custom_functions(operands: object) -> None:
    """Call this on meeting a sharded tensor: a Function's backward would be wrong on shards."""
    running = list(_running())
    for frame, kind in running:
        # A forward without a `ctx` cannot tell whether autograd records it.
        tracked = any(t.requires_grad for t in _inputs(frame))
        if kind is not CheckpointFunction and getattr(receiver(frame), "next_functions", tracked):
            raise _refusal(kind.__name__, user_line(frame.f_back))
    if in_custom_function() and not running and any(t.requires_grad for t in tensors_in(operands)):
        # `forward` has returned its input, and autograd takes a view of that to record it.
        callers = takewhile(lambda frame: package_of(frame) in ("mstorch", "torch"), frames())
        if not any(map(is_checkpoint_code, callers)):
            raise _refusal(newest_function(), user_line())


def _refusal(name: str, line: str) -> ParallelError:
    return ParallelError(
        f"The autograd.Function {name} at {line} meets a sharded tensor and needs a gradient, but "
        "its backward would see only this rank's shard. Pass that tensor to "
        f"`{name}.apply(...)`, spelled so, which gathers it, or run the Function on shards with "
        "mstorch.local_map."
    )
