"""A dry run computes on meta tensors that stand for the user's, which stay untouched."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from math import prod
from typing import TypeVar

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import Args, Function, Kwargs, ParallelError, map_tensors, tensors_in, user_line
from ..base.torch_private import is_only_user_of_memory
from ..state import Rank, current
from .deferred_init import deferred_init_of
from .known import Value, ValueTape, host_copy, with_values
from .sharded import Role, ShardedTensor, global_shape, is_sharded, layout_of, pending_of, role_of
from .sketches import SKETCHES

T = TypeVar("T")

SMALL = 4096  # a constant of at most this many elements stays a real tensor

_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_READS |= {"equal", "allclose", "is_nonzero", "__contains__"}
_TAKE_FORM_OF_OTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Twins(dict[int, tuple[Tensor, Tensor]]):
    """By id: a tensor of the user's, which is held to keep that id, and the one in its place."""


class _Rewritten(dict[object, tuple[Value, torch.dtype]]):
    """By storage: all the elements of a small constant that has views and has been written."""


def known_twin(rank: Rank, tensor: Tensor) -> Tensor:
    return rank.caches[Twins].get(id(tensor), (None, tensor))[1] if rank.is_dry_run else tensor


def _like(rank: Rank, tensor: Tensor, layout: Layout | None = None) -> Tensor:
    """A meta tensor like this one: in the same layout if the mesh has the same size."""
    layout = layout or layout_of(tensor)
    layout = layout if layout and layout.world == rank.world else None
    shape = layout.local_shape(rank.index) if layout else global_shape(tensor)
    like = torch.empty(shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    if isinstance(tensor, ShardedTensor):
        like.__class__ = type(tensor)
        vars(like).update(vars(tensor), _layout=layout, _pending=None, _state=copy(tensor._state))
    return like


def new_twin(rank: Rank, tensor: Tensor) -> Tensor:
    """A meta tensor of its own for `tensor`, even if that is a constant or is on meta itself."""
    known = known_twin(rank, tensor)
    if known is tensor or not known.is_meta:
        like, tape = _like(rank, known), rank.caches[ValueTape]
        if type(known) is torch.nn.Parameter:
            like.__class__ = torch.nn.Parameter
        rank.caches[Twins][id(tensor)] = tensor, like
        if not _has_values(known):
            return like
        if (shared := rank.caches[_Rewritten].get(known.untyped_storage())) is None:
            tape.note(like, tape.source(partial(host_copy, known)))
        elif shared[1] == known.dtype:
            tape.note(like, tape.view(shared[0], known))
    return known_twin(rank, tensor)


def input_twin(rank: Rank, tensor: Tensor) -> Tensor:
    """Masks and ids keep their values. Other floats are data, on which no plan should depend."""
    like, tape = new_twin(rank, tensor), rank.caches[ValueTape]
    if (value := tape.find(like)) and _is_mask_or_ids(tensor):
        tape.note_input(like, value)
    else:
        tape.note(like, None)
    return like


def _is_mask_or_ids(tensor: Tensor) -> bool:
    if tensor.numel() > 1 and not any(tensor.stride()):  # It only stands for a shape.
        return False
    if not tensor.is_floating_point():
        return not tensor.is_complex()
    lowest = torch.finfo(tensor.dtype).min
    parts = tensor.flatten()[:64], tensor  # Data fails in the first.
    return tensor.itemsize > 1 and all(((t == 0) | (t == 1) | (t <= lowest)).all() for t in parts)


def _has_values(tensor: Tensor) -> bool:
    """Whether it is a constant, of any size, that this rank holds all of."""
    is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
    is_partial = is_sharded(tensor) or pending_of(tensor) or hasattr(tensor, "_local_tensor")
    return not (is_weight or is_partial or tensor.is_meta) and tensor.layout is torch.strided


def global_value(rank: Rank, tensor: Tensor) -> Tensor:
    """A copy of what a meta tensor of a dry run would hold."""
    tape = rank.caches[ValueTape]
    if not (value := tape.find(known_twin(rank, tensor))):
        raise without_values("The line")
    return tape.computed(value).clone()


def same_value(rank: Rank, tensor: Tensor, other: Tensor) -> None:
    """`tensor` is all of `other` under another name."""
    if rank.is_dry_run:
        rank.caches[ValueTape].note(tensor, rank.caches[ValueTape].find(known_twin(rank, other)))


def same_rows(rank: Rank, tensor: Tensor, other: Tensor, rows: slice) -> None:
    if rank.is_dry_run and tensor.is_meta:
        tape = rank.caches[ValueTape]
        whole = tape.find(known_twin(rank, other))
        tape.record((Tensor.__getitem__, (other, rows), {}), [whole], [tensor], [])


def share_values(rank: Rank, part: Rank) -> None:
    """Let the dry run of a sub-mesh know what that of the whole mesh does."""
    for kind in (ValueTape, _Rewritten):
        part.caches[kind] = rank.caches[kind]


def twin_in(part: Rank, tensors: Sequence[Tensor], layout: Layout | None) -> Tensor:
    """What stands for a tensor in a sub-mesh's dry run. `tensors` are it and its outer twin."""
    twins, outer = part.caches[Twins], tensors[-1]
    if id(outer) not in twins:
        like = _like(part, outer, layout)
        twins.update({id(tensor): (tensor, like) for tensor in tensors})
        part.caches[ValueTape].note(like, part.caches[ValueTape].find(outer))
    return twins[id(outer)][1]


def _operand_values(rank: Rank, func: Function, tensors: Sequence[Tensor]) -> list[Value | None]:
    tape, name = rank.caches[ValueTape], getattr(func, "__name__", "")
    values: list[Value | None] = []
    for i, tensor in enumerate(twin(rank, tensor) for tensor in tensors):
        if name in _TAKE_FORM_OF_OTHER if i else name.endswith("_like"):
            values.append(tape.stand_in(tensor))
        elif tensor.is_meta:
            values.append(tape.find(tensor))
        else:  # A small constant, which may yet be written.
            values.append(Value(tensor=host_copy(tensor)) if _has_values(tensor) else None)
    return values


def taped(
    rank: Rank, call: tuple[Function, Args, Kwargs], written: Sequence[Tensor], run: Callable[[], T]
) -> T:
    """Run an operator of a dry run, and note how to compute what it gives and writes."""
    tape, given = rank.caches[ValueTape], tensors_in(call[1:])
    if tape.running is not None:  # It is a part of another operator.
        return run()
    for tensor in written:
        _keep_views_in_step(rank, twin(rank, tensor))
    values = tape.running = _operand_values(rank, call[0], given)
    were_real = [not twin(rank, tensor).is_meta for tensor in given]
    try:
        result = run()
    finally:
        tape.running = None
    for i, tensor in enumerate(given):
        if were_real[i] and (now := known_twin(rank, tensor)).is_meta:  # It has been written.
            tape.note(now, values[i])
    results = tensors_in(result)
    made = [None if not t.is_meta or any(t is old for old in given) else t for t in results]
    tape.record(call, values, made, [known_twin(rank, tensor) for tensor in written])
    return result


def twin(rank: Rank, tensor: Tensor) -> Tensor:
    """What to use for a tensor. That is itself in a real run, and so is a small constant."""
    if not rank.is_dry_run:
        return tensor
    known = known_twin(rank, tensor)
    stays = known.is_meta or (_is_constant(known) and not _is_rewritten(rank, known))
    return known if stays else new_twin(rank, tensor)


def _is_rewritten(rank: Rank, tensor: Tensor) -> bool:
    rewritten = rank.caches[_Rewritten]
    return bool(rewritten) and _has_values(tensor) and tensor.untyped_storage() in rewritten


def _keep_views_in_step(rank: Rank, target: Tensor) -> None:
    """A write must reach a constant's base and views too, so from now on the tape has them all."""
    if not _has_values(target) or role_of(target) is Role.HOST_COUNTER:
        return
    count = target.untyped_storage().nbytes() // target.itemsize
    if count <= SMALL and not is_only_user_of_memory(target):
        whole = Value(tensor=host_copy(target.as_strided((count,), (1,), 0)))
        rank.caches[_Rewritten][target.untyped_storage()] = whole, target.dtype


def operands(rank: Rank, tensors: Sequence[Tensor], inplace: bool, placed: bool) -> list[Tensor]:
    """The tensors on which to run an operator. Constants keep their values among themselves."""
    twins = [twin(rank, tensor) for tensor in tensors]
    if placed or any(t.is_meta for t in twins):
        if inplace and not twins[0].is_meta:
            twins[0] = new_twin(rank, tensors[0])
        return [t if t.is_meta else _like(rank, t) for t in twins]
    if inplace and twins[0] is tensors[0]:
        twins[0] = torch.clone(tensors[0])
        rank.caches[Twins][id(tensors[0])] = tensors[0], twins[0]
    return twins


def compute(func: Function, /, *args: object, **kwargs: object) -> object:
    """A torch call in a dry run."""
    name, tensors = getattr(func, "__name__", ""), tensors_in((args, kwargs))
    if not any(tensor.is_meta for tensor in tensors):
        return func(*args, **kwargs)
    if name in ("cpu", "cuda", "to"):
        dtypes = [v for v in (*args[1:], *kwargs.values()) if isinstance(v, torch.dtype)]
        dtype = dtypes[0] if dtypes else tensors[-1].dtype
        return tensors[0].to(dtype, copy=bool(kwargs.get("copy")))
    if name not in _READS:
        with suppress(_NoValues):
            return _attempt(SKETCHES.get(name, func), args, kwargs)
    with suppress(_NoValues):
        return _from_values(func, args, kwargs)
    raise without_values(f"{name.strip('_')} at")


class _NoValues(Exception):
    """A kernel cannot run on meta tensors."""


def without_values(what: str) -> ParallelError:
    return ParallelError(
        f"{what} {user_line()} needs a tensor's values. A dry run has only shapes, but for masks, "
        "integer inputs and what follows from them and constants alone. Run the net under "
        "mstorch.simulate instead."
    )


def _attempt(func: Function, args: Args, kwargs: Kwargs) -> object:
    try:
        return func(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
            raise _NoValues from error
        raise


def _from_values(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Run a kernel with the values that are known. They may be no more than its sizes."""
    tape, tensors = current().caches[ValueTape], tensors_in((args, kwargs))
    if len(tape.running or ()) != len(tensors):
        raise _NoValues
    known = (tape.computed(value) if value else None for value in tape.running or ())
    # Copies, since the tape does the writing.
    given = [t if v is None or v.shape != t.shape else v.clone() for t, v in zip(tensors, known)]
    if getattr(func, "__name__", "") in _READS and any(tensor.is_meta for tensor in given):
        raise _NoValues
    result = _attempt(func, *with_values(args, kwargs, given))
    originals = dict(zip(map(id, given), tensors))
    return map_tensors(lambda t: originals[id(t)] if id(t) in originals else t.to("meta"), result)


def create(func: Function, args: Args, kwargs: Kwargs) -> object:
    """A factory's result in a dry run: real if it is small."""
    try:
        sketch = func(*args, **{**kwargs, "device": "meta"})
    except (TypeError, RuntimeError):  # It is no factory.
        return func(*args, **kwargs)
    large = isinstance(sketch, Tensor) and (sketch.numel() > SMALL or sketch.requires_grad)
    made, tape = sketch if large else func(*args, **kwargs), current().caches[ValueTape]
    if isinstance(made, Tensor) and made.is_meta and not made.requires_grad:
        tape.record((func, args, kwargs), [], [made], [])
    return made


def _is_constant(tensor: Tensor) -> bool:
    if role_of(tensor) is Role.HOST_COUNTER:
        return True
    variable = tensor.requires_grad or getattr(tensor, "_is_param", False) or is_sharded(tensor)
    return not (variable or deferred_init_of(tensor)) and prod(global_shape(tensor)) <= SMALL
