"""Cells that run a network on parts of the batch."""

from .._missing import explain_missing
from ..nn.wrap import _micro
from ..nn.wrap._micro import MicroBatchInterleaved

__all__ = ["GradAccumulation", "MicroBatchInterleaved", "Pipeline"]

GradAccumulation, Pipeline = _micro.GradAccumulationCell, _micro.PipelineCell

explain_missing(__name__)
