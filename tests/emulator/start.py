"""Importing this starts the whole emulator."""

from importlib.util import find_spec

from . import device, nccl  # noqa: F401

if find_spec("triton"):
    from . import triton_kernels  # noqa: F401
