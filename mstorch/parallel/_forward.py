"""What stands in for a parallelized module's `forward` and `generate`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._planning.auto_sharding import call_root
from .._released import rename
from .._runtime.base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    map_distinct,
    map_tensors,
    no_dispatch,
    user_line,
)
from .._runtime.base.torch_private import module_tables, never_compile
from .._runtime.compiling import as_wanted
from .._runtime.data_parallel import no_sync, refuse_wrapper, working_copy
from .._runtime.dispatch import resolved
from .._runtime.state import Rank, current, routed
from .._runtime.step import bring, root_call, world_of
from .._runtime.tensor import ShardedTensor, consistency, held_layout, is_sharded, layout_of, tag
from .._sharding.layout import Layout
from ..common._torch_parameter import expect_torch_optimizers, make_ours
from . import _compiled, _guards, _in_use, _state
from ._sizes import Storage

Layouts = list[tuple[Any, Layout | None]]  # parameters, each with its layout if that is known


class Forward:
    """Replaces a module's `forward` by a root call that searches for strategies."""

    mode = "auto_parallel"
    compiles_as_wanted = True

    def __init__(self, module: Any, storage: Storage) -> None:
        self.module, self.storage = module, storage
        self.options: dict[str, Any] = {"parallel_mode": self.mode, "full_batch_by_default": True}
        self.__wrapped__ = module.forward  # Hugging Face reads its signature.
        self.gathers = False  # whether results are gathered
        self.changes, self.running = _guards.Changes(), _in_use.Running()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The process that unpickles a module may never have called `parallelize`."""
        self.changes = _guards.Changes(seen=True)  # An older pickle gets its guards when called.
        self.storage, self.running = Storage(), _in_use.Running()
        vars(self).update(rename(state))
        self.announce()

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        """A copy of one layer, as PEFT makes, must not take all of the model along."""
        if id(self.module) not in memo:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def announce(self) -> None:
        bring(self.module, rename(self.options))
        expect_torch_optimizers()
        _guards.watch_registrations()
        _compiled.install()

    def layouts(self, world: int) -> Layouts:
        return [(parameter, layout_of(parameter)) for parameter in self.module.parameters()]

    def shard(self, rank: Rank) -> None:
        """Each parameter is sharded at its first use."""

    def install(self) -> None:
        self.announce()
        self.guard()
        vars(self.module)["forward"] = self
        if inspect.ismethod(getattr(self.module, "generate", None)):
            vars(self.module)["generate"] = Generate(self)

    def guard(self) -> None:
        _state.install(self.module)
        _guards.install(self.module, self.changes)
        _compiled.mark_blocks(self.module)
        vars(self.module)["no_sync"] = self.no_sync
        if self.storage:
            _in_use.install_entries(self)
        if self.storage.makes_copies:
            _in_use.install_tables(self)

    def notice_changes(self, rank: Rank) -> bool:
        """As in a first call, the ranks are to compare the new weights, and the plan shard them."""
        if not self.changes.seen or rank.step or rank.config.is_trial:
            return False
        self.changes.seen = False
        for module in self.module.modules():
            rank.caches[root_call.KnownRoots].pop(module, None)
        self.guard()
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self.compute if self.running.depth else _compiled.entering_model(self.enter)
        return run(self.module, self.__wrapped__, args, kwargs)

    def enter(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """A call of the model, or of a part of it, from outside."""
        self.notice_changes(current())
        rows = hasattr(module, "construct") and not module.training
        inside = partial(self.inside, module, forward)
        result = call_root(module, inside, args, kwargs, rows, self.options)
        return map_tensors(gathered, result) if self.gathers else result

    def inside(self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.compute(module, forward, *self.entering(args, kwargs))

    def entering(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if consistency.is_first_call(rank := current()) and rank.world > 1:
            refuse_wrapper()  # It may have wrapped the module before `parallelize`.
        inputs = args, kwargs
        return map_distinct(self._cast_input, inputs) if self.storage.compute_dtype else inputs

    def _cast_input(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.storage.compute_dtype) if tensor.is_floating_point() else tensor

    def compute(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        with self.running.inside():
            return as_wanted(module, forward)(*args, **kwargs)

    def dtype_in(self, module: nn.Module) -> torch.dtype | None:
        """torch's batch norm needs its weights in the type of its running statistics."""
        return None if "running_mean" in module_tables(module)[1] else self.storage.compute_dtype

    def in_use(self, tensor: Tensor, module: nn.Module, is_weight: bool) -> Tensor:
        return _weight_in_use(tensor, self.dtype_in(module)) if is_weight else tensor

    def generating(self) -> AbstractContextManager[object]:
        rank = current()
        if rank.world > 1 and rank.config.options.get("dataset_strategy") == "data_parallel":
            raise ParallelError(
                f"generate at {user_line()} would get the logits of all ranks' prompts, since "
                "dataset_strategy is 'data_parallel'. For each rank's own prompts, give "
                "parallelize local_batches=True instead."
            )
        return nullcontext()

    def own_tokens(self, result: Any) -> Any:
        return result

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The ranks sum the gradients of backward passes inside in the first one outside."""
        rank, weights = world_of(current()), dict(self.module.named_parameters())
        self.claim_gradients(rank, weights)
        with no_sync(rank, list(weights.values())):
            yield

    def claim_gradients(self, rank: Rank, weights: dict[str, nn.Parameter]) -> None:
        """Only a parameter of ours can complete its `.grad` when that is read."""
        plain = {name: w for name, w in weights.items() if type(w) is nn.Parameter}
        if plain and rank.world > 1 and not rank.is_dry_run:
            with no_dispatch():
                consistency.same_values(rank, plain)
                for name, weight in plain.items():
                    make_ours(weight, name)
                    vars(weight)["_layout"] = held_layout(rank, weight)


never_compile(Forward.__call__)


@routed
def _weight_in_use(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    rank = current()
    with no_dispatch():
        weight = resolved(rank, tensor) if layout_of(tensor) or rank.is_dry_run else tensor
        if isinstance(weight, ShardedTensor) and weight._layout:
            return working_copy(rank, weight, dtype)
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def gathered(tensor: Any) -> Any:
    if not is_sharded(tensor):
        return tensor
    full = tensor.full_tensor()
    with no_dispatch():
        return tag(full, Layout.replicated(tensor._layout.shape, tensor._layout.world))


class Generate:
    """Replaces a module's `generate`, and gathers each step's logits.

    That is cheaper than sampling from sharded ones, and one rank alone can decode the tokens.
    """

    def __init__(self, forward: Forward) -> None:
        self.forward, self.__wrapped__ = forward, forward.module.generate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, self.forward.gathers = self.forward.gathers, True
        try:
            with self.forward.generating():
                return self.forward.own_tokens(self.__wrapped__(*args, **kwargs))
        finally:
            self.forward.gathers = before


def forward_of(model: nn.Module) -> Forward | None:
    """That of a parallelized model, also inside a wrapper such as PEFT's."""
    found = (
        inspect.unwrap(m.forward, stop=lambda f: isinstance(f, Forward)) for m in model.modules()
    )
    return next((forward for forward in found if isinstance(forward, Forward)), None)
