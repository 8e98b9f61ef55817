"""What one device would make of a call's results: views or copies, and with which strides."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..._sharding.signature import Dim, Signature
from ..base import Args, Function, Kwargs, map_tensors, tensors_in, with_tensors
from ..base.torch_private import shares_storage
from ..tensor import Geometry, geometry, global_shape
from .rule import Rule

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Aliasing(NamedTuple):
    geometries: Sequence[Geometry | None] = ()  # of the results; a view's offset is within its base
    is_view: bool = False  # the results share the first input's memory
    is_input: bool = False  # the result is that input itself, unless it has another type or device
    must_copy: bool = False  # the kernel may return a view of a shard, where one device copies


NO_ALIASING = Aliasing()


def _geometry(tensor: Tensor) -> Geometry:
    """Only what a plan's key holds may count, and that has no offset or strides of a replica."""
    given = getattr(tensor, "_geometry", None)
    return Geometry(given.strides if given else geometry.contiguous_strides(global_shape(tensor)))


def predict(
    func: Function,
    args: Args,
    kwargs: Kwargs,
    rule: Rule,
    signature: Signature,
    outputs: Sequence[Layout],
) -> Aliasing:
    tensors = tensors_in((args, kwargs))
    if rule.view or rule.write_back:
        return _of_view(func, args, kwargs, outputs)
    form = kwargs.get("memory_format", torch.preserve_format)
    if func is Tensor.contiguous and form is torch.preserve_format:
        form = torch.contiguous_format
    if form is not torch.preserve_format:
        return _in_format(func, tensors[0], form, kwargs, outputs[0])
    if not any(getattr(tensor, "_geometry", None) for tensor in tensors):
        return NO_ALIASING
    models = [geometry.miniature(global_shape(t), _geometry(t).strides) for t in tensors]
    model = _order_of_results(rule, signature, models)
    fitting = (out for out in outputs if model is not None and len(out.shape) == model.ndim)
    return Aliasing([geometry.dense_like(out.shape, model) for out in fitting if model is not None])


def _of_view(func: Function, args: Args, kwargs: Kwargs, outputs: Sequence[Layout]) -> Aliasing:
    args, kwargs = map_tensors(lambda t: geometry.sketch(t, _geometry(t)), (args, kwargs))
    try:
        views = tensors_in(func(*args, **kwargs))
    except RuntimeError:  # `view` refuses strides that need a copy, and here it makes one.
        return Aliasing(must_copy=True)
    if views and not shares_storage(views[0], tensors_in((args, kwargs))[0]):
        return Aliasing(must_copy=True)
    return Aliasing([Geometry(view.stride(), int(view.storage_offset())) for view in views], True)


def _in_format(
    func: Function, x: Tensor, form: torch.memory_format, kwargs: Kwargs, output: Layout
) -> Aliasing:
    given, model = geometry.sketch(x, _geometry(x)), geometry.miniature(output.shape, output.shape)
    may_stay = func in (Tensor.contiguous, Tensor.to) and not kwargs.get("copy")
    wanted = geometry.dense_like(output.shape, model.clone(memory_format=form))
    if func is Tensor.contiguous:
        stays = given.is_contiguous(memory_format=form)
    else:  # `to` asks only which of the formats the strides resemble.
        stays = may_stay and func(given, memory_format=form) is given
    return Aliasing([wanted], is_input=stays, must_copy=not stays)


def _order_of_results(rule: Rule, signature: Signature, models: list[Tensor]) -> Tensor | None:
    """A tensor whose dimensions are in the order of the results', or None if that is the usual."""
    first, form = models[0], _FORMATS.get(models[0].ndim)
    if rule.strides == "input":
        return torch.clone(first)
    if rule.strides == "format":
        return first if form and first.to(memory_format=form) is first else None
    if rule.strides is None and _is_pointwise(signature):
        return reduce(torch.add, models) if models[1:] else torch.neg(first)
    return None


def _broadcasts(given: Dim, result: Dim) -> bool:
    return given.factor in (None, result.factor) and given.size in (1, result.size)


def _is_pointwise(signature: Signature) -> bool:
    if signature.custom or not signature.outputs:
        return False
    result = signature.outputs[0][::-1]
    pairs = (pair for dims in signature.inputs for pair in zip_longest(dims[::-1], result))
    lined_up = all(b and (a is None or _broadcasts(a, b)) for a, b in pairs)
    return lined_up and all(dim.factor or dim.size == 1 for dim in result)


def conforming(aliasing: Aliasing, kernel: Function) -> Function:
    """A kernel that copies, or returns its input, just when one device would."""
    if aliasing.must_copy:
        return partial(_copying, kernel)
    return partial(_unless_cast, kernel) if aliasing.is_input else kernel


def _copying(kernel: Function, /, *args: object, **kwargs: object) -> Tensor:
    out = kernel(*args, **kwargs)
    return torch.clone(out) if is_alias(out, tensors_in((args, kwargs))[:1]) else out


def apart(kernel: Function, /, *args: object, **kwargs: object) -> object:
    """torch refuses some overlaps of a target and an operand, and on shards it finds others."""
    target, *others = tensors_in((args, kwargs))
    if any(t is not target and is_alias(t, [target]) for t in others):
        copies = (t if t is target else torch.clone(t) for t in others)
        args, kwargs = with_tensors((args, kwargs), [target, *copies])
    return kernel(*args, **kwargs)


def _unless_cast(kernel: Function, x: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    out = kernel(x, *args, **kwargs) if args or kwargs.keys() - {"memory_format"} else x
    return x if (out.dtype, out.device) == (x.dtype, x.device) else out


def is_alias(out: Tensor, shards: Sequence[Tensor]) -> bool:
    strided = (shard for shard in shards if shard.layout is out.layout is torch.strided)
    return any(shares_storage(out, shard) for shard in strided)
