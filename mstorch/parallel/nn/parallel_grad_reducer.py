"""MindSpore 2's path to a pipeline's reducer."""

from ...nn.wrap.grad_reducer import PipelineGradReducer

__all__ = ["PipelineGradReducer"]
