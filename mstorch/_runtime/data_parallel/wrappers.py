"""torch's own parallel wrappers, which take each rank's tensors for that rank's replica.

DDP would overwrite every shard with rank 0's, and all of them miss the mirror's gradients. torch
has no hook on wrapping, but each wrapper lists a module's parameters before it changes any.
"""

from ..base import ParallelError, torch_private, user_line


def refuse_wrapper(name: str | None = None) -> None:
    """Raise if the named wrapper, or else one on the stack, holds a net in the global view."""
    if name := name or torch_private.running_wrapper():
        raise ParallelError(
            f"{name} at {user_line()} cannot wrap a model that mstorch runs in parallel: it would "
            "mix the ranks' shards and gradients. Leave the wrapper out. For data parallelism, "
            "give parallelize an empty plan, an fsdp_size, or a tp_size smaller than the world. "
            "mstorch.hf has a Trainer and an Accelerator for such a model."
        )
