"""Cells that run a network on parts of the batch."""

from ..._missing import explain_missing
from .parallel_cell_wrapper import GradAccumulation, MicroBatchInterleaved, Pipeline
from .parallel_grad_reducer import PipelineGradReducer

__all__ = ["GradAccumulation", "MicroBatchInterleaved", "Pipeline", "PipelineGradReducer"]

explain_missing(__name__)
