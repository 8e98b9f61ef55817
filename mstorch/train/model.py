"""`Model`: the loops that train, evaluate and predict."""

from __future__ import annotations

import warnings
from typing import Any

from .. import nn
from .._planning.dry_run import planned_position
from .._runtime.errors import user_line
from .._runtime.process import position
from .._runtime.rank import current
from .._runtime.tree import tensors_in

__all__ = ["Model"]


class Model:
    def __init__(
        self, network: Any, loss_fn: Any = None, optimizer: Any = None, amp_level: str = "O0"
    ) -> None:
        self._network = step = network
        if loss_fn is not None:
            step = nn.WithLossCell(step, loss_fn)
        if optimizer is not None:
            step = nn.TrainOneStepCell(step, optimizer)
        self.train_network = self._train_network = step

    def train(self, epoch: int, train_dataset: Any, dataset_sink_mode: bool = False) -> None:
        self._train_network.set_train()
        for _ in range(epoch):
            for batch in train_dataset:
                if planned_position(current())[1] > position(current())[1] == 1:
                    warnings.warn(f"Model.train at {user_line()} only plans.", stacklevel=2)
                    self._train_network.compile(*tensors_in(batch))
                    return
                self._train_network(*tensors_in(batch))
