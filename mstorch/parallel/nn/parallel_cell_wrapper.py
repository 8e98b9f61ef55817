"""MindSpore 2's path to the cells that make micro-batches."""

from ...nn.wrap._micro import GradAccumulationCell, MicroBatchInterleaved, PipelineCell
from ...nn.wrap._micro import _MicroBatch as _MicroBatch

__all__ = ["GradAccumulation", "MicroBatchInterleaved", "Pipeline", "PipelineCell"]

GradAccumulation, Pipeline = GradAccumulationCell, PipelineCell
