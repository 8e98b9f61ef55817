"""Cells that wrap a network: with its loss, and with a training step."""

from __future__ import annotations

from typing import Any

import torch

from ..._runtime.base import no_dispatch
from ..._runtime.base.torch_private import has_hooks
from ..._runtime.data_parallel import BucketStore, ReplicaSums, SparseGrads
from ..._runtime.dispatch import resolved
from ..._runtime.state import LOCAL_VIEW_MODES, Rank, current
from ...common._capture import capture_if_asked
from ...common.parameter import Parameter, ParameterTuple
from ...context import get_auto_parallel_context
from ...ops._accumulators import as_accumulators
from ...ops._gradients import differentiate
from ...ops.composite import GradOperation
from ...ops.operations.comm_ops import _VirtualDataset
from .._types import Network
from ..cell import Cell
from ..optim import Optimizer
from ._micro import GradAccumulationCell, MicroBatchInterleaved, PipelineCell, accumulated_parts
from ._micro import _MicroBatch as _MicroBatch
from .grad_reducer import StepReducer, step_reducer

__all__ = [
    "ForwardValueAndGrad",
    "GradAccumulationCell",
    "MicroBatchInterleaved",
    "ParameterUpdate",
    "PipelineCell",
    "TrainOneStepCell",
    "VirtualDatasetCellTriple",
    "WithEvalCell",
    "WithGradCell",
    "WithLossCell",
]


class WithLossCell(Cell):
    """Returns `loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Network, loss_fn: Network) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._loss_fn = backbone, loss_fn

    def construct(self, data: Any, label: Any) -> Any:
        return self._loss_fn(self._backbone(data), label)

    @property
    def backbone_network(self) -> Any:
        """The network without its loss."""
        return self._backbone


class WithEvalCell(Cell):
    """Returns the loss, the outputs and the label."""

    def __init__(self, network: Network, loss_fn: Network, add_cast_fp32: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self._network, self._loss_fn, self.add_cast_fp32 = network, loss_fn, add_cast_fp32

    def construct(self, data: Any, label: Any) -> tuple[Any, Any, Any]:
        outputs = self._network(data)
        if self.add_cast_fp32:
            outputs = outputs.float()
            label = label.float() if label.dtype.is_floating_point else label
        return self._loss_fn(outputs, label), outputs, label


class VirtualDatasetCellTriple(Cell):
    """Only calls `backbone`: the outermost cell lays out its inputs by itself."""

    def __init__(self, backbone: Network) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = backbone

    def construct(self, a: Any, b: Any, c: Any) -> Any:
        return self._backbone(a, b, c)


class _VirtualDatasetCell(VirtualDatasetCellTriple):
    """The same for any number of inputs. Real programs import this private name of MindSpore's."""

    def __init__(self, backbone: Network) -> None:
        super().__init__(backbone)
        self._virtual_dataset = _VirtualDataset()  # Programs give it attributes.

    def construct(self, *inputs: Any) -> Any:
        return self._backbone(*inputs)

    def _summands(self, args: Any, kwargs: Any) -> Any:
        """A gradient function still takes the parts of a `GradAccumulationCell` one by one."""
        inner = getattr(self._backbone, "_summands", None)
        as_written = type(self).construct is _VirtualDatasetCell.construct
        return inner(args, kwargs) if inner and as_written and self._only_constructs() else None


