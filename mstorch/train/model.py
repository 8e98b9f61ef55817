"""`Model`: the loops that train, evaluate and predict."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from .. import amp
from .._runtime.base import user_line
from ..common._capture import capture_if_asked
from ..context import ParallelMode as ParallelMode
from ..nn.cell import Cell
from ..nn.wrap.cell_wrapper import WithEvalCell, WithLossCell
from ..nn.wrap.loss_scale import ScaleLink
from ..ops._gradients import as_root_call
from ._batches import Batch, Reader, as_batch
from ._evaluation import by_name, evaluators, joined, unsharded, update
from ._in_step import in_step
from ._plans import context_of, first_batch, only_plans, place, plan
from ._resuming import Tracker
from ._sink import shown_in_sink_mode
from ._team import Point, Team
from .callback._base import (
    Callback,
    CallbackList,
    RunContext,
    _InternalCallbackParam,
    require_count,
)
from .metrics import Loss, Metric

__all__ = ["Model"]


class Model:
    """A network with its loss, optimizer and metrics. Call its methods on every rank.

    Without `loss_fn` the network returns the loss, and without `optimizer` it takes the step
    itself. Where `device_num` is above 1 and no launcher has started the ranks, the methods plan
    their work, warn, and compute nothing.

    Args:
        network: A Cell or a torch Module.
        loss_fn: Takes the network's result and the labels.
        optimizer: One of `mstorch.nn`'s.
        metrics: For `eval`: a set of names, such as `{"acc"}`, or a dict of `Metric`s.
        eval_network: What `eval` calls in place of the network with its loss.
        eval_indexes: The places of the loss, the predictions and the labels in that one's result.
        amp_level: The mixed precision: "O0" for none, "O1" to "O3", or "auto".
        boost_level: Only "O0".
        kwargs: For `amp.build_train_network`, such as `loss_scale_manager`.

    Example:
        >>> import mstorch as ms
        >>> net, batches = ms.nn.Dense(2, 1), [(ms.ops.ones((4, 2)), ms.ops.ones((4, 1)))]
        >>> optimizer = ms.nn.SGD(net.trainable_params(), 0.1)
        >>> model = ms.Model(net, ms.nn.MSELoss(), optimizer, metrics={"loss"})
        >>> model.train(10, batches)
        >>> print(model.eval(batches)["loss"] < 1e-3)
        True
    """

    _loss_fn: Any
    _eval_network: Any
    _train_network: Any

    def __init__(
        self,
        network: torch.nn.Module,
        loss_fn: Callable[..., Any] | None = None,
        optimizer: Cell | None = None,
        metrics: Mapping[str, Metric] | Collection[str] | None = None,
        eval_network: torch.nn.Module | None = None,
        eval_indexes: Sequence[int] | None = None,
        amp_level: str = "O0",
        boost_level: str = "O0",
        **kwargs: Any,
    ) -> None:
        if not isinstance(network, torch.nn.Module):
            raise TypeError(f"Model at {user_line()} takes a Cell, not a {type(network).__name__}.")
        self._network, self._loss_fn, self._optimizer = network, loss_fn, optimizer
        self._metrics, self._manager = by_name(metrics), kwargs.get("loss_scale_manager")
        if eval_indexes is not None and len(eval_indexes) != 3:
            raise ValueError(
                f"Model at {user_line()} needs three eval_indexes: the positions of the loss, the "
                "predictions and the labels."
            )
        self._eval_network, self._eval_indexes = eval_network, eval_indexes
        self._evaluates_loss_fn = bool(self._metrics) and eval_network is None
        if self._evaluates_loss_fn:
            if loss_fn is None:
                raise ValueError(f"The metrics at {user_line()} need a loss_fn or an eval_network.")
            self._eval_network = WithEvalCell(network, loss_fn, amp_level in ("O2", "O3", "auto"))
            self._eval_indexes = 0, 1, 2
        kwargs.pop("boost_config_dict", None)
        if optimizer is not None:
            step = amp.build_train_network(
                network, optimizer, loss_fn, amp_level, boost_level, **kwargs
            )
        elif amp_level != "O0" or any(value is not None for value in kwargs.values()):
            given = [*kwargs, f"amp_level={amp_level!r}"][0]
            raise ValueError(f"Model at {user_line()} cannot use {given} without an optimizer.")
        else:
            step = network if loss_fn is None else WithLossCell(network, loss_fn)
        self._train_network = capture_if_asked(step) if isinstance(step, Cell) else step

    @property
    def train_network(self) -> Any:
        """The Cell that takes one training step on a batch."""
        return self._train_network

    @property
    def eval_network(self) -> Any:
        """The Cell whose outputs feed the metrics, or None."""
        return self._eval_network

    @property
    def predict_network(self) -> Any:
        """The network as it was given."""
        return self._network

    def train(
        self,
        epoch: int,
        train_dataset: Any,
        callbacks: Callback | Sequence[Callback] | None = None,
        dataset_sink_mode: bool = False,
        sink_size: int = -1,
        initial_epoch: int = 0,
    ) -> None:
        """Train from `initial_epoch` up to `epoch`.

        Args:
            epoch: The number of epochs in all, with those before `initial_epoch`.
            train_dataset: An `mstorch.dataset`, a `DataLoader` or any iterable of batches.
            callbacks: One callback or several, such as `ModelCheckpoint`.
            dataset_sink_mode: Whether `sink_size` applies. Callbacks see each step either way.
            sink_size: The steps of an epoch; the next one reads on from there. -1 is all the data.
            initial_epoch: The number of epochs that are complete. After a load of a file that
                training has saved, it then goes on exactly where that was.
        """
        self.fit(
            epoch, train_dataset, None, 1, callbacks, dataset_sink_mode, False, sink_size,
            initial_epoch,
        )  # fmt: skip

    def fit(
        self,
        epoch: int,
        train_dataset: Any,
        valid_dataset: Any = None,
        valid_frequency: int | Sequence[int] = 1,
        callbacks: Callback | Sequence[Callback] | None = None,
        dataset_sink_mode: bool = False,
        valid_dataset_sink_mode: bool = False,
        sink_size: int = -1,
        initial_epoch: int = 0,
    ) -> None:
        """Like `train`, and evaluate after every `valid_frequency` epochs, or those in a list."""
        require_count("Model", "initial_epoch", initial_epoch, 0)
        require_count("Model", "epoch", epoch, initial_epoch + 1)
        if sink_size != -1:
            require_count("Model", "sink_size", sink_size, 1)
        checked: Any = () if valid_dataset is None else valid_frequency
        if not isinstance(checked, (list, tuple)):
            every = require_count("Model", "valid_frequency", checked, 1)
            checked = range(every, epoch + 1, every)
        if checked:
            self._require_metrics()
        hooks = CallbackList(callbacks)
        steps = sink_size if dataset_sink_mode and sink_size > 0 else None
        with context_of(self._train_network) as rank:
            if only_plans(rank, "trains nothing"):
                self.build(train_dataset, valid_dataset)
                return
            team, step = Team(rank), self._train_network
            reader = Reader(train_dataset, team)
            size = reader.size()
            run = self._run_context(
                team,
                hooks,
                mode="train",
                train_network=shown_in_sink_mode(rank, step) if dataset_sink_mode else step,
                train_dataset=train_dataset,
                epoch_num=epoch - initial_epoch,
                cur_epoch_num=initial_epoch,
                batch_num=steps or size,
                dataset_sink_mode=dataset_sink_mode,
                sink_size=sink_size,
            )
            start = reader.take_start() or (initial_epoch * steps if steps else 0)
            passes, skip = divmod(start, size) if start and size else (initial_epoch, 0)
            tracker = Tracker(run, reader, steps)
            resumes = tracker.restore()
            reader.agree(passes if initial_epoch or start else None)
            if resumes and tracker.move_reader():
                skip = 0
            if tracker.lacks_validation(checked):  # It may draw random numbers.
                unseen = self._run_context(team, CallbackList(None))
                self._evaluate(valid_dataset, CallbackList(None), unseen)
            with tracker.running():
                self._train_epochs(epoch, tracker, skip, hooks, valid_dataset, checked)

    def _train_epochs(
        self,
        last: int,
        tracker: Tracker,
        skip: int,
        hooks: CallbackList,
        valid_dataset: Any,
        checked: Collection[int],
    ) -> None:
        run, reader, steps = tracker.run, tracker.reader, tracker.steps
        args, stream = run.original_args(), reader.for_ever(skip)
        if isinstance(self._manager, amp.DynamicLossScaleManager):
            self._manager._follow(ScaleLink.of(self._optimizer).get())
        self._train_network.train()
        with hooks.running("train", run):
            while args.cur_epoch_num < last and not run._stops():
                args.cur_epoch_num += 1
                hooks("train_epoch_begin", run)
                run._step = tracker.steps_done_in(args.cur_epoch_num)
                if steps:
                    batches = islice(stream, steps - run._step)
                else:
                    batches = islice(reader.one_pass(), skip, None)
                    run._step, skip = skip or run._step, 0
                self._train_epoch(in_step(reader, batches, run, True), hooks, tracker)
                with tracker.ending_epoch():
                    if args.cur_epoch_num in checked:
                        self._validate(valid_dataset, hooks.for_validation(), run)
                hooks("train_epoch_end", run)
                args.pop("metrics", None)
                args.pop("eval_results", None)

    def _run_context(self, team: Team, hooks: CallbackList, **args: Any) -> RunContext:
        args = {"cur_step_num": 0, "net_outputs": None, **args}
        params = _InternalCallbackParam(
            network=self._network,
            loss_fn=self._loss_fn,
            optimizer=self._optimizer or getattr(self._network, "optimizer", None),
            parallel_mode=team.rank.config.mode,
            device_number=len(team.members),
            list_callback=hooks.callbacks,
        )
        params.update(args)
        run = RunContext(params)
        run._team = team
        run._watched = any(team.gather(Point.START, bool(hooks.callbacks)))
        return run

    def _train_epoch(self, batches: Iterator[Any], hooks: CallbackList, tracker: Tracker) -> None:
        run = tracker.run
        args = run.original_args()
        for batch in batches:
            run._step += 1
            args.cur_step_num += 1
            args.train_dataset_element = self._checked(batch)
            hooks("train_step_begin", run)
            if not self._network.training:  # A callback has evaluated it.
                self._train_network.train()
            with run._call if isinstance(self._train_network, Cell) else nullcontext():
                outputs = self._train_network(*batch)
            args.net_outputs = unsharded(outputs) if run._watched else outputs
            if self._manager and self._manager.get_drop_overflow_update():
                self._manager.update_loss_scale(bool(outputs[1]))
            tracker.step_ended()
            hooks("train_step_end", run)
        if not run._step and not run.get_stop_requested():
            raise ValueError(
                f"The data set given to Model at {user_line()} has no batch for epoch "
                f"{args.cur_epoch_num}."
            )
        args.batch_num = args.batch_num or run._step

    def _checked(self, batch: Batch) -> Batch:
        if self._loss_fn is not None and len(batch) != 2:
            raise ValueError(
                f"With a loss_fn, Model at {user_line()} needs two columns, data and labels, not "
                f"{len(batch)}. For more, let the network return the loss."
            )
        return batch

    def _require_metrics(self) -> None:
        if not self._metrics:
            raise ValueError(f"To evaluate at {user_line()}, give the Model some metrics.")

    def eval(
        self,
        valid_dataset: Any,
        callbacks: Callback | Sequence[Callback] | None = None,
        dataset_sink_mode: bool = False,
    ) -> dict[str, Any]:
        """The metrics over the rows of all ranks, by name. Every rank gets the same."""
        self._require_metrics()
        hooks = CallbackList(callbacks)
        with context_of(self._eval_network) as rank:
            if only_plans(rank, "evaluates nothing"):
                self.build(None, valid_dataset)
                return {}
            run = self._run_context(evaluators(rank), hooks, dataset_sink_mode=dataset_sink_mode)
            return self._evaluate(valid_dataset, hooks, run)

    def _validate(self, data: Any, hooks: CallbackList, training: RunContext) -> None:
        args = training.original_args()
        run = self._run_context(training._team, hooks, **{**args, "cur_step_num": 0})
        args.metrics = self._evaluate(data, hooks, run)
        args.eval_results = run.original_args().eval_results

    def _evaluate(self, data: Any, hooks: CallbackList, run: RunContext) -> dict[str, Any]:
        args, reader, loss = run.original_args(), Reader(data, run._team), Loss()
        reader.agree()
        args.update(mode="eval", eval_network=self._eval_network, valid_dataset=data)
        args.batch_num = reader.size()
        for metric in self._metrics.values():
            metric.clear()
        self._eval_network.train(False)
        with hooks.running("eval", run):
            hooks("eval_epoch_begin", run)
            for batch in in_step(reader, reader.one_pass(), run, False):
                run._step += 1
                args.cur_step_num, args.eval_dataset_element = run._step, batch
                hooks("eval_step_begin", run)
                args.net_outputs = outputs = self._global_outputs(run._team, batch)
                hooks("eval_step_end", run)
                for metric in [*self._metrics.values(), *[loss] * bool(self._eval_indexes)]:
                    update(metric, outputs, self._eval_indexes)
            if not run._step:
                raise ValueError(
                    f"The data set that Model evaluates at {user_line()} has no batch."
                )
            hooks("eval_epoch_end", run)
            args.metrics = {name: metric.eval() for name, metric in self._metrics.items()}
            args.eval_results = args.metrics | (
                {"eval_loss": loss.eval()} if self._eval_indexes else {}
            )
        return args.metrics

    @torch.no_grad()
    def _global_outputs(self, team: Team, batch: Batch | None) -> tuple[Any, ...]:
        outputs, net = None, self._eval_network
        if batch is not None:
            batch = self._checked(batch) if self._evaluates_loss_fn else batch
            result = unsharded(as_root_call(net, net, batch, {}))  # A direct call gives local rows.
            outputs = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        if outputs is not None and (team.rank.config.global_view or len(team.members) == 1):
            return outputs
        outputs = joined(team, batch, outputs, getattr(self._loss_fn, "reduction", "") == "sum")
        if self._evaluates_loss_fn and team.rank.config.mode == "data_parallel":
            # With class weights or ignored labels, no mean of the ranks' losses is the batch's.
            return self._loss_fn(*outputs[1:]), *outputs[1:]
        return outputs

    def predict(self, *predict_data: Any, backend: str | None = None, config: Any = None) -> Any:
        """The network's result when it is not training. For local inputs, this rank's rows."""
        if backend not in (None, "lite"):
            raise ValueError(f"Model.predict at {user_line()} has no backend {backend!r}.")
        self._network.train(False)
        with context_of(self._network) as rank, torch.no_grad():
            if only_plans(rank, "returns None"):
                plan(self._network, as_batch(predict_data))
                return None
            return self._network(*as_batch(predict_data))

    def build(
        self,
        train_dataset: Any = None,
        valid_dataset: Any = None,
        sink_size: int = -1,
        epoch: int = 1,
        sink_mode: bool = True,
    ) -> None:
        """Plan for the first batch of each data set, so that a bad strategy shows early."""
        if train_dataset is None and valid_dataset is None:
            raise ValueError(f"Model.build at {user_line()} needs a data set.")
        if valid_dataset is not None:
            self._require_metrics()
            plan(self._eval_network.train(False), first_batch(valid_dataset))
        if train_dataset is not None:
            plan(self._train_network.train(), self._checked(first_batch(train_dataset)))

    def infer_train_layout(
        self, train_dataset: Any, dataset_sink_mode: bool = True, sink_size: int = -1
    ) -> dict[str, Any]:
        """Shard the parameters as a step would, without taking one. Returns their layouts."""
        return place(self._train_network.train(), self._checked(first_batch(train_dataset)))

    def infer_predict_layout(
        self, *predict_data: Any, skip_backend_compile: bool = False
    ) -> dict[str, Any]:
        """Shard the parameters as `predict` would. Returns their layouts."""
        return place(self._network.train(False), as_batch(predict_data))
