"""Operators that work along some dimensions, for which all the others are a batch."""

from ..._runtime.dispatch import Sample
from .entry import batched

_X, _CUBE, _PLANES = Sample("a 5 b"), Sample("a 4 b 3"), Sample("a 4 3")
_FOURIER = "fft ifft rfft irfft hfft ihfft"


def _transforms(suffix: str) -> str:
    return " ".join(f"fft.{name}{suffix}" for name in _FOURIER.split())


batched(_transforms(""), "input: ~, n, dim=-1 -> ~", _X, 6, 1)
batched(_transforms("2"), "input: ~, s, dim=-2 -1 -> ~", _PLANES)
batched(_transforms("n"), "input: ~, s, dim -> ~", _CUBE, dim=(1, 3))
batched(
    "stft",
    "input: n _, n_fft, hop_length, win_length, window: _ -> n *",
    Sample("n 16"),
    4,
    window=Sample("4"),
    return_complex=True,
)
batched("kthvalue", "input: ~, k, dim=-1 -> ~", _X, 2, 1)
batched("msort", "input: ~, dim=0 -> ~", Sample("4 a"))
batched(
    "quantile nanquantile",
    "input: ~, q:, dim -> ~ | input: ~, q: _, dim -> _ ~",
    _X,
    Sample("2", "fractions"),
    1,
)
batched("linalg.cross", "input: ~, other: ~, dim=-1 -> ~", Sample("a b 3"), Sample("1 b 3"))
batched("linalg.matrix_norm", "input: ~, ord, dim=-2 -1 -> ~", _PLANES, "nuc", may_fail=True)
batched(
    "searchsorted",
    "sorted_sequence: _, input: ..., sorter: _ -> ... |"
    "sorted_sequence: ... _, input: ... k, sorter: ... _ -> ... k",
    Sample("a 4", "rising"),
    Sample("a k"),
)
batched("bucketize", "input: ..., boundaries: _ -> ...", Sample("a b"), Sample("4", "rising"))
batched("frexp", "input: ... -> ...", Sample("a"))
