"""Views that change only some dimensions, or the type."""

from functools import partial

from ..._runtime.dispatch import Sample
from .entry import batched

_view = partial(batched, view=True)
_X, _COMPLEX = Sample("a 4 b 3"), Sample("a b", "complex")

_view("diagonal", "input: ~, offset, dim1=0, dim2=1 -> ~ _", _X, 1, 1, 3)
_view("linalg.diagonal", "input: ~, offset, dim1=-2, dim2=-1 -> ~ _", Sample("a 4 3"))
_view("Tensor.unfold", "input: ~, dimension -> ~ _", _X, 1, 2, 1)
_view("real imag resolve_conj resolve_neg", "input: ... -> ...", _COMPLEX)
_view("view_as_real", "input: ... -> ... _", _COMPLEX)
_view("view_as_complex", "input: ... _ -> ...", Sample("a b 2"))
