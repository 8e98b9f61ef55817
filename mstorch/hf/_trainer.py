"""transformers' `Trainer`, for which a device is one data-parallel replica of the model."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from .. import checkpoint
from .._runtime.base import user_line
from .._runtime.comm import agree
from .._runtime.state import current
from ..checkpoint._files import is_model_folder
from ..parallel import full_state_dict
from ..parallel._forward import forward_of
from ._accelerator import Accelerator, in_processes, plain, refusal
from ._batches import Batches
from ._load import load_weights

_OPTIMIZER = "mstorch_optimizer"  # the subfolder of a checkpoint that has the optimizer's shards
_SIZES = "Give from_pretrained or parallelize a tp_size or an fsdp_size instead."
_REFUSED = {
    "fsdp": _SIZES,
    "deepspeed": _SIZES,
    "parallelism_config": _SIZES,
    "auto_find_batch_size": "A rank that ran out of memory would leave the others waiting.",
    "use_liger_kernel": "Call custom kernels through mstorch.local_map.",
    "save_on_each_node": "The ranks write one checkpoint together, in a folder that all see.",
    "enable_jit_checkpoint": "The ranks would not stop at one step; see checkpoint.preempted.",
}
# The others have kernels or hooks of their own, which would take a shard for the whole weight.
_OPTIMIZERS = "adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd"


def _check(args: transformers.TrainingArguments) -> None:
    for name in (name for name in _REFUSED if getattr(args, name, None)):
        raise refusal("Trainer", name, _REFUSED[name])
    if (optim := getattr(args.optim, "value", args.optim)) not in _OPTIMIZERS:
        advice = f"Use one of {', '.join(_OPTIMIZERS)}, or pass an optimizer of torch's."
        raise refusal("Trainer", f"optim={optim!r}", advice)
    if args.train_sampling_strategy == "batch_rebalance":
        advice = "Use 'group_by_length'."
        raise refusal("Trainer", "train_sampling_strategy='batch_rebalance'", advice)


def _last_complete(folder: str) -> str:
    """A job may have been killed while it saved. The trainer's state is written last."""
    for path in reversed(sort_checkpoints(folder)):
        with suppress(OSError, ValueError):
            json.loads(Path(path, TRAINER_STATE_NAME).read_bytes())
            return path
    raise ValueError(f"train at {user_line()} finds no complete checkpoint in {folder}.")


def _wait_for_all(claim: str) -> None:
    if current().world > 1:
        agree(current().transport, claim, None)


