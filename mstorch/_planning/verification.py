"""Comparing a network on simulated ranks with the same network on one device."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.base import (
    IndexRangeError,
    ParallelError,
    accumulator,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
    with_tensors,
)
from .._runtime.comm import SoloTransport
from .._runtime.dispatch import OpEvent, resolve
from .._runtime.manual import ManualCollective
from .._runtime.redistribute import SparseGrad
from .._runtime.state import LOCAL_VIEW_MODES, Rank, acting_as, current, new_rank
from .._runtime.step import dataset_counts, gradients, options_of, reachable, simulate, tagged_like
from .._runtime.tensor import DeferredInit, ShardedTensor, is_sharded, layout_of, replace_data, tag
from .auto_sharding import call_root
from .dry_run import planned_position
from .observer import PlanWriter
from .report import Op

# Relative to the largest value of a tensor: room for a reordered sum, and no more.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass
class Report:
    """What `verify` found. If not `ok`, `op` and `source` name the first operator that differs."""

    ok: bool
    message: str
    op: str | None = None
    source: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


class _NoMeaning(IndexRangeError, NotImplementedError):
    """The inputs have no result on one device, so no strategy is to blame."""


@dataclass
class _TracedOp:
    op: Op
    inputs: list[Any]
    outputs: list[Any]
    values: list[Tensor] = field(default_factory=list)


class _OpCollector(PlanWriter):
    """Refuses programs in the local view, and with `keep` remembers every operator's tensors."""

    def __init__(self, rank: Rank, keep: bool) -> None:
        super().__init__(rank)
        self.keep = keep
        self.coarsest = torch.float64
        self.traced: list[_TracedOp] = []
        self.grads: dict[int, Any] = {}

    def handle(self, event: object) -> None:
        if isinstance(event, ManualCollective):
            raise NotImplementedError(
                f"verify cannot check the {event.name} at {user_line()}: a program with "
                "hand-written collectives has no meaning on one device."
            )
        super().handle(event)

    def computed(self, event: OpEvent) -> Op | None:
        op, inputs, outputs = super().computed(event), event.inputs, tensors_in(event.result)
        for out in outputs:
            self.coarsest = max(self.coarsest, out.dtype, key=lambda d: _TOLERANCE.get(d, 0))
        in_backward = self.rank.step and self.rank.step.backward
        is_ours = any(isinstance(t, ShardedTensor) for t in outputs)
        if op and self.keep and is_ours and not in_backward:
            self.traced.append(_TracedOp(op, list(inputs), outputs))
            for tensor in (*inputs, *outputs):
                is_tracked = tensor.requires_grad and isinstance(tensor, ShardedTensor)
                if is_tracked and id(tensor) not in self.grads:
                    self.grads[id(tensor)] = None
                    tensor.register_hook(partial(self.grads.__setitem__, id(tensor)))
        return op


class _Shard(NamedTuple):
    """A rank's shard of a value. Gathering each value on every rank could fill the memory."""

    shard: Tensor
    box: Any
    shape: tuple[int, ...]


@dataclass
class _Outcome:
    values: dict[str, _Shard]
    tracer: _OpCollector
    grads: list[list[Tensor | None]]  # of each traced operator's inputs


def _gathered(value: Any) -> Tensor:
    value = value.to_dense() if not isinstance(value, Tensor) or value.is_sparse else value
    return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().cpu().clone()


def _shard(value: Any) -> _Shard:
    if not (isinstance(value, ShardedTensor) and is_sharded(value)) or value.is_sparse:
        full = _gathered(value)
        return _Shard(full, ..., tuple(full.shape))
    layout, shard = value.sharding, value.to_local()  # type: ignore[attr-defined]
    return _Shard(shard.detach(), layout.box(current().index), layout.shape)


def _results(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in _results(item)]
    return [value] if hasattr(value, "to_dense") else []


def _cpu_copy(tensor: Any) -> Any:
    """A full copy, lazy if the tensor is."""
    result = copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()
    pending = getattr(result, "_pending", None)
    if layout_of(tensor) or tensor.device.type != "cpu":
        lazy = isinstance(pending, DeferredInit)
        data = (
            torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) if lazy else _gathered(tensor)
        )
        with no_dispatch():
            replace_data(result, data, None)
        if lazy:
            result._pending = pending
    if result.requires_grad:
        result.grad = None
    return result


