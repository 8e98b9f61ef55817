"""Saying which file is damaged, and which line of the program wanted it."""

from __future__ import annotations

import sqlite3
import struct
import zlib
from os import PathLike

from ..._runtime.base import user_line
from .._checks import DataError

# What parsing wrong bytes can raise. The parsers' own checks raise a ValueError that says why.
DAMAGE = (
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
    sqlite3.Error,
    struct.error,
    zlib.error,
)


def unreadable(caller: str, path: str | PathLike[str], error: Exception) -> DataError:
    why = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    return DataError(f"{caller} at {user_line()} cannot read {path}: {why}.")
