"""Of MindSpore's ways to speed up training, the accumulation of gradients over steps."""

from .._missing import explain_missing
from .grad_accumulation import GradientAccumulation

__all__ = ["GradientAccumulation"]

explain_missing(__name__)
