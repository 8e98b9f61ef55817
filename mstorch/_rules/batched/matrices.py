"""Linear algebra on batches of matrices. A single matrix is gathered."""

from functools import partial

import torch
from torch import Tensor

from ..._runtime.dispatch import Operand, Sample
from .entry import batched


def _identity(like: Tensor) -> Tensor:
    """A regular matrix, or valid pivots."""
    if like.ndim < 2 or like.dtype == torch.int32:
        return torch.ones_like(like)
    return torch.eye(*like.shape[-2:], dtype=like.dtype, device=like.device).expand(like.shape)


_each = partial(batched, filler=_identity)
_checked = partial(_each, may_fail=True)

_SQUARE, _TALL, _SIDES = Sample("a 3 3", "definite"), Sample("a 4 3"), Sample("b a 3 2")
# The vectors of a decomposition are not unique, and torch may refuse their gradient.
_FIXED, _PIVOTS = Sample("a 3 3", "weights"), Sample("a 3", "pivots")
_ROWS = Sample("a 3")
_ONE = "input: ... _ _ -> ... * | A: ... _ _ -> ... *"
_TWO = "input: ... _ _, {}: ... _ _ -> ... *"

_each("det logdet slogdet matrix_exp linalg.det linalg.slogdet linalg.matrix_exp", _ONE, _SQUARE)
_each("linalg.qr linalg.lu", _ONE, _TALL)
_each("geqrf", _ONE, _FIXED, on_meta=lambda input: (input.clone(), input.diagonal(0, -2, -1)))
_checked("inverse cholesky_inverse linalg.inv linalg.cholesky", _ONE, _SQUARE)
_checked("linalg.inv_ex linalg.cholesky_ex linalg.lu_factor linalg.lu_factor_ex", _ONE, _SQUARE)
_checked("linalg.eigh linalg.eigvalsh linalg.svdvals linalg.cond", _ONE, _SQUARE)
_checked("linalg.eig linalg.eigvals linalg.ldl_factor linalg.ldl_factor_ex", _ONE, _FIXED)
_checked("svd linalg.svd pinverse", _ONE, _TALL)
_checked("matrix_power linalg.matrix_power", _ONE, _SQUARE, -2)
_checked(
    "linalg.pinv linalg.matrix_rank",
    "input: ... _ _, tolerance: ..., hermitian, atol: ..., rtol: ... -> ... *",
    _TALL,
)

_checked("cholesky_solve", _TWO.format("input2"), _SIDES, _SQUARE)
_checked("triangular_solve", _TWO.format("A"), _SIDES, _SQUARE)
_each("linalg.solve_triangular", _TWO.format("B"), _SQUARE, _SIDES, upper=True)
_checked(
    "linalg.lu_solve", "LU: ... _ _, pivots: ... _, B: ... _ _ -> ... *", _FIXED, _PIVOTS, _SIDES
)
_checked(
    "linalg.ldl_solve", "LD: ... _ _, pivots: ... _, B: ... _ _ -> ... *", _FIXED, _PIVOTS, _FIXED
)
_checked(
    "lu_solve",
    "input: ... _ _, LU_data: ... _ _, LU_pivots: ... _ -> ... *",
    *(_SIDES, _FIXED, _PIVOTS),
)
_checked("lu_unpack", "LU_data: ... _ _, LU_pivots: ... _ -> ... *", _SQUARE, _PIVOTS)
_each("orgqr linalg.householder_product", "input: ... _ _, tau: ... _ -> ... *", _TALL, _ROWS)
_each("ormqr", "input: ... _ _, input2: ... _, input3: ... _ _ -> ... *", _TALL, _ROWS, _TALL)
_each("linalg.vander", "x: ... _ -> ... * | input: ... _ -> ... *", _ROWS)


def _are_vectors(A: Operand, B: Operand, **_: object) -> bool:
    return B.ndim == 1 or B.shape == A.shape[:-1]


def _are_matrices(A: Operand, B: Operand, **_: object) -> bool:
    """torch tells by the shapes, so on shards it could take some matrices for vectors."""
    return B.ndim not in (1, A.ndim - 1)


_checked(
    "linalg.solve linalg.solve_ex",
    {
        "A: ... _ _, B: ... _ -> ... *": _are_vectors,
        "A: ... _ _, B: ... _ _ -> ... *": _are_matrices,
    },
    _SQUARE,
    Sample("a 3 2"),
)