class Trainer(transformers.Trainer):
    """A `Trainer` for a parallelized model. Every rank runs it, with the same data set.

    The per-device batch sizes are for one data-parallel replica, whose ranks share the batch.
    It mixes with other subclasses: `class Mine(mstorch.hf.Trainer, Seq2SeqTrainer)`.

    Args:
        model: From `from_pretrained` or `mstorch.parallelize`, also inside PEFT's wrapper.
        args: transformers' `TrainingArguments`. Those that ask for another kind of parallelism,
            such as `fsdp` and `deepspeed`, are refused. The `ddp_*` options have no effect.
        kwargs: All the others of transformers' `Trainer`, such as `train_dataset`.

    Example:
        Under `mstorch run -n 2`:

        ```python
        import torch
        from transformers import AutoModelForCausalLM, TrainingArguments
        from mstorch import hf

        model = hf.from_pretrained(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M", tp_size=2)
        data = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(8, 8)]
        hf.Trainer(model, TrainingArguments("out", max_steps=2), train_dataset=data).train()
        model.save_pretrained("tuned")
        ```
    """

    takes_parallelized_models = True
    accelerator: Accelerator
    args: Any
    model: Any

    def create_accelerator_and_postprocess(self) -> None:
        """Check the arguments, and make the accelerator one of ours."""
        rank, args = in_processes("Trainer"), self.args
        _check(args)
        if args.use_cpu and rank.device.type != "cpu":
            advice = "The ranks are on GPUs; first call mstorch.set_context(device_target='CPU')."
            raise refusal("Trainer", "use_cpu", advice)
        if rank.device.type == "cpu" and (args.device.type, args.world_size) != ("cpu", rank.world):
            # Without use_cpu, accelerate takes each process on a CPU for the only one.
            args.use_cpu, args.dataloader_pin_memory = True, False
            del args._setup_devices
            args._setup_devices  # noqa: B018  (reading it sets accelerate up again)
        args._n_gpu = min(args.n_gpu, 1)  # With more, it would wrap the model in DataParallel.
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.accelerator._check_state()
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=args.eval_use_gather_object)
        if self.model is not None:
            self._follow(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """`model_init` must return a parallelized model."""
        self._follow(model := super().call_model_init(trial))
        return model

    def _follow(self, model: nn.Module) -> None:
        self.accelerator._batches = None
        self.accelerator._follow(model)
        if (forward := forward_of(model)) and forward.storage.cpu_offload:
            for name in filter(partial(getattr, self.args), ("bf16_full_eval", "fp16_full_eval")):
                raise refusal("Trainer", f"{name} with cpu_offload", "Use compute_dtype.")

    @property
    def _batches(self) -> Batches:
        return self.accelerator._division

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if forward_of(model) is None:
            super()._move_model_to_device(model, device)

    def get_tp_size(self) -> int:
        """All ranks, so that the base class does not multiply the loss by the replicas."""
        return self.accelerator.num_processes

    def get_total_train_batch_size(self, args: Any) -> int:
        """The rows of one optimizer step, over all replicas."""
        replicas = 1 if self.accelerator.split_batches else self._batches.replicas
        return self._train_batch_size * args.gradient_accumulation_steps * replicas

    @contextmanager
    def _counting_joined(self, name: str) -> Iterator[None]:
        """Show the base class the size of the batches that it really gets."""
        size = getattr(self.args, name)
        joined = 1 if self.accelerator.split_batches else self._batches.joined
        setattr(self.args, name, size * joined)
        try:
            yield
        finally:
            setattr(self.args, name, size)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._counting_joined("per_device_train_batch_size"):
            return super()._get_train_sampler(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each batch's loss counts by the rows of all the replicas that share it."""
        with self._counting_joined("per_device_eval_batch_size"):
            return super().evaluation_loop(*args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: Any, device: torch.device) -> Any:
        """The mean number of labels in the different batches, whose gradients are averaged.

        The base class passes their total and multiplies the loss instead. That is too much for the
        many models that accept the number and ignore it, such as classifiers and T5.
        """
        count = super()._get_num_items_in_batch(batch_samples, device)
        if not isinstance(count, Tensor):
            return count
        batches = self._batches.count if self.args.average_tokens_across_devices else 1
        return (count * self.get_tp_size()).round() / batches

    def floating_point_ops(self, inputs: Any) -> Any:
        """This rank's part of the batch's, since the base class sums over the ranks."""
        return super().floating_point_ops(inputs) / self._batches.sharing

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """The loss comes back as a plain tensor."""
        return plain(super().training_step(*args, **kwargs))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """The results come back as plain tensors, with sharded logits gathered."""
        return plain(super().prediction_step(*args, **kwargs))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """The base class reports the steps since the last log by this rank's losses alone."""
        self._tr_loss = self.accelerator.reduce(self._tr_loss, "mean")
        return super()._finalize_training(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With `resume_from_checkpoint=True`, it passes over a checkpoint that was cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_complete(self.args.output_dir)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The base class saves on the main process alone, but all ranks hold the weights."""
        folder = output_dir or self.args.output_dir
        if not _is_hugging_face(self.model):
            state = state_dict or full_state_dict(self.model, rank=0)
            super()._save(folder, {name: value.clone() for name, value in state.items()})
        elif self.args.should_save:
            super()._save(folder, state_dict)
        else:
            self.model.save_pretrained(folder, state_dict=state_dict, is_main_process=False)
        _wait_for_all("has saved the model")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        super()._save_checkpoint(model, trial)
        _wait_for_all("has saved a checkpoint")

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        _wait_for_all("has saved its generators")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        rows = self.get_total_train_batch_size(self.args)
        checkpoint.save(Path(output_dir, _OPTIMIZER), nn.Module(), self._optimizer, extra=rows)
        if self.args.should_save and self.lr_scheduler:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    @property
    def _optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and Path(checkpoint, _OPTIMIZER).is_dir():
            self._resume_optimizer(checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _resume_optimizer(self, folder: str) -> None:
        path, rows = Path(folder, _OPTIMIZER), self.get_total_train_batch_size(self.args)
        before = checkpoint.load(path, nn.Module(), self._optimizer, random_state=False).extra
        if self.lr_scheduler:
            self.lr_scheduler.load_state_dict(torch.load(Path(folder, SCHEDULER_NAME)))
        if before != rows and not self.args.ignore_data_skip:
            warnings.warn(
                f"{folder} was trained with {before} rows a step, and this job has {rows}, so it "
                "goes on from another place in the data. Change per_device_train_batch_size or "
                "gradient_accumulation_steps to make up for the number of replicas.",
                stacklevel=1,
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if is_model_folder(resume_from_checkpoint):
            load_weights(self.model if model is None else model, os.fspath(resume_from_checkpoint))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if (best := self.state.best_model_checkpoint) and is_model_folder(best):
            load_weights(self.model, best)
        else:
            super()._load_best_model()


def _is_hugging_face(model: nn.Module) -> bool:
    return isinstance(model, transformers.PreTrainedModel) or hasattr(model, "peft_config")
