"""Recording a step's kernels and messages, and replaying them without its Python."""

from .captured import Captured, captured_in
