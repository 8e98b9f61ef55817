"""MindSpore's names for data types. Each is torch's own type."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np
import torch

__all__ = [
    "bfloat16",
    "bool_",
    "byte",
    "complex64",
    "complex128",
    "double",
    "dtype_to_nptype",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "intc",
    "intp",
    "pytype_to_dtype",
    "short",
    "single",
    "ubyte",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

bool_ = torch.bool
int8 = byte = torch.int8
int16 = short = torch.int16
int32 = intc = torch.int32
int64 = intp = torch.int64
uint8 = ubyte = torch.uint8
uint16, uint32, uint64 = torch.uint16, torch.uint32, torch.uint64
float16 = half = torch.float16
bfloat16 = torch.bfloat16
float32 = single = torch.float32
float64 = double = torch.float64
complex64, complex128 = torch.complex64, torch.complex128

_PYTHON_TYPES = {builtins.bool: bool_, int: int64, float: float64, complex: complex128}


def pytype_to_dtype(obj: Any) -> torch.dtype:
    """The type that a torch, NumPy or Python type, or its name, stands for."""
    if isinstance(obj, torch.dtype):
        return obj
    if isinstance(obj, type) and obj in _PYTHON_TYPES:
        return _PYTHON_TYPES[obj]
    name = obj.lower() if isinstance(obj, str) and obj.lower() == "bfloat16" else np.dtype(obj).name
    found = getattr(torch, name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{obj!r} is not a data type of tensors.")
    return found


def dtype_to_nptype(type_: torch.dtype) -> type:
    return np.dtype(str(type_).removeprefix("torch.")).type
