"""Types of the arguments that many cells share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ..common.initializer import Initializer

# An initializer or its name, a constant, or the values themselves.
Init: TypeAlias = Initializer | str | float | torch.Tensor | np.ndarray

# One size for all dimensions, or one for each.
Sizes: TypeAlias = int | Sequence[int]

# A cell or a function.
Network: TypeAlias = Callable[..., Any]

# A constant, a rate for each step, or a schedule that takes the step.
LearningRate: TypeAlias = float | np.floating | Iterable[float] | torch.Tensor | Callable[..., Any]

# A constant, or a schedule that takes the step.
WeightDecay: TypeAlias = float | Callable[..., Any]
