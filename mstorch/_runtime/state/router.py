"""What the engine asks of a pipeline, while the code between its stages' modules runs.

A call under torch.compile is a router too, whose tensors have no values until its graph has run.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from ..base import Args, Function, Kwargs


class Router(Protocol):
    def takes(self, func: Function, args: Args, kwargs: Kwargs | None) -> bool:
        """Whether a call needs a tensor that only one stage has."""

    def operator(self, func: Function, run: Function, args: Args, kwargs: Kwargs) -> Any:
        """Let that stage call `run`, which does the work of `func`."""

    def module(self, module: Module, run: Function, args: Args, kwargs: Kwargs) -> Any:
        """Likewise for a module's forward, unless its parts are on several stages."""

    def recomputing(self, module: Module | None) -> AbstractContextManager[None]:
        """In place of a checkpoint: each stage recomputes its own modules."""

    def hook(self, tensor: Tensor, add: Callable[[Tensor], RemovableHandle]) -> RemovableHandle:
        """Register a hook on the stage that has the tensor."""

    def writing(self, targets: Sequence[Tensor]) -> None:
        """These are about to change in place; any tensor may, if none is named."""

    def read(self, tensor: Tensor) -> Tensor:
        """The value of one stage's tensor, on all."""
