"""Importing this runs Triton's kernels in its interpreter, each counted as one launch."""

import os

import torch

from .device import library

os.environ["TRITON_INTERPRET"] = "1"

from triton.runtime.interpreter import GridExecutor

_interpret = GridExecutor.__call__


def _launch(self, *args, **kwargs):
    library.begin_launch(self.fn.__name__.encode())
    try:
        hosted = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        _interpret(self, *hosted, **kwargs)
        for arg, result in zip(args, hosted):
            if arg is not result:
                arg.copy_(result)
    finally:
        library.end_launch()


GridExecutor.__call__ = _launch
