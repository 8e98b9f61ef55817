"""The cheapest ways to call an ATen operator."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from ..base import INTEGERS, Args, Function, Kwargs
from ..base.torch_private import Overload, QuietMode, bindings_of, direct_call, schema_of
from ..state import BoundedCache
from .tape import mapped

_SAMPLED = 512  # elements that are compared one by one, besides the sum of all


class _Reached(Exception):
    """It holds the first operator that a function has called, with its arguments."""


class _FirstOperator(QuietMode):
    def __torch_dispatch__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        raise _Reached(func, args, kwargs or {})


def _identities(value: object) -> object:
    return mapped(lambda item: id(item) if isinstance(item, Tensor) else item, value)


def _reaches(function: Function, op: Overload, args: Args, kwargs: Kwargs) -> bool:
    try:
        with _FirstOperator():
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
