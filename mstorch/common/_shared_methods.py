"""The tensor methods that both torch and MindSpore have.

Each is declared here with its docstring and MindSpore's keywords; torch's arguments go through
`*args` and `**kwargs`. MindSpore's implementations are in `_methods` and `_reducing`.

A result is annotated `Tensor | Any`. Type checkers then know its methods, and still let the
variable that holds it be assigned the result of a torch function, as in `y = torch.relu(y)`.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import WRAPPER_ASSIGNMENTS
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._runtime.base.torch_private import dispatch_is_off, never_compile
from .._runtime.tensor.semantics import MINDSPORE, TORCH, meant_by
from . import _reducing  # noqa: F401 (it adds to the two tables)
from ._global import GlobalTensor
from ._methods import CLASHING, WIDER

if TYPE_CHECKING:
    from .tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _as_meant(declared: F) -> F:
    """Replace a declaration by a method that runs torch's or MindSpore's, as its caller expects."""
    name = declared.__name__
    torch_own = getattr(torch.Tensor, name)
    wider = WIDER.get(name, torch_own)
    mindspore = CLASHING.get(name, wider)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        meant = TORCH if dispatch_is_off() else meant_by(sys._getframe(1))
        if meant == TORCH:
            try:
                return torch_own(self, *args, **kwargs)
            except TypeError:  # torch has no such form, and MindSpore may.
                if wider is torch_own:
                    raise
        return (mindspore if meant == MINDSPORE else wider)(self, *args, **kwargs)

    # `functools.wraps` would set `__wrapped__`, and a tool that unwraps would call the empty body.
    for attribute in WRAPPER_ASSIGNMENTS:
        setattr(method, attribute, getattr(declared, attribute))
    vars(method)["__signature__"] = inspect.signature(declared)
    never_compile(method)
    return method  # type: ignore[return-value]


class SharedMethods(GlobalTensor):
    """The base of `Tensor` that holds these methods.

    "MindSpore code" is code outside a plain torch Module, in a file that imports `mindspore`.
    """

    @_as_meant
    def all(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Tensor | Any:
        """Whether all elements are true, along `axis` or over the tensor."""

    @_as_meant
    def amax(
        self,
        *args: Any,
        axis: Any = ...,
        keepdims: Any = ...,
        initial: Any = ...,
        where: Any = ...,
        **kwargs: Any,
    ) -> Tensor | Any:
        """The largest values along `axis`, or of the tensor, and at least `initial`."""

    @_as_meant
    def amin(
        self,
        *args: Any,
        axis: Any = ...,
        keepdims: Any = ...,
        initial: Any = ...,
        where: Any = ...,
        **kwargs: Any,
    ) -> Tensor | Any:
        """The smallest values along `axis`, or of the tensor, and at most `initial`."""

    @_as_meant
    def aminmax(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Any:
        """The smallest and the largest values. In MindSpore code, `axis` is 0 by default."""

    @_as_meant
    def any(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Tensor | Any:
        """Whether any element is true, along `axis` or over the tensor."""

    @_as_meant
    def argmax(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The indices of the largest values along `axis`, or in the flattened tensor."""

    @_as_meant
    def argmin(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The indices of the smallest values along `axis`, or in the flattened tensor."""

    @_as_meant
    def argsort(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The indices that sort the tensor along `axis`. In MindSpore code they are int32."""

    @_as_meant
    def broadcast_to(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """The tensor broadcast to a shape, which is given as one sequence or size by size."""

    @_as_meant
    def chunk(self, *args: Any, axis: Any = ..., **kwargs: Any) -> tuple[Tensor, ...]:
        """The tensor split along `axis` into at most the given number of pieces."""

    @_as_meant
    def count_nonzero(
        self, *args: Any, axis: Any = ..., keep_dims: Any = ..., dtype: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The number of elements that are not 0. In MindSpore code it is int32."""

    @_as_meant
    def cummax(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Any:
        """The running maximum along `axis`, and the indices where it was reached."""

    @_as_meant
    def cummin(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Any:
        """The running minimum along `axis`, and the indices where it was reached."""

    @_as_meant
    def cumprod(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The running product along `axis`."""

    @_as_meant
    def cumsum(self, *args: Any, axis: Any = ..., dtype: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The running sum along `axis`, or without one over the flattened tensor."""

    @_as_meant
    def diag(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """torch's `diag`. In MindSpore code, a bare call puts all the elements on a diagonal."""

    @_as_meant
    def diagonal(
        self, *args: Any, axis1: Any = ..., axis2: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The diagonals of the matrices that `axis1` and `axis2` span."""

    @_as_meant
    def diff(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The differences between neighbouring elements along `axis`."""

    @_as_meant
    def equal(self, *args: Any, **kwargs: Any) -> Any:
        """In MindSpore code `==`, element by element. Elsewhere one bool, as in torch."""

    @_as_meant
    def flatten(self, *args: Any, order: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The tensor with dimensions merged, in row-major ("C") or column-major ("F") order."""

    @_as_meant
    def gather(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """MindSpore's `gather(input_indices, axis, batch_dims)`, or torch's `(dim, index)`."""

    @_as_meant
    def index_add(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """MindSpore's `index_add(indices, y, axis)`, in place, or torch's, which copies."""

    @_as_meant
    def index_fill(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """A copy in which the slices at `index` along `axis` are set to `value`."""

    @_as_meant
    def index_select(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The slices at `index` along `axis`."""

    @_as_meant
    def isclose(self, *args: Any, x2: Any = ..., **kwargs: Any) -> Tensor | Any:
        """Whether each element is within a tolerance of the other tensor's."""

    @_as_meant
    def kthvalue(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Any:
        """The k-th smallest values along `axis`, and their indices."""

    @_as_meant
    def logcumsumexp(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The logarithm of the running sum of exponentials along `axis`."""

    @_as_meant
    def logsumexp(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The logarithm of the sum of exponentials along `axis`."""

    @_as_meant
    def max(
        self,
        *args: Any,
        axis: Any = ...,
        keepdims: Any = ...,
        initial: Any = ...,
        where: Any = ...,
        return_indices: Any = ...,
        **kwargs: Any,
    ) -> Any:
        """The largest values. A positional axis, `dim=` or `return_indices` adds the indices."""

    @_as_meant
    def mean(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The mean along `axis`, or of all elements."""

    @_as_meant
    def median(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Any:
        """The median; along an axis, with its indices. MindSpore code defaults to the last."""

    @_as_meant
    def min(
        self,
        *args: Any,
        axis: Any = ...,
        keepdims: Any = ...,
        initial: Any = ...,
        where: Any = ...,
        return_indices: Any = ...,
        **kwargs: Any,
    ) -> Any:
        """The smallest values. A positional axis, `dim=` or `return_indices` adds the indices."""

    @_as_meant
    def nanmean(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The mean of the elements that are not NaN."""

    @_as_meant
    def nanmedian(self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any) -> Any:
        """The median of the elements that are not NaN; along an axis, with its indices."""

    @_as_meant
    def nanquantile(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The quantiles of the elements that are not NaN."""

    @_as_meant
    def nansum(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The sum of the elements that are not NaN."""

    @_as_meant
    def narrow(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The `length` slices along `axis` that begin at `start`."""

    @_as_meant
    def norm(self, *args: Any, ord: Any = ..., **kwargs: Any) -> Tensor | Any:
        """A vector or matrix norm: NumPy's with `ord`, and that of the elements with `p`."""

    @_as_meant
    def permute(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """The tensor with its dimensions in the order given, as one sequence or one by one."""

    @_as_meant
    def prod(
        self, *args: Any, axis: Any = ..., keep_dims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The product along one or several axes, or of all elements."""

    @_as_meant
    def quantile(
        self, *args: Any, axis: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The quantiles along `axis`, or of all elements."""

    @_as_meant
    def repeat_interleave(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """Each element repeated in turn, by one count or by a count for each."""

    @_as_meant
    def scatter(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """A copy with values written at `index` along `axis`."""

    @_as_meant
    def scatter_add(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """A copy with values added: MindSpore's `(indices, updates)`, or torch's form."""

    @_as_meant
    def select(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """MindSpore's `select(condition, y)`, or torch's `select(dim, index)`."""

    @_as_meant
    def select_scatter(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """A copy in which `src` replaces the slice at `index` along `axis`."""

    @_as_meant
    def slice_scatter(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """A copy in which `src` replaces a range of slices along `axis`."""

    @_as_meant
    def softmax(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The exponentials, scaled so that they add up to 1 along `axis`."""

    @_as_meant
    def sort(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Any:
        """The values sorted along `axis`, and their indices, which MindSpore code gets as int32."""

    @_as_meant
    def split(
        self, *args: Any, split_size_or_sections: Any = ..., axis: Any = ..., **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """The tensor split along `axis` into pieces of one size, or of the sizes in a list."""

    @_as_meant
    def squeeze(self, *args: Any, axis: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The tensor without the given dimensions of size 1, or without all of them."""

    @_as_meant
    def std(
        self, *args: Any, axis: Any = ..., ddof: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The root of `var`, with the same arguments."""

    @_as_meant
    def sub(self, *args: Any, y: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The difference, element by element."""

    @_as_meant
    def sum(
        self,
        *args: Any,
        axis: Any = ...,
        dtype: Any = ...,
        keepdims: Any = ...,
        initial: Any = ...,
        **kwargs: Any,
    ) -> Tensor | Any:
        """The sum along `axis`, or of all elements, plus `initial`."""

    @_as_meant
    def take(self, *args: Any, axis: Any = ..., mode: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The entries at the given indices along `axis`, or in the flattened tensor."""

    @_as_meant
    def tensor_split(
        self, *args: Any, indices_or_sections: Any = ..., axis: Any = ..., **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """The tensor split along `axis` into a number of pieces, or at the given indices."""

    @_as_meant
    def tile(self, *args: Any, reps: Any = ..., **kwargs: Any) -> Tensor | Any:
        """The tensor repeated along each dimension."""

    @_as_meant
    def topk(self, *args: Any, **kwargs: Any) -> Any:
        """The k largest or smallest values and their indices. Ties come in index order."""

    @_as_meant
    def trace(
        self,
        *args: Any,
        offset: Any = ...,
        axis1: Any = ...,
        axis2: Any = ...,
        dtype: Any = ...,
        **kwargs: Any,
    ) -> Tensor | Any:
        """The sums along the diagonals of the matrices that `axis1` and `axis2` span."""

    @_as_meant
    def transpose(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """Two dimensions swapped, a permutation applied, or without arguments all reversed."""

    @_as_meant
    def type(self, *args: Any, **kwargs: Any) -> Any:
        """The tensor cast to a type. Without one, its dtype in MindSpore code, else a name."""

    @_as_meant
    def unbind(self, *args: Any, axis: Any = ..., **kwargs: Any) -> tuple[Tensor, ...]:
        """All the slices along `axis`, each without that dimension."""

    @_as_meant
    def var(
        self, *args: Any, axis: Any = ..., ddof: Any = ..., keepdims: Any = ..., **kwargs: Any
    ) -> Tensor | Any:
        """The variance, over n - `ddof`. Given torch's arguments, over n - 1 by default."""

    @_as_meant
    def view(self, *args: Any, **kwargs: Any) -> Tensor | Any:
        """The same elements in another shape. In MindSpore code, any strides are accepted."""

    @_as_meant
    def where(self, *args: Any, y: Any = ..., **kwargs: Any) -> Tensor | Any:
        """This tensor's elements where `condition` holds, and the other's elsewhere."""

    if TYPE_CHECKING:
        # torch's stubs say that these return a `torch.Tensor`, which has no `asnumpy`.

        def _tensor(self, *args: Any, **kwargs: Any) -> Tensor | Any: ...
        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __iter__(self) -> Iterator[Tensor]: ...

        __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __mul__ = __rmul__ = _tensor
        __imul__ = __truediv__ = __rtruediv__ = __itruediv__ = __floordiv__ = _tensor
        __rfloordiv__ = __ifloordiv__ = __mod__ = __rmod__ = __imod__ = __pow__ = __rpow__ = _tensor
        __ipow__ = __and__ = __rand__ = __iand__ = __or__ = __ror__ = __ior__ = __xor__ = _tensor
        __rxor__ = __ixor__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _tensor
        __neg__ = __pos__ = __abs__ = __invert__ = __getitem__ = _tensor
        abs = acos = acosh = add = addbmm = addcdiv = addcmul = addmm = addmv = asin = _tensor
        asinh = atan = atan2 = atanh = baddbmm = bfloat16 = bitwise_and = bitwise_not = _tensor
        bitwise_or = bitwise_xor = bmm = bool = ceil = clamp = clip = clone = conj = _tensor
        contiguous = cos = cosh = cpu = cuda = detach = div = divide = dot = double = eq = _tensor
        erf = erfc = erfinv = exp = expand = expand_as = expm1 = flip = float = floor = _tensor
        floor_divide = fmod = ge = greater = greater_equal = gt = half = int = isfinite = _tensor
        isinf = isnan = le = lerp = less = less_equal = log = log10 = log1p = log2 = _tensor
        log_softmax = logical_and = logical_not = logical_or = logical_xor = long = lt = _tensor
        masked_fill = masked_scatter = masked_select = matmul = maximum = minimum = mm = _tensor
        moveaxis = movedim = mul = multiply = nan_to_num = ne = neg = negative = new_full = _tensor
        new_ones = new_zeros = not_equal = outer = pow = ravel = reciprocal = relu = _tensor
        remainder = repeat = reshape = reshape_as = roll = round = rsqrt = sigmoid = sign = _tensor
        sin = sinh = sqrt = square = subtract = swapaxes = swapdims = t = tan = tanh = to = _tensor
        tril = triu = true_divide = trunc = type_as = unflatten = unfold = unsqueeze = _tensor
        view_as = _tensor
