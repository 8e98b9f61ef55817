"""Activations and layers as functions."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F

from ..._runtime.dispatch import dispatch
from .. import operations as P
from . import image_func
from ._table import functional
from .array_func import cast
from .image_func import *  # noqa: F403

relu = functional(P.ReLU)
sigmoid = functional(P.Sigmoid)
tanh = functional(P.Tanh)
silu = functional(P.SiLU)
relu6 = functional(P.ReLU6, "x")
selu = functional(P.SeLU, "input_x")
mish = functional(P.Mish, "x")
softsign = functional(P.Softsign, "x")
fast_gelu = functional(P.FastGeLU, "x")
hardswish = functional(P.HSwish)
hardsigmoid = functional(P.HSigmoid)
prelu = functional(P.PReLU, "input weight")
bias_add = functional(P.BiasAdd, "input_x bias")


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


__all__ = [
    "bias_add",
    "dense",
    "dropout",
    "elu",
    "fast_gelu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log_softmax",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
]
__all__ += image_func.__all__
