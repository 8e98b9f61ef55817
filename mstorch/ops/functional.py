"""The operators as functions. They take no strategy, and keep their inputs' layouts if they can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .._runtime.dispatch import dispatch
from .._runtime.errors import user_line
from .._runtime.tree import map_tensors
from ..common.tensor import Tensor
from . import operations as P
from .composite import grad, value_and_grad
from .primitive import Primitive


def _function(kind: type[Primitive], parameters: str = "input") -> Callable[..., Any]:
    """A primitive as a function, whose arguments have the names that MindSpore gives them."""
    primitive, names = kind(), parameters.split()

    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            if set(kwargs) != set(rest := names[len(args) : len(args) + len(kwargs)]):
                raise TypeError(
                    f"{primitive.name} at {user_line()} takes {names}, not {[*kwargs]}."
                )
            args += tuple(kwargs[name] for name in rest)
        return primitive(*args)

    function.__doc__ = f"{primitive.name} of ({', '.join(names)})."
    return function


add = tensor_add = _function(P.Add, "input other")
sub = subtract = _function(P.Sub, "input other")
mul = multiply = tensor_mul = _function(P.Mul, "input other")
floor_div = floor_divide = _function(P.FloorDiv, "input other")
floor_mod = remainder = _function(P.FloorMod, "input other")
fmod = _function(P.Mod, "input other")
pow = _function(P.Pow, "input exponent")
atan2 = _function(P.Atan2, "input other")
maximum = _function(P.Maximum, "input other")
minimum = _function(P.Minimum, "input other")
addn = _function(P.AddN, "x")
neg = negative = _function(P.Neg)
abs = _function(P.Abs)
square = _function(P.Square)
sqrt = _function(P.Sqrt)
rsqrt = _function(P.Rsqrt)
reciprocal = _function(P.Reciprocal)
exp = _function(P.Exp)
expm1 = _function(P.Expm1)
log = _function(P.Log)
log1p = _function(P.Log1p)
erf = _function(P.Erf)
sin = _function(P.Sin)
cos = _function(P.Cos)
tan = _function(P.Tan)
floor = _function(P.Floor)
ceil = _function(P.Ceil)
round = _function(P.Round)
sign = _function(P.Sign)
isnan = _function(P.IsNan)
isfinite = _function(P.IsFinite)
equal = eq = _function(P.Equal, "input other")
not_equal = ne = _function(P.NotEqual, "input other")
greater = gt = _function(P.Greater, "input other")
greater_equal = ge = _function(P.GreaterEqual, "input other")
less = lt = _function(P.Less, "input other")
less_equal = le = _function(P.LessEqual, "input other")
logical_and = _function(P.LogicalAnd, "input other")
logical_or = _function(P.LogicalOr, "input other")
logical_not = _function(P.LogicalNot)
select = where = _function(P.Select, "condition input other")
assign = _function(P.Assign, "variable value")
assign_add = _function(P.AssignAdd, "variable value")
assign_sub = _function(P.AssignSub, "variable value")
relu = _function(P.ReLU)
sigmoid = _function(P.Sigmoid)
tanh = _function(P.Tanh)
silu = _function(P.SiLU)
relu6 = _function(P.ReLU6, "x")
selu = _function(P.SeLU, "input_x")
mish = _function(P.Mish, "x")
softsign = _function(P.Softsign, "x")
fast_gelu = _function(P.FastGeLU, "x")
hardswish = _function(P.HSwish)
hardsigmoid = _function(P.HSigmoid)
prelu = _function(P.PReLU, "input weight")
bias_add = _function(P.BiasAdd, "input_x bias")
matmul = _function(P.MatMul, "input other")
mm = _function(P.MatMul, "input mat2")
bmm = _function(P.BatchMatMul, "input_x mat2")
reduce_sum = _function(P.ReduceSum, "x axis")
reduce_mean = _function(P.ReduceMean, "x axis")
reduce_max = _function(P.ReduceMax, "x axis")
reduce_min = _function(P.ReduceMin, "x axis")
shape = _function(P.Shape, "input_x")
dtype = _function(P.DType, "input_x")
rank = _function(P.Rank, "input_x")
size = _function(P.Size, "input_x")
fill = _function(P.Fill, "type shape value")
cast = _function(P.Cast, "input dtype")
identity = _function(P.Identity, "input_x")
reshape = _function(P.Reshape, "input shape")
transpose = _function(P.Transpose, "input dims")
permute = _function(P.Transpose, "input axis")
unique = _function(P.Unique)
zeros = _function(P.Zeros, "size dtype")
ones = _function(P.Ones, "shape dtype")
unsorted_segment_sum = _function(P.UnsortedSegmentSum, "input_x segment_ids num_segments")
unsorted_segment_prod = _function(P.UnsortedSegmentProd, "x segment_ids num_segments")
unsorted_segment_max = _function(P.UnsortedSegmentMax, "x segment_ids num_segments")
unsorted_segment_min = _function(P.UnsortedSegmentMin, "x segment_ids num_segments")


def _ours(x: Any) -> Any:
    """A tensor with MindSpore's methods."""
    return (
        x
        if isinstance(x, Tensor)
        else dispatch(torch.Tensor.view, (x, x.shape))
        if isinstance(x, torch.Tensor)
        else Tensor(x)
    )


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return P.Div()(input, other)
    return dispatch(torch.div, (_ours(input), other), {"rounding_mode": rounding_mode})


