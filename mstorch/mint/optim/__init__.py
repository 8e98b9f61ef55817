"""Optimizers with torch's formulas and arguments. As in `nn`, they are called with gradients."""

from ..._missing import explain_missing
from ._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]

explain_missing(__name__)