def _copy(net: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that also reaches into closures, such as those of gradient functions."""
    pairs: list[tuple[CellType, CellType]] = []
    for fn in reachable(net).functions:
        if fn.__closure__:
            cells = tuple(CellType() for _ in fn.__closure__)
            twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
            twin.__kwdefaults__, memo[id(fn)] = fn.__kwdefaults__, twin
            pairs += zip(fn.__closure__, cells)
    for cell, twin_cell in pairs:
        with suppress(ValueError):  # A variable may have no value yet.
            value = cell.cell_contents
            holds = isinstance(value, FunctionType) or reachable(value).tensors
            twin_cell.cell_contents = copy.deepcopy(value, memo) if holds else value
    return copy.deepcopy(net, memo)


def _template(net: Any) -> Any:
    originals = reachable(net).tensors
    template = _copy(net, {id(t): _cpu_copy(t) for t in originals.values()})
    known = set(map(id, originals.values()))
    for name, tensor in reachable(template).tensors.items():
        if id(tensor) in known and isinstance(tensor, torch.nn.Parameter):
            raise ParallelError(
                f"verify at {user_line()} cannot copy {name}, which a function reaches as a "
                "global. Make it an attribute of a Cell, and pass that Cell."
            )
    return template


def _cotangent(index: int, out: Any) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(str(index).encode()))
    return torch.randn(tuple(out.shape), generator=generator).to(out.dtype)


def _jitter(tensors: list[Any]) -> None:
    """Change the last bits of the values, to learn how much rounding matters to this net."""
    with torch.no_grad():
        for i, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                tensor.mul_(1 + 2 * torch.finfo(tensor.dtype).eps * _cotangent(i, tensor))


def _widen(rank: Rank, tensors: list[Any]) -> None:
    """The same values in float64."""
    with no_dispatch(), torch.no_grad():
        for tensor in tensors:
            if tensor.is_floating_point():
                replace_data(tensor, resolve(rank, tensor).double(), None)


class _Trial(NamedTuple):
    """How to run a copy of the net."""

    template: Any
    inputs: Any  # the arguments and the keywords
    differentiate: bool = False
    keep: bool = False  # every operator's tensors
    jitter: bool = False
    in_float64: bool = False


def _gradients(outputs: list[Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Under a random cotangent."""
    roots = [(i, t) for i, t in enumerate(outputs) if getattr(t, "requires_grad", False)]
    seeds, values = [_cotangent(*root) for root in roots], {}
    found = gradients([t for _, t in roots], seeds, list(asked.values())) if roots else []
    with no_dispatch():
        for name, (grad, leaf) in zip(asked, found):
            if grad is not None:
                grad = grad.dense(leaf.shape) if isinstance(grad, SparseGrad) else grad
                values[f"the gradient of {name}"] = tagged_like(grad, leaf)
    return values


def _run(trial: _Trial) -> _Outcome:
    rank, net = current(), _copy(trial.template, {})
    tracer = _OpCollector(rank, trial.keep)
    held = {getattr(t, "name", None) or path: t for path, t in reachable(net).tensors.items()}
    leaves = [t.clone() for t in tensors_in(trial.inputs)]
    if trial.in_float64:
        _widen(rank, [*leaves, *held.values()])
    if trial.jitter:
        _jitter([*leaves, *held.values()])
    for leaf in leaves:
        leaf.requires_grad_(trial.differentiate and leaf.is_floating_point())
    with tracer.observing():
        args, kwargs = with_tensors(trial.inputs, [tag(t.clone(), None) for t in leaves])
        outputs = _results(call_root(net, net, args, kwargs))
        values = {f"output {i}": out for i, out in enumerate(outputs)}
        if trial.differentiate:
            values |= _gradients(outputs, {f"input {i}": t for i, t in enumerate(leaves)} | held)
    values |= {f"{name} afterwards": tensor for name, tensor in held.items()}
    grads = []
    for step in tracer.traced:
        step.values = [_gathered(out) for out in step.outputs]
        seen = (tracer.grads.get(id(t)) for t in step.inputs)
        grads.append([None if grad is None else _gathered(grad) for grad in seen])
    return _Outcome({name: _shard(value) for name, value in values.items()}, tracer, grads)


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs_().max()) if values.numel() else 0.0