divide = div


def stop_gradient(value: Any) -> Any:
    return map_tensors(lambda t: dispatch(torch.detach, (t,)), value)


def depend(value: Any, expr: Any) -> Any:
    """`value`. Operators run in the order of the program, so `expr` has run already."""
    return value


def zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.zeros_like, (input,), {"dtype": dtype})


def ones_like(input: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.ones_like, (input,), {"dtype": dtype})


def cat(tensors: Sequence[Any], axis: int = 0) -> Any:
    return P.Concat(axis)(tensors)


concat = cat


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return P.Stack(axis)(tensors)


def split(tensor: Any, split_size_or_sections: Any, axis: int = 0) -> Any:
    return _ours(tensor).split(split_size_or_sections, axis)


def expand_dims(input_x: Any, axis: int) -> Any:
    return P.ExpandDims()(input_x, axis)


def unsqueeze(input: Any, dim: int) -> Any:
    return expand_dims(input, dim)


def squeeze(input: Any, axis: Any = None) -> Any:
    return _ours(input).squeeze(axis)


def flatten(input: Any, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Any:
    if len(input.shape) < 2 and start_dim == 1:
        return reshape(input, (-1,))
    return _ours(input).flatten(start_dim, end_dim, order=order)


def broadcast_to(input: Any, shape: Sequence[int]) -> Any:
    return dispatch(torch.broadcast_to, (input, tuple(shape)))


def gather(input_params: Any, input_indices: Any, axis: int, batch_dims: int = 0) -> Any:
    return P.Gather(batch_dims)(input_params, input_indices, axis)


def sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _ours(input).sum(dim, keepdim, dtype=dtype)


def mean(x: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return _ours(x).mean(axis, keep_dims)


def prod(input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None) -> Any:
    return P.ReduceProd(keep_dims)(input if dtype is None else cast(input, dtype), axis)


def amax(input: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _ours(input).amax(axis, keepdims)


def amin(input: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _ours(input).amin(axis, keepdims)


def _with_indices(func: Any, x: Any, axis: int | None, keepdims: bool) -> tuple[Any, Any]:
    if axis is None:
        return dispatch(func, (x,)), Tensor(0)
    return tuple(dispatch(func, (x, axis, keepdims)))


def max(input: Any, axis: int | None = None, keepdims: bool = False) -> tuple[Any, Any]:
    """The values and their indices. Without an axis the index is 0, as in MindSpore."""
    return _with_indices(torch.max, input, axis, keepdims)


def min(input: Any, axis: int | None = None, keepdims: bool = False) -> tuple[Any, Any]:
    return _with_indices(torch.min, input, axis, keepdims)


def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return dispatch(torch.argmax, (input, dim, keepdim))


def any(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return _ours(input).any(axis, keep_dims)


def all(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return _ours(input).all(axis, keep_dims)


def softmax(input: Any, axis: int = -1, *, dtype: Any = None) -> Any:
    return P.Softmax(axis)(input if dtype is None else cast(input, dtype))


def log_softmax(logits: Any, axis: int = -1) -> Any:
    return P.LogSoftmax(axis)(logits)


def gelu(input: Any, approximate: str = "none") -> Any:
    return dispatch(F.gelu, (input,), {"approximate": approximate})


def elu(input_x: Any, alpha: float = 1.0) -> Any:
    return P.Elu(alpha)(input_x)


def leaky_relu(input: Any, alpha: float = 0.2) -> Any:
    return dispatch(F.leaky_relu, (input, alpha))


def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    return dispatch(F.softplus, (input, beta, threshold))


def dropout(input: Any, p: float = 0.5, training: bool = True, seed: int | None = None) -> Any:
    return dispatch(F.dropout, (input, p, training))


def dense(input: Any, weight: Any, bias: Any = None) -> Any:
    return dispatch(F.linear, (input, weight, bias))


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Softmax cross entropy on class indices or probabilities. Rows and classes may be cut."""
    if not target.dtype.is_floating_point and target.dtype != torch.int64:
        target = cast(target, torch.int64)
    options = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    return dispatch(F.cross_entropy, (input, target), {"weight": weight, **options})


def _regression(func: Any, input: Any, target: Any, reduction: str) -> Any:
    if tuple(input.shape) != tuple(target.shape):
        whole = torch.broadcast_shapes(input.shape, target.shape)
        input, target = broadcast_to(input, whole), broadcast_to(target, whole)
    if input.dtype != target.dtype:
        common = torch.promote_types(input.dtype, target.dtype)
        input, target = cast(input, common), cast(target, common)
    return dispatch(func, (input, target), {"reduction": reduction})


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _regression(F.mse_loss, input, target, reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _regression(F.l1_loss, input, target, reduction)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: str = "mean"
) -> Any:
    options = {"weight": weight, "pos_weight": pos_weight, "reduction": reduction}
    return dispatch(F.binary_cross_entropy_with_logits, (input, cast(target, input.dtype)), options)


__all__ = [
    "abs",
    "add",
    "addn",
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "assign",
    "assign_add",
    "assign_sub",
    "atan2",
    "bias_add",
    "binary_cross_entropy_with_logits",
    "bmm",
    "broadcast_to",
    "cast",
    "cat",
    "ceil",
    "concat",
    "cos",
    "cross_entropy",
    "dense",
    "depend",
    "div",
    "divide",
    "dropout",
    "dtype",
    "elu",
    "eq",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "fast_gelu",
    "fill",
    "flatten",
    "floor",
    "floor_div",
    "floor_divide",
    "floor_mod",
    "fmod",
    "gather",
    "ge",
    "gelu",
    "grad",
    "greater",
    "greater_equal",
    "gt",
    "hardsigmoid",
    "hardswish",
    "identity",
    "isfinite",
    "isnan",
    "l1_loss",
    "le",
    "leaky_relu",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "lt",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mish",
    "mm",
    "mse_loss",
    "mul",
    "multiply",
    "ne",
    "neg",
    "negative",
    "not_equal",
    "ones",
    "ones_like",
    "permute",
    "pow",
    "prelu",
    "prod",
    "rank",
    "reciprocal",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "relu",
    "relu6",
    "remainder",
    "reshape",
    "round",
    "rsqrt",
    "select",
    "selu",
    "shape",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "size",
    "softmax",
    "softplus",
    "softsign",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "sub",
    "subtract",
    "sum",
    "tan",
    "tanh",
    "tensor_add",
    "tensor_mul",
    "transpose",
    "unique",
    "unsorted_segment_max",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sum",
    "unsqueeze",
    "value_and_grad",
    "where",
    "zeros",
    "zeros_like",
]
