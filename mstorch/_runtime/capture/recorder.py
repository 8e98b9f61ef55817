"""Writing a tape while a call really runs, below the tensors' class and below autograd."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

from ..base import Args, Effect, Function, Kwargs, no_dispatch, tensors_in, user_line
from ..base.generators import draws_by_default
from ..base.kernel_facts import KernelRecorder, is_sized_by_values, kernel_of, written_by
from ..base.torch_private import (
    Overload,
    composite_kernel,
    dispatch_is_off,
    generator_identity,
    in_backward,
    keeps_graph,
)
from ..comm import Relay, Request, exchange, finish_message, start_message
from ..state import local
from .kernels import out_form, quick_form
from .memories import Memories, is_exact
from .tape import (
    Entry,
    Expected,
    HostContext,
    Origin,
    Part,
    Refusal,
    Same,
    Sketch,
    Symbol,
    Tape,
    View,
    mapped,
    views_in,
)

_aten = torch.ops.aten
_LARGEST_CONSTANT = 2**16  # bytes that a tape keeps in place of the kernels that compute them
_LONGEST_READ = 1024  # elements
_LEAST_TOKEN = 2**20  # A token has 62 random bits.
_PLAIN = bool, int, float, str, tuple, list, set, dict
_BARE = start_message, finish_message, exchange  # They need nothing around them.
READS_VALUE = "reads a tensor's value into Python"


def read_values(tensor: Tensor) -> object:
    return Tensor.tolist(tensor)


class Recorder(KernelRecorder):
    """After a refusal it only lets the call finish."""

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self.tape, self.relay = Tape(), relay
        self.memories = Memories(self.tape.memories)
        self.refusal: Refusal | None = None
        self.symbols: dict[int, tuple[Symbol, object]] = {}  # by a token's value, or by id
        self.count = 0  # of the symbols so far
        self.flights: dict[Symbol, Entry] = {}  # the start of each message that is in flight
        self.host: Entry | None = None  # the running host call
        self.messages = 0  # before it

    @property
    def part(self) -> Part:
        return self.tape.parts[-1]

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Paused, and a refusal is kept for later."""
        try:
            with self.paused():
                yield
        except Refusal as refusal:
            self.refusal = self.refusal or refusal.with_traceback(None)

    def refuse(self, reason: str, line: str | None = None) -> None:
        self.refusal = self.refusal or Refusal(reason, line or user_line())

    def __torch_dispatch__(
        self, func: Overload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        with no_dispatch():
            if self.is_paused or self.refusal or func.namespace in ("profiler", "prim"):
                return func(*args, **kwargs)
            # In inference mode, an operator that is made of others arrives in one piece.
            if torch.is_inference_mode_enabled() and (whole := composite_kernel(func)):
                with self:
                    return whole(*args, **kwargs)
            self.is_paused, watcher = True, sys.getprofile()
            sys.setprofile(None)  # It would be told of each of the recorder's own calls.
            try:
                return self._run(func, args, kwargs)
            finally:
                sys.setprofile(watcher)
                self.is_paused = False

    def _run(self, func: Overload, args: Args, kwargs: Kwargs) -> object:
        device = kwargs.get("device")
        if device.type == "meta" if device else any(t.is_meta for t in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:
            with self.noting():
                self._lift(args[0])
            return args[0]
        if func.is_view and not args[0].requires_grad:  # Most operators are, and need no entry.
            return func(*args, **kwargs)
        if in_backward() and not keeps_graph():
            self.relay.ran_backward = True
        entry = None
        with self.noting():
            entry = self._begin(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.refuse("goes on after an operator has failed")
            raise
        if entry:
            with self.noting():
                self._end(entry, func, (args, kwargs), result)
        return result

    def _lift(self, tensor: Tensor) -> None:
        if not self.memories.knows(tensor):
            source = self.memories.constant(tensor)
            made = self.memories.view(tensor, Origin.MADE)
            if (made.strides, made.offset) != (source.strides, 0):
                raise Refusal("takes a strided array for a tensor", user_line())
            entry = Entry(_aten.clone.default, (source,), {}, made, user_line(), [source])
            entry.makes, entry.quick = [made], torch.clone
            self._add_kernel(entry, tensor)

    def _operand(self, item: object) -> object:
        if isinstance(item, torch.Generator):
            return Same(item, generator_identity(item))
        if isinstance(item, UntypedStorage):
            raise Refusal("sets a tensor's memory", user_line())
        if not isinstance(item, Tensor):
            return item
        if item.is_meta:
            return Sketch(item.dtype, tuple(Tensor.size(item)), item.stride())
        return self.memories.view(item)

    def _begin(self, func: Overload, args: Args, kwargs: Kwargs) -> Entry | None:
        if func.is_view:
            self.memories.view(args[0])  # It may be a weight that is only seen here.
            return None
        kernel, line = kernel_of(func), user_line()
        if "c10d" in func.namespace:
            raise Refusal("calls torch.distributed itself", line)
        if is_sized_by_values(func, args, kwargs):
            raise Refusal(
                f"calls {func.overloadpacket.__name__}, whose size depends on values", line
            )
        if kernel.only_reshapes and func is not _aten.resize_.default:
            return None
        operands = tuple(mapped(self._operand, arg) for arg in args)
        options = {name: mapped(self._operand, value) for name, value in kwargs.items()}
        entry = Entry(func, operands, options, None, line, views_in((operands, options)))
        entry.writes = [self.memories.view(tensor) for tensor in written_by(func, args, kwargs)]
        entry.is_random = draws_by_default(func, args, kwargs) or "generator" in kwargs
        return entry

    def _end(self, entry: Entry, op: Overload, call: tuple[Args, Kwargs], result: object) -> None:
        kernel, memories = kernel_of(op), self.memories
        if kernel.reads_value:
            self._add_read(entry, result)
            return
        if [*map(memories.view, written_by(op, *call))] != entry.writes:
            raise Refusal("resizes a tensor", entry.line)
        self._take_result(entry, result)
        is_view = bool(views_in(entry.result)) and not (entry.makes or entry.writes)
        if is_view or kernel.only_reshapes:
            return
        entry.quick = quick_form(op, *call)
        is_pure = not (entry.writes or kernel.is_seeded or op.namespace != "aten")
        is_whole = bool(entry.makes) and entry.makes[0].is_all_of(self.tape.memories[-1])
        if isinstance(result, Tensor) and is_pure and is_whole and not kernel.is_blank:
            entry.into = out_form(op, *call, result)
        self._add_kernel(entry, result)

    def _take_result(self, entry: Entry, result: object) -> None:
        def noted(item: object) -> object:
            if not isinstance(item, Tensor):
                return None
            is_new = not self.memories.knows(item)
            view = self.memories.view(item, Origin.MADE)
            entry.makes += [view] * is_new
            return view

        entry.result = mapped(noted, result)

    def _add_kernel(self, entry: Entry, result: object) -> None:
        assert isinstance(entry.func, Overload)
        memories, kernel = self.tape.memories, kernel_of(entry.func)
        sources = [] if kernel.takes_form else [memories[view.memory] for view in entry.reads]
        is_fixed = not entry.is_random and entry.func.namespace == "aten"
        exact = is_fixed and all(source.is_exact for source in sources)
        is_constant = is_fixed and all(source.value is not None for source in sources)
        for view in entry.writes:
            memories[view.memory].is_exact &= exact
            memories[view.memory].value = None
        for view in entry.makes:
            memories[view.memory].is_exact = exact
        if is_constant and isinstance(result, Tensor) and not (kernel.is_blank or entry.writes):
            self._keep_value(entry, result)
        self.part.entries.append(entry)

    def _keep_value(self, entry: Entry, result: Tensor) -> None:
        for memory in (self.tape.memories[view.memory] for view in entry.makes):
            if memory.size <= _LARGEST_CONSTANT:
                memory.value = result.untyped_storage().clone()

    def _add_read(self, entry: Entry, value: object) -> None:
        """A value that follows from masks and ids is likely to stay, and a replay checks it."""
        sources = [self.tape.memories[view.memory] for view in entry.reads]
        if not all(source.is_exact for source in sources):
            raise Refusal(READS_VALUE, entry.line)
        if any(source.value is None for source in sources):
            entry.result, entry.effect = Expected(value), Effect.READS
            self.part.entries.append(entry)

    def read(self, tensor: Tensor) -> None:
        """Python is about to get a tensor's values, and no kernel will say so."""
        with self.noting():
            if Tensor.numel(tensor) > _LONGEST_READ:
                raise Refusal(READS_VALUE, user_line())
            view = self.memories.view(tensor)
            entry = Entry(read_values, (view,), {}, None, user_line(), [view])
            self._add_read(entry, read_values(tensor))

    def _symbol(self, item: object) -> Symbol | None:
        known = self.symbols.get(item if type(item) is int else id(item))
        return known and known[0]

    def begin_host_call(self, func: Function, effect: Effect, args: Args, kwargs: Kwargs) -> None:
        rank, seen = local.rank, list[View]()

        def operand(item: object) -> object:
            if isinstance(item, torch.nn.Parameter):
                seen.extend([] if getattr(item, "_pending", None) else [self.memories.view(item)])
            elif isinstance(item, Tensor):
                return self.memories.tagged(item)
            elif symbol := self._symbol(item):
                return symbol
            is_own = isinstance(item, (Tensor, torch.nn.Module))
            return Same(item, id(item)) if is_own else item

        step = bool(rank.step), bool(rank.step and rank.step.backward)
        modes = not dispatch_is_off(), torch.is_grad_enabled()
        context = HostContext(rank, rank.pinned, rank.config.text, *step, *modes)
        with self.noting():
            operands = tuple(self._symbol(arg) or mapped(operand, arg) for arg in args)
            options = {name: mapped(operand, value) for name, value in kwargs.items()}
            reads = [*views_in((operands, options)), *seen]
            self.host = Entry(func, operands, options, None, user_line(), reads, effect=effect)
            self.host.context = None if func in _BARE else context
            self.host.writes = [] if effect is Effect.READS else reads
        self.messages, self.is_paused = self.relay.count, True

    def end_host_call(self, result: object) -> None:
        entry, self.host, self.is_paused = self.host, None, False
        if entry is None or entry.effect is Effect.NOTHING:
            return
        entry.communicates = self.relay.count > self.messages
        with self.noting():
            if entry.func is finish_message:
                result = self._land(entry, result)
            self._take_host_result(entry, result)
            if entry.func is start_message:
                self._take_off(entry)
            exact = entry.func in _BARE and all(
                self.tape.memories[view.memory].is_exact for view in entry.reads
            )
            for view in (*entry.writes, *entry.makes):
                memory = self.tape.memories[view.memory]
                memory.is_exact, memory.value = exact and is_exact(view.dtype), None
            self.part.entries.append(entry)

    def _take_host_result(self, entry: Entry, result: object) -> None:
        is_token = type(result) is int and result >= _LEAST_TOKEN
        if tensors_in(result):
            if entry.func is exchange:
                raise Refusal("sends a tensor to other ranks inside an object", entry.line)
            self._take_result(entry, result)
        elif is_token or not (result is None or type(result) in _PLAIN):
            entry.result, self.count = Symbol(self.count), self.count + 1
            self.symbols[result if type(result) is int else id(result)] = entry.result, result
        elif result is not None:
            entry.result = Expected(mapped(lambda item: item, result))

    def _take_off(self, entry: Entry) -> None:
        request = entry.args[1]
        assert isinstance(request, Request) and isinstance(entry.result, Symbol)
        entry.writes = views_in(request.receives or (request.sends if request.scratch else ()))
        entry.args = *entry.args[:2], f"{request.kind} at {entry.line} (replayed)"
        self.flights[entry.result] = entry

    def _land(self, entry: Entry, result: object) -> object:
        """A message uses its tensors until its wait, and the recording keeps them no longer."""
        symbol = entry.args[0]
        if not isinstance(symbol, Symbol) or symbol not in self.flights:
            raise Refusal("waits for a message of an earlier call", entry.line)
        start = self.flights.pop(symbol)
        entry.args, entry.reads, entry.writes = (symbol, start.args[2]), start.reads, start.writes
        self.symbols = {key: pair for key, pair in self.symbols.items() if pair[0] != symbol}
        request = start.args[1]
        return None if isinstance(request, Request) and request.receives else result

    def end_part(self) -> None:
        for entry in self.flights.values():
            self.refuse("leaves a message in flight", entry.line)
        self.symbols = {key: pair for key, pair in self.symbols.items() if type(pair[1]) is int}