def _room(want: Tensor, coarsest: torch.dtype, jittered: Tensor | None = None) -> float:
    """By how much rounding may change an element."""
    if not want.is_floating_point():
        return 0
    largest = _largest(want)
    room = _TOLERANCE[coarsest] * max(largest, 1e-3)
    if jittered is not None and jittered.shape == want.shape:
        # Capped, because breaking a tie can change a result by any amount.
        room += min(20 * _largest(jittered - want), 0.05 * max(largest, 1))
    return room


class _Problem(NamedTuple):
    text: str
    may_be_rounding: bool = False  # Another shape, type, infinity or NaN is never excused.


def _gap(got: Tensor, want: Tensor, room: float) -> _Problem | None:
    if torch.equal(got, want):
        return None
    if not want.is_floating_point():
        return _Problem(f"differs in {int((got != want).sum())} places", True)
    got, want = (t.to(accumulator(t.dtype)) for t in (got, want))
    close = torch.isclose(got, want, rtol=0, atol=room, equal_nan=True)
    if close.all():
        return None
    error = float((got - want)[~close].abs().max())
    text = f"differs by up to {error:.3g} on values up to {_largest(want):.3g}"
    return _Problem(text, math.isfinite(error))


def _shard_difference(got: _Shard | None, want: _Shard | None, room: float) -> _Problem | None:
    if got is None or want is None:
        present = want or got
        return _Problem("is missing") if present and present.shard.any() else None
    if (got.shape, got.shard.dtype) != (want.shape, want.shard.dtype):
        return _Problem(
            f"is {got.shard.dtype} {got.shape} instead of {want.shard.dtype} {want.shape}"
        )
    return _gap(got.shard, want.shard[got.box], room)


def _difference(got: Tensor | None, want: Tensor | None, coarsest: torch.dtype) -> _Problem | None:
    parts = (None if t is None else _Shard(t, ..., tuple(t.shape)) for t in (got, want))
    return _shard_difference(next(parts), next(parts), 0 if want is None else _room(want, coarsest))


def _first_difference(
    ranks: Sequence[_Outcome], one: _Outcome, jittered: _Outcome
) -> _Problem | None:
    for name in {**one.values, **ranks[0].values}:
        want, other = one.values.get(name), jittered.values.get(name)
        room = _room(want.shard, one.tracer.coarsest, other.shard if other else None) if want else 0
        for index, outcome in enumerate(ranks):
            if problem := _shard_difference(outcome.values.get(name), want, room):
                return problem._replace(text=f"On rank {index}, {name} {problem.text}")
    return None


def _culprit(ranks: Sequence[_Outcome], one: _Outcome) -> tuple[Op, str] | None:
    """The first operator whose result differs, or else the last whose gradient does."""
    steps = range(min(len(outcome.grads) for outcome in (one, *ranks)))
    for step in steps:
        for outcome in ranks:
            got, want = outcome.tracer.traced[step], one.tracer.traced[step]
            if any(_difference(a, b, one.tracer.coarsest) for a, b in zip(got.values, want.values)):
                return got.op, "result"
    for step in reversed(steps):
        for outcome in ranks:
            pairs = zip(outcome.grads[step], one.grads[step])
            if any(_difference(a, b, one.tracer.coarsest) for a, b in pairs):
                return outcome.tracer.traced[step].op, "gradient"
    return None


