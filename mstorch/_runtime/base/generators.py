"""The states of torch's generators as values, and random operators that use another generator."""

import ctypes
import sys
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .host_calls import Effect, host_call
from .pytree import Args, Function, Kwargs, tensors_in
from .torch_private import (
    SEED_BYTES,
    Overload,
    QuietMode,
    argument_types,
    composite_kernel,
    no_dispatch,
)


class State(NamedTuple):
    seed: int  # of the host's generator, which only reports it
    host: bytes  # the rest of that generator
    gpu: bytes = b""

    @property
    def gpu_seed(self) -> int:
        return int.from_bytes(self.gpu[:SEED_BYTES], sys.byteorder)

    def host_tensor(self) -> Tensor:
        return _tensor(self.seed.to_bytes(SEED_BYTES, sys.byteorder) + self.host)

    def generator(self) -> torch.Generator:
        return torch.Generator("cpu").set_state(self.host_tensor())


# These run no kernel. That would let another thread draw between reading a state and writing it.


def _tensor(data: bytes) -> Tensor:
    with no_dispatch():
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _bytes(state: Tensor) -> bytes:
    with no_dispatch():
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def state_of(generator: torch.Generator, gpu: bytes = b"") -> State:
    data = _bytes(generator.get_state())
    return State(int.from_bytes(data[:SEED_BYTES], sys.byteorder), data[SEED_BYTES:], gpu)


def _gpu(device: torch.device) -> torch.device:
    """A rank that works on the CPU may still have been given tensors on the current GPU."""
    return device if device.type == "cuda" else torch.device("cuda")


def get_state(device: torch.device) -> State:
    """The state of the global generators."""
    has_gpu = device.type == "cuda" or torch.cuda.is_initialized()
    gpu = _bytes(torch.cuda.get_rng_state(_gpu(device))) if has_gpu else b""
    return state_of(torch.default_generator, gpu)


def set_state(device: torch.device, state: State) -> None:
    torch.default_generator.set_state(state.host_tensor())
    if state.gpu:
        torch.cuda.set_rng_state(_tensor(state.gpu), _gpu(device))


@lru_cache(maxsize=1024)
def _with_generator(func: Overload) -> Function | None:
    """The overload of an ATen operator that takes a generator besides the same arguments."""
    wanted, packet = (
        argument_types(func) | {"generator": "Optional[Generator]"},
        func.overloadpacket,
    )
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if argument_types(overload) == wanted), None)


def draws_by_default(func: Overload, args: Args, kwargs: Kwargs) -> bool:
    """Whether this call takes numbers from a global generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = dict(zip(argument_types(func), args), **kwargs)
    rates = [given.get(name) for name in ("dropout_p", "dropout") if name in argument_types(func)]
    return given.get("generator") is None and all(rates)


class DrawsFrom(QuietMode):
    """Under it, torch's random operators go on from `state`, unless they are given a generator."""

    def __init__(self, state: State, device: torch.device) -> None:
        super().__init__()
        self.generator, self.gpu, self.device = state.generator(), state.gpu, device

    def state(self) -> State:
        return state_of(self.generator, self.gpu)

    def __torch_dispatch__(
        self, func: Overload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with no_dispatch():
            if draws_by_default(func, args, kwargs or {}):
                return self._draw(func, args, kwargs or {})
            return func(*args, **kwargs or {})

    @host_call(Effect.DRAWS)
    def _draw(self, func: Overload, args: Args, kwargs: Kwargs) -> object:
        given = dict(zip(argument_types(func), args), **kwargs)
        first = next(iter(tensors_in(args)), None)
        device = given.get("device") or (torch.device("cpu") if first is None else first.device)
        if device.type == "cpu" and (overload := _with_generator(func)):
            return overload(*args, **{**kwargs, "generator": self.generator})
        if kernel := composite_kernel(func):  # In inference mode, these arrive in one piece.
            with self:
                return kernel(*args, **kwargs)
        if device.type == "cpu" and func is not torch.ops.aten.native_dropout.default:
            return func(*args, **kwargs)  # Fused attention has no dropout on the CPU.
        return self._lend(func, args, kwargs, device.type == "cpu")

    def _lend(self, func: Function, args: Args, kwargs: Kwargs, on_host: bool) -> object:
        """For a kernel that knows only the global generator, which gets this state meanwhile."""
        own = get_state(self.device)
        set_state(self.device, self.state() if on_host else own._replace(gpu=self.gpu))
        try:
            return func(*args, **kwargs)
        finally:
            after = get_state(self.device)
            set_state(self.device, own if on_host else after._replace(gpu=own.gpu))
            self.generator, self.gpu = after.generator() if on_host else self.generator, after.gpu
