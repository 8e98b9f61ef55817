"""The module in which MindSpore defines `JitConfig`."""

from ._decorators import JitConfig

__all__ = ["JitConfig"]