def verify(net: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
    """Run CPU copies of `net` on `device_num` simulated ranks and on one device, and compare.

    It compares the outputs, the gradients under a random cotangent (unless the net runs backward
    itself) and the parameters afterwards. A difference is checked again in float64 before it is
    reported. If the net's parameters are sharded already, every rank must call this.

    Args:
        net: A Cell, a parallelized Module or a function.
        inputs: The global batch, unless `dataset_strategy` was set.
        keywords: Passed to `net`.

    Returns:
        A report that is true if the numbers agree. Otherwise its `op` and `source` name the first
        operator that differs.

    Raises:
        NotImplementedError: One device has no result to compare with, as in `data_parallel` mode.

    Example:
        >>> import torch, mstorch as ms
        >>> ms.set_auto_parallel_context(device_num=3)
        >>> model = ms.parallelize(torch.nn.Sequential(torch.nn.Linear(8, 8)), {"0": "rowwise"})
        >>> print(ms.verify(model, torch.randn(4, 8)))
        3 ranks give the numbers of one device.
    """
    with current().under(options_of(net)):
        return _verify(current(), net, (inputs, keywords))


class _Runner:
    """Runs trials on one device and on the mesh, whatever is going on in the caller's rank."""

    def __init__(self, parent: Rank) -> None:
        self.parent, self.world = parent, planned_position(parent)[1]

    def _simulate(self, trial: _Trial, world: int, **options: Any) -> list[_Outcome]:
        host = new_rank(
            SoloTransport(), {**options, "is_trial": True}, self.parent.context.settings
        )
        with acting_as(host), torch.enable_grad():
            return simulate(partial(_run, trial), world)

    def alone(self, trial: _Trial) -> _Outcome:
        # To be compared operator by operator, it must be taken apart as on the mesh.
        return self._simulate(trial, 1, decomposes=trial.keep)[0]

    def on_mesh(self, trial: _Trial) -> list[_Outcome]:
        own = {"device_num": self.world, "dataset_strategy": "full_batch"}
        return self._simulate(trial, self.world, **{**self.parent.config.options, **own})

    def difference(self, trial: _Trial) -> _Problem | None:
        one, jittered = self.alone(trial), self.alone(trial._replace(jitter=True))
        return _first_difference(self.on_mesh(trial), one, jittered)

    def agree_in_float64(self, trial: _Trial) -> bool:
        """A ReLU's input within rounding of 0, say, changes a whole row of a gradient."""
        try:
            return self.difference(trial._replace(in_float64=True)) is None
        except (RuntimeError, TypeError, ValueError):  # The net insists on its own types.
            return False


def _full_batch(parent: Rank, inputs: Any, world: int) -> Any:
    """The global inputs, where those given are one rank's slices."""
    given, config = tensors_in(inputs), parent.config.with_options(is_trial=True)
    counts = config.global_view and dataset_counts(config, [tuple(t.shape) for t in given], world)
    if not counts:
        return inputs
    return with_tensors(inputs, [t.repeat(c) if c else t for t, c in zip(given, counts)])


def _verify(parent: Rank, net: Any, inputs: Any) -> Report:
    if (mode := parent.config.mode) in LOCAL_VIEW_MODES:
        raise NotImplementedError(
            f"verify at {user_line()} cannot check a {mode} program: each rank has its own "
            "tensors, so it has no meaning on one device. Use semi_auto_parallel."
        )
    if reachable(net).adasum_weights:
        raise NotImplementedError(
            f"verify at {user_line()} cannot check a step with AdaSum: its result depends on which "
            "host has which rows, so it has no meaning on one device. Verify the step without it."
        )
    runner, template = _Runner(parent), _template(net)
    trial = _Trial(template, _full_batch(parent, map_tensors(_gathered, inputs), runner.world))
    try:
        trial = trial._replace(differentiate=not runner.alone(trial).tracer.saw_backward)
    except IndexRangeError as error:
        raise _NoMeaning(
            f"{error} One device refuses this too: there is nothing to verify."
        ) from None
    agreement = f"{runner.world} ranks give the numbers of one device"
    if (problem := runner.difference(trial)) is None:
        return Report(True, f"{agreement}.")
    if problem.may_be_rounding and runner.agree_in_float64(trial):
        return Report(
            True, f"{agreement} in float64. {problem.text} in the net's own types, by rounding."
        )
    if parent.config.stages > 1:  # No rank runs all operators.
        return Report(False, f"{problem.text}. With one stage, verify names the operator.")
    trial = trial._replace(keep=True)
    found = _culprit(runner.on_mesh(trial), runner.alone(trial))
    if found is None:
        return Report(False, f"{problem.text}, though every operator agrees.")
    op, what = found
    cause = f"The first {what} that differs is that of {op.name} at {op.source}."
    return Report(False, f"{problem.text}.\n{cause}", op.name, op.source)
