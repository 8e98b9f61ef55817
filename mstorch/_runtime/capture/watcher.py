"""What a recording must know and no kernel tells: host calls, and values that reach Python.

It follows the calls of Python's functions, as a profiler does. So nothing has to be patched, and
code that is not being recorded pays nothing.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base import HOST_CALLS, Args, Effect, Function, Kwargs, package_of, tensors_in
from ..base.torch_private import dispatch_is_off
from ..dispatch import KERNEL_CALL
from ..state import local
from ..tensor import ShardedTensor
from . import optimizers
from .recorder import READS_VALUE, Recorder
from .survey import is_library

Known = dict[CodeType, tuple[Function, Effect]]

_HANDS_OUT = {"numpy", "__dlpack__", "_to_dlpack"}
_SEEDS = {"manual_seed", "seed", "set_state", "set_offset"}
_KNOWN_NATIVE = {"", "torch", "numpy", "optree", *sys.stdlib_module_names}
_TAKE_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_TAKE_SIZES = {"tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_OPTIONS = {"lr", "weight_decay", "momentum", "betas", "eps"}


@cache
def _makes_kernels(package: str) -> bool:
    """Such code launches kernels on raw pointers."""
    return package.startswith(("triton", "torch._inductor"))


def arguments_of(frame: FrameType) -> tuple[Args, Kwargs]:
    """The arguments of a function that has just been entered."""
    code, values = frame.f_code, frame.f_locals
    names, rest, options = inspect.getargs(code)
    args = [values[name] for name in names[: code.co_argcount]]
    kwargs = {name: values[name] for name in names[code.co_argcount :]}
    return (*args, *values.get(rest or "", ())), kwargs | values.get(options or "", {})


def _generator_calls() -> Known:
    """torch's checkpoints save and restore the generators with these."""
    names = "get_rng_state", "set_rng_state", "manual_seed"
    found = (inspect.unwrap(getattr(home, name)) for home in (torch, torch.cuda) for name in names)
    return {function.__code__: (function, Effect.DRAWS) for function in found}


def _host_call(frame: FrameType, calls: Known) -> optimizers.Call | None:
    code = frame.f_code
    if known := calls.get(code):
        args, kwargs = ((), {}) if known[1] is Effect.NOTHING else arguments_of(frame)
        return known[0], known[1], args, kwargs
    if code.co_name in optimizers.NAMES and not code.co_flags & inspect.CO_GENERATOR:
        return optimizers.as_host_call(code.co_name, *arguments_of(frame))
    return None


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.calls = recorder, HOST_CALLS | _generator_calls()
        self.codes: set[CodeType] = set()  # all that has run, outside host calls
        self.of_user: list[CodeType] = []
        self.inside: FrameType | None = None  # a host call's
        self.saw_first_call = False  # of a net, in which the ranks compare much

    @contextmanager
    def watching(self) -> Iterator[None]:
        profiler = sys.getprofile()
        sys.setprofile(self.notice)
        try:
            with _UnseenReads(self.recorder):
                yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if not callable(profiler) and profiler is not None:
                profiler.enable()  # cProfile's

    def notice(self, frame: FrameType, event: str, arg: object) -> None:
        if frame is self.inside and event == "return":
            self.inside = None
            self.recorder.end_host_call(arg)
        elif self.recorder.is_paused:
            return
        elif event == "call":
            self._entered(frame)
        elif event == "c_call" and not self.recorder.refusal:
            self._native(frame, arg)

    def _entered(self, frame: FrameType) -> None:
        code, recorder = frame.f_code, self.recorder
        if code not in self.codes and code not in HOST_CALLS:
            self.codes.add(code)
            self._look_at(frame)
        if (step := local.rank.step) and step.first:
            self.saw_first_call = True
        if recorder.refusal or not (call := _host_call(frame, self.calls)):
            return
        if call[1] is Effect.REFUSES:
            recorder.refuse(str(call[0].__doc__))
        else:
            self.inside = frame
            recorder.begin_host_call(*call)

    def _look_at(self, frame: FrameType) -> None:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        if _makes_kernels(home):
            self.recorder.refuse("launches compiled kernels")
        if is_library(home):
            return
        self.of_user.append(code)
        names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
        if "get_last_lr" in names or ("param_groups" in names and names & _OPTIONS):
            reason = (
                "reads or sets an optimizer's options; do that between steps, or in a scheduler"
            )
            self.recorder.refuse(reason)

    def _native(self, caller: FrameType, function: object) -> None:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if name in _TAKE_SIZES and caller.f_code is KERNEL_CALL:
            for tensor in _read_unseen(function, caller.f_locals["shards"]):
                self.recorder.read(tensor)
        elif issubclass(type(owner), Tensor):
            assert isinstance(owner, Tensor)
            self._on_tensor(caller, owner, name)
        elif type(owner) is torch.Generator and name in _SEEDS:
            self.recorder.refuse("seeds a generator")
        elif (home := _home_of(function)) not in _KNOWN_NATIVE:
            self.recorder.refuse(f"calls {home}.{name}, whose work it cannot see")

    def _on_tensor(self, caller: FrameType, tensor: Tensor, name: str) -> None:
        if name in ("item", "tolist"):
            # With dispatch on, the engine gathers the value first, and then comes here again.
            if dispatch_is_off() or not isinstance(tensor, ShardedTensor):
                self.recorder.read(tensor)
        elif name in _HANDS_OUT:
            self.recorder.refuse(READS_VALUE)
        elif name == "data_ptr" and package_of(caller) not in ("mstorch", "torch", "peft"):
            self.recorder.refuse("takes a tensor's address")

    def names(self) -> set[str] | None:
        """The attributes that the call may have read, unless it makes up their names."""
        if any({"getattr", "vars", "__dict__"} & {*code.co_names} for code in self.of_user):
            return None
        names = {name for code in self.codes for name in code.co_names}
        return names | {c for code in self.codes for c in code.co_consts if isinstance(c, str)}


def _home_of(function: object) -> str:
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def _read_unseen(func: object, args: Args) -> list[Tensor]:
    """The tensors whose values a function takes straight from memory, with no kernel."""
    name = getattr(func, "__name__", "")
    if name in _TAKE_LISTS:
        return tensors_in([arg for arg in args if isinstance(arg, (tuple, list))])
    sizes = args[1:2] if name in _TAKE_SIZES else ()
    return [tensor for tensor in sizes if isinstance(tensor, Tensor)]


class _UnseenReads(TorchFunctionMode):
    """For plain tensors. The engine passes on ours with dispatch off, where no mode is asked."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Function, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        for tensor in () if self.recorder.is_paused else _read_unseen(func, args):
            if not isinstance(tensor, ShardedTensor):
                self.recorder.read(tensor)
        return func(*args, **kwargs or {})
