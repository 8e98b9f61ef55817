"""MindSpore's way to bring the stages' copies of a shared parameter up to date."""

from torch.nn import Module

from .._runtime.base import user_line


def sync_pipeline_shared_parameters(net: Module) -> None:
    """It has nothing to do: one stage holds a shared parameter, and lends it for each call."""
    if not isinstance(net, Module):
        raise TypeError(
            f"sync_pipeline_shared_parameters at {user_line()} takes a Cell, not a "
            f"{type(net).__name__}."
        )
