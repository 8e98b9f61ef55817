"""The types that the signatures of operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ..common.tensor import Tensor

# With `Any` in the union, a checker knows MindSpore's methods of a result, and still lets the
# program assign one of torch's results to the same variable.
Result: TypeAlias = Tensor | Any

# A number, or a tensor that stands for one.
Scalar: TypeAlias = float | torch.Tensor
# A tensor, or something that an operator converts to one.
Operand: TypeAlias = torch.Tensor | complex | np.generic | np.ndarray | Sequence[Any]
# Axes or window sizes: one, or one for each dimension.
Ints: TypeAlias = int | Sequence[int]
# A shape, axes or positions that may also be given as a tensor.
Sizes: TypeAlias = Ints | np.integer | np.ndarray | torch.Tensor
# A data type of mstorch, NumPy or Python.
DTypeLike: TypeAlias = torch.dtype | np.dtype | type
