"""The layers of `mint`, as functions."""

from ..._missing import explain_missing
from . import functional

__all__ = ["functional"]

explain_missing(__name__)
