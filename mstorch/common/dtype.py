"""MindSpore's names for data types. Each is torch's own type."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np
import torch

__all__ = [
    "Type",
    "bfloat16",
    "bool_",
    "byte",
    "cdouble",
    "cfloat",
    "complex64",
    "complex128",
    "complex_type",
    "double",
    "dtype_to_nptype",
    "dtype_to_pytype",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "float_type",
    "get_py_obj_dtype",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_type",
    "intc",
    "intp",
    "long",
    "number_type",
    "pytype_to_dtype",
    "short",
    "single",
    "ubyte",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uint_type",
    "uintc",
    "uintp",
    "ushort",
]

Type = torch.dtype

bool_ = torch.bool
int8 = byte = torch.int8
int16 = short = torch.int16
int32 = intc = torch.int32
int64 = intp = long = torch.int64
uint8 = ubyte = torch.uint8
uint16 = ushort = torch.uint16
uint32 = uintc = torch.uint32
uint64 = uintp = torch.uint64
float8_e4m3fn, float8_e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
float16 = half = torch.float16
bfloat16 = torch.bfloat16
float32 = single = torch.float32
float64 = double = torch.float64
complex64 = cfloat = torch.complex64
complex128 = cdouble = torch.complex128

int_type = (int8, int16, int32, int64)
uint_type = (uint8, uint16, uint32, uint64)
float_type = (float16, float32, float64, bfloat16)
complex_type = (complex64, complex128)
number_type = int_type + uint_type + float_type + complex_type
int_, float_ = int64, float32


class _Kind(type):
    members: tuple[torch.dtype, ...]

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.dtype) and value in cls.members


class Float(metaclass=_Kind):
    """For `isinstance`: float16, float32 and float64."""

    members = float16, float32, float64


class BFloat(metaclass=_Kind):
    """For `isinstance`: bfloat16."""

    members = (bfloat16,)


class Int(metaclass=_Kind):
    """For `isinstance`: the signed integers."""

    members = int_type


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
    """The NumPy scalar type of the same name."""
    return np.dtype(str(type_).removeprefix("torch.")).type


def dtype_to_pytype(type_: torch.dtype) -> type:
    """The Python type of an element: bool, int, float or complex."""
    if type_.is_floating_point or type_.is_complex:
        return complex if type_.is_complex else float
    return builtins.bool if type_ == bool_ else int


def get_py_obj_dtype(obj: Any) -> torch.dtype:
    """The type of a tensor, an array or a number."""
    return pytype_to_dtype(getattr(obj, "dtype", obj if isinstance(obj, type) else type(obj)))