class ForwardValueAndGrad(Cell):
    """Returns the output of `network`, and its gradients as `GradOperation` gives them."""

    def __init__(
        self,
        network: Network,
        weights: Any = None,
        get_all: bool = False,
        get_by_list: bool = False,
        sens_param: bool = False,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.weights = network, weights
        self.grad = GradOperation(get_all, get_by_list, sens_param)

    def construct(self, *inputs: Any) -> tuple[Any, Any]:
        return self.grad._with_value(self.network, self.weights)(*inputs)


class WithGradCell(Cell):
    """Returns the gradients of the loss for the trainable parameters."""

    def __init__(self, network: Cell, loss_fn: Network | None = None, sens: Any = None) -> None:
        super().__init__(auto_prefix=False)
        self.network = network if loss_fn is None else WithLossCell(network, loss_fn)
        self.weights, self.sens = ParameterTuple(network.trainable_params()), sens

    def construct(self, *inputs: Any) -> Any:
        return differentiate(self.network, inputs, {}, (), self.weights, self.sens).weights


class ParameterUpdate(Cell):
    """Assigns its input to a parameter."""

    def __init__(self, param: Parameter) -> None:
        super().__init__(auto_prefix=False)
        self._param = param

    def construct(self, x: Any) -> Any:
        self._param.set_data(x)
        return x


class TrainOneStepCell(Cell):
    """Computes the loss and its gradients, updates the weights, and returns the loss from before.

    The gradient of the loss is `sens`, 1 by default. With `return_grad` it also returns the
    gradients, by parameter name.
    """

    def __init__(
        self,
        network: Network,
        optimizer: Any,
        sens: float | torch.Tensor | None = None,
        return_grad: bool = False,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer = network, optimizer
        self.sens, self.return_grad = 1.0 if sens is None else sens, return_grad
        self.grad = GradOperation(get_by_list=True, sens_param=True)
        self.grad_no_sens, self.sense_flag = GradOperation(get_by_list=True), sens is not None
        self.grad_reducer: Any = step_reducer(optimizer)
        self._store = BucketStore()
        # Subclasses read these, and call `grad_reducer` if `reducer_flag` is set.
        self.parallel_mode = current().config.mode
        self.is_distributed = self.parallel_mode != "stand_alone"
        self.reducer_flag = self.parallel_mode in LOCAL_VIEW_MODES
        if self.reducer_flag:
            self.mean, self.degree = map(
                get_auto_parallel_context, ("gradients_mean", "device_num")
            )
        capture_if_asked(self)

    def _register_all(self, attribute: str, items: Any) -> None:
        super()._register_all(attribute, items)
        if accumulated_parts(getattr(self, "network", None), True):
            as_accumulators(items)

    @property
    def weights(self) -> Any:
        """The parameters that get gradients: the optimizer's, unless others are assigned."""
        return vars(self).get("weights", self.optimizer.parameters)

    @weights.setter
    def weights(self, value: Any) -> None:
        vars(self)["weights"] = value

    def _keeps_gradients_private(self, rank: Rank) -> bool:
        """Whether no code of the user's could hold on to a gradient."""
        ours = getattr(type(self.optimizer), "construct", None) is Optimizer.construct
        if (
            rank.is_dry_run
            or self.return_grad
            or not ours
            or type(self.grad_reducer) is not StepReducer
        ):
            return False
        with no_dispatch():
            return not any(map(has_hooks, self.weights))

    def _gradients(self, inputs: Any, sens: Any) -> tuple[Any, Any]:
        """The loss, and the reduced gradients. They may be views that the next step reuses."""
        rank, reducer, weights = current(), self.grad_reducer, self.weights
        overlap = isinstance(reducer, StepReducer) and reducer._active(rank)
        store = self._store if self._keeps_gradients_private(rank) else None
        started: list[ReplicaSums] = []
        handles: list[Any] = []

        def before_backward() -> None:
            if overlap and rank.step:
                with no_dispatch():
                    leaves = [resolved(rank, p) for p in reducer._shared.values()]
                tables = {
                    at
                    for at, leaf in enumerate(leaves)
                    if id(leaf) in rank.step.parts[SparseGrads].tables
                }
                started.append(reducer._begin(rank, tables, store))
                with no_dispatch():
                    handles.extend(started[0].watch())

        if overlap:
            reducer._compare(rank)
        try:
            loss, _, grads = differentiate(
                self.network, inputs, {}, (), weights, sens, False, before_backward, store
            )
        finally:
            for handle in handles:
                handle.remove()
        grads = reducer._finish(rank, started[0], grads) if started else reducer(grads)
        if store:
            store.end_step()
        return loss, grads

    def construct(self, *inputs: Any) -> Any:
        sens = None if isinstance(self.sens, float) and self.sens == 1 else self.sens
        loss, grads = self._gradients(inputs, sens)
        self.optimizer(grads)
        if not self.return_grad:
            return loss
        return loss, {weight.name: grad for weight, grad in zip(self.weights, grads)}
