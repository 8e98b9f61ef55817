"""What a tape needs to know of an ATen operator, and the cheapest ways to call it."""

from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import INTEGERS, Args, Function, Kwargs, tensors_in
from ..base.torch_private import Overload, QuietMode, bindings_of, direct_call, schema_of
from ..state import BoundedCache
from .tape import mapped

_STATISTICS = "running_mean", "running_var"  # Norms change these, and no schema says so.
_BLANKS = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
_FILLED_LIKE = "zeros_like ones_like full_like new_zeros new_ones new_full"
_SAMPLED = 512  # elements that are compared one by one, besides the sum of all
_READS = "_local_scalar_dense equal allclose is_nonzero"
_SIZED_BY_VALUES = "_unique _unique2 unique_dim unique_consecutive _pack_padded_sequence _ctc_loss"


class Kernel(NamedTuple):
    written: tuple[tuple[int, str], ...]  # the positions and names of what it changes
    is_blank: bool  # it only allocates
    takes_form: bool  # it reads the shape and type of its argument, and no value
    reads_value: bool  # into Python
    is_seeded: bool
    only_reshapes: bool  # in place


@cache
def kernel_of(op: Overload) -> Kernel:
    name, arguments = op.overloadpacket.__name__, schema_of(op).arguments
    written = tuple(
        (i, arg.name)
        for i, arg in enumerate(arguments)
        if (arg.alias_info and arg.alias_info.is_write)
        or (arg.name in _STATISTICS and "backward" not in name)
    )
    return Kernel(
        written,
        is_blank=name in _BLANKS.split(),
        takes_form=name in (*_BLANKS.split(), *_FILLED_LIKE.split()),
        reads_value=name in _READS.split(),
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
        only_reshapes=torch.Tag.inplace_view in op.tags,
    )


def written_by(op: Overload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    places = kernel_of(op).written
    if places and places[0][1] in _STATISTICS:
        given = dict(zip((arg.name for arg in schema_of(op).arguments), args), **kwargs)
        places = places if given.get("training", True) else ()
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


def is_sized_by_values(op: Overload, args: Args, kwargs: Kwargs) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    is_tagged = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return is_tagged or op.overloadpacket.__name__ in _SIZED_BY_VALUES.split()


class _Reached(Exception):
    """It holds the first operator that a function has called, with its arguments."""


class _Probe(QuietMode):
    def __torch_dispatch__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        raise _Reached(func, args, kwargs or {})


def _identities(value: object) -> object:
    return mapped(lambda item: id(item) if isinstance(item, Tensor) else item, value)


def _reaches(function: Function, op: Overload, args: Args, kwargs: Kwargs) -> bool:
    try:
        with _Probe():
            function(*args, **kwargs)
    except _Reached as reached:
        return _identities(reached.args) == _identities((op, tuple(args), kwargs))
    except (TypeError, RuntimeError):
        pass
    return False


def _kind(item: object) -> object:
    """Python's parser may take a tensor of no dimensions for a number."""
    return (Tensor, item.ndim > 0, item.dtype) if isinstance(item, Tensor) else type(item)


def _form(item: object) -> object:
    if isinstance(item, Tensor):
        return item.dtype, item.device, item.shape, item.stride()
    return float if isinstance(item, float) else item


_quick: BoundedCache[object, Function] = BoundedCache()
_into: BoundedCache[object, tuple[Function, str] | None] = BoundedCache()


def quick_form(op: Overload, args: Args, kwargs: Kwargs) -> Function:
    """torch's own function, if it leads to just this operator."""
    key = op, repr(mapped(_kind, (args, kwargs)))
    if key not in _quick:
        reaching = (f for f in bindings_of(op) if _reaches(f, op, args, kwargs))
        _quick.put(key, next(reaching, direct_call(op)))
    return _quick.get(key, op)


@cache
def _out_overload(op: Overload) -> tuple[Overload, str] | None:
    """One with a kernel of its own. Those that torch generates compute and then copy."""
    wanted = [(arg.name, str(arg.type)) for arg in schema_of(op).arguments]
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        arguments = schema_of(other).arguments
        outs = [arg.name for arg in arguments if arg.is_out]
        rest = [(arg.name, str(arg.type)) for arg in arguments if not arg.is_out]
        if len(outs) == 1 and rest == wanted and torch.Tag.generated not in other.tags:
            return other, outs[0]
    return None


def _copy(source: Tensor, *, out: Tensor, **_: object) -> Tensor:
    return Tensor.copy_(out, source)


def out_form(
    op: Overload, args: Args, kwargs: Kwargs, result: Tensor
) -> tuple[Function, str] | None:
    """A form that writes to a given tensor. Some are wrong, so each must give the same bits."""
    key = op, repr(mapped(_form, (args, kwargs)))
    if key not in _into:
        forms: list[tuple[Function, str]] = []
        if op in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default):
            forms = [(_copy, "out")] if args[0].device == result.device else []
        elif found := _out_overload(op):
            quick = quick_form(op, args, kwargs)
            forms = [(quick, "out")] if quick in bindings_of(op) else []
            forms.append((direct_call(found[0]), found[1]))
        # The losses' forms resize their one number, and warn.
        is_checkable = result.numel() > 1 and result.itemsize in INTEGERS
        agreeing = (f for f in forms if is_checkable and _agrees(f, op, (args, kwargs), result))
        _into.put(key, next(agreeing, None))
    return _into.get(key)


def _fingerprint(bits: Tensor) -> Tensor:
    count = bits.numel()
    places = torch.arange(min(count, _SAMPLED), device=bits.device) * (2**31 - 1) % count
    return torch.cat([bits.take(places), bits.sum(dtype=bits.dtype)[None]])


def _agrees(
    form: tuple[Function, str], op: Overload, call: tuple[Args, Kwargs], result: Tensor
) -> bool:
    """The result is computed again in its own place, since a second would raise the peak."""
    (function, word), (args, kwargs) = form, call
    bits, room = result.view(INTEGERS[result.itemsize]), torch.detach(result)
    wanted = _fingerprint(bits)
    bits.fill_(85)
    with suppress(TypeError, RuntimeError):
        function(*args, **kwargs, **{word: room})
        is_kept = (room.shape, room.stride()) == (result.shape, result.stride())
        if is_kept and torch.equal(_fingerprint(bits), wanted):
            return True
    result.copy_(op(*args, **kwargs))
    return False
