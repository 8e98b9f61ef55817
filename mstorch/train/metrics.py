"""Metrics. MindSpore 1.x has them in `nn`, and so they are defined there."""

from ..nn import metrics
from ..nn.metrics import *  # noqa: F403

__all__ = []
__all__ += metrics.__all__
