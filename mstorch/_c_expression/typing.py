"""The kinds of data types, for `isinstance`."""

import torch

from .._missing import explain_missing


class _Kind(type):
    members: tuple[torch.dtype, ...]

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.dtype) and value in cls.members


class Float(metaclass=_Kind):
    members = torch.float16, torch.float32, torch.float64


class BFloat(metaclass=_Kind):
    members = (torch.bfloat16,)


class Int(metaclass=_Kind):
    members = torch.int8, torch.int16, torch.int32, torch.int64


Type = torch.dtype

explain_missing(__name__)
