"""The base class of callbacks, what they are told, and calling them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from ..._runtime.base import user_line
from ..._runtime.state import current, position
from ...common.tensor import Tensor
from .._team import Point, Team


class _InternalCallbackParam(dict[str, Any]):
    """A dict whose items are also attributes. MindSpore programs import it by this name."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"The run has no {key!r} yet. It has {', '.join(self)}.")
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


class RunContext:
    """What a callback is told. A request to stop, made on any rank, stops them all."""

    def __init__(self, original_args: dict[str, Any]) -> None:
        if not isinstance(original_args, dict):
            raise TypeError(f"RunContext at {user_line()} takes a dict, not {original_args!r}.")
        self._args, self._stop_requested = original_args, False
        self._team = Team(current(), (current().index,))  # In a loop of the user's, no rank waits.
        self._watched = True  # whether any rank has callbacks
        self._call: AbstractContextManager[None] = nullcontext()  # around the next step's call
        self._step = 0  # within the epoch, where a Model counts it
        self._done = 0  # the steps that a Model has finished in this run
        self._earlier = 0  # and those of the run that it resumes

    def original_args(self) -> Any:
        """`net_outputs`, `cur_epoch_num`, `cur_step_num`, `batch_num`, `train_network` and more."""
        return self._args

    def request_stop(self) -> None:
        """Ask the loop to stop before its next step."""
        self._stop_requested = True

    def get_stop_requested(self) -> bool:
        """Whether a stop has been requested."""
        return self._stop_requested

    def _stops(self) -> bool:
        """Wait for the other ranks' callbacks, and learn whether any has asked to stop."""
        self._stop_requested = any(self._team.gather(Point.PAUSE, self._stop_requested))
        return self._stop_requested

    def _step_in_epoch(self) -> int:
        return self._step or (self._args["cur_step_num"] - 1) % self._args["batch_num"] + 1


class Callback:
    """Base class. Define `on_train_<event>` or `on_eval_<event>`, or `<event>` for both.

    The events are begin, epoch_begin, step_begin, step_end, epoch_end and end. Validation within
    `Model.fit` calls only the `on_eval_` methods. A callback is also a context manager.
    """

    def __enter__(self) -> Callback:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def begin(self, run_context: RunContext) -> None:
        """Called before the first epoch, in training and in evaluation."""

    def epoch_begin(self, run_context: RunContext) -> None:
        """Called before each epoch, in training and in evaluation."""

    def step_begin(self, run_context: RunContext) -> None:
        """Called before each step, in training and in evaluation."""

    def step_end(self, run_context: RunContext) -> None:
        """Called after each step, in training and in evaluation."""

    def epoch_end(self, run_context: RunContext) -> None:
        """Called after each epoch, in training and in evaluation."""

    def end(self, run_context: RunContext) -> None:
        """Called after the last epoch, in training and in evaluation."""

    def on_train_begin(self, run_context: RunContext) -> None:
        """Called when training begins. By default it calls `begin`."""
        return self.begin(run_context)

    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        """Called before each epoch of training. By default it calls `epoch_begin`."""
        return self.epoch_begin(run_context)

    def on_train_step_begin(self, run_context: RunContext) -> None:
        """Called before each step of training. By default it calls `step_begin`."""
        return self.step_begin(run_context)

    def on_train_step_end(self, run_context: RunContext) -> None:
        """Called after each step of training. By default it calls `step_end`."""
        return self.step_end(run_context)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        """Called after each epoch of training. By default it calls `epoch_end`."""
        return self.epoch_end(run_context)

    def on_train_end(self, run_context: RunContext) -> None:
        """Called when training has ended. By default it calls `end`."""
        return self.end(run_context)

    def on_eval_begin(self, run_context: RunContext) -> None:
        """Called when evaluation begins. By default it calls `begin`."""
        return self.begin(run_context)

    def on_eval_epoch_begin(self, run_context: RunContext) -> None:
        """Called before each epoch of evaluation. By default it calls `epoch_begin`."""
        return self.epoch_begin(run_context)

    def on_eval_step_begin(self, run_context: RunContext) -> None:
        """Called before each step of evaluation. By default it calls `step_begin`."""
        return self.step_begin(run_context)

    def on_eval_step_end(self, run_context: RunContext) -> None:
        """Called after each step of evaluation. By default it calls `step_end`."""
        return self.step_end(run_context)

    def on_eval_epoch_end(self, run_context: RunContext) -> None:
        """Called after each epoch of evaluation. By default it calls `epoch_end`."""
        return self.epoch_end(run_context)

    def on_eval_end(self, run_context: RunContext) -> None:
        """Called when evaluation has ended. By default it calls `end`."""
        return self.end(run_context)


class CallbackList:
    """The callbacks of one run."""

    def __init__(self, callbacks: Any, nested: bool = False) -> None:
        several = isinstance(callbacks, (list, tuple))
        self.callbacks = list(callbacks) if several else [] if callbacks is None else [callbacks]
        self.nested = nested
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"Model at {user_line()} takes Callbacks, not {callback!r}.")

    def for_validation(self) -> CallbackList:
        return CallbackList(self.callbacks, True)

    def __call__(self, event: str, run: RunContext) -> None:
        for callback in self.callbacks:
            method = getattr(callback, f"on_{event}")
            inherited = getattr(method, "__func__", None) is getattr(Callback, f"on_{event}")
            if not (self.nested and inherited):
                method(run)

    @contextmanager
    def running(self, mode: str, run: RunContext) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in [] if self.nested else self.callbacks:
                stack.enter_context(callback)
            self(f"{mode}_begin", run)
            yield
            self(f"{mode}_end", run)
            run._stops()  # A file that one rank has written is then there for all.


def require_count(owner: Any, name: str, value: Any, least: int = 0) -> int:
    owner = owner if isinstance(owner, str) else type(owner).__name__
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{owner} at {user_line()} takes an int as {name}, not {value!r}.")
    if value < least:
        raise ValueError(f"{owner} at {user_line()} needs {name} >= {least}, not {value}.")
    return int(value)


def loss_in(outputs: Any) -> Any:
    """The mean of a step's result, or of its first."""
    loss = outputs[0] if isinstance(outputs, (tuple, list)) and outputs else outputs
    if not isinstance(loss, torch.Tensor):
        return loss
    return float((loss if isinstance(loss, Tensor) else Tensor(loss)).asnumpy().mean())


def show(text: str) -> None:
    if position(current())[0] == 0:
        print(text, flush=True)
