"""How a Module's batch is divided into micro-batches, so that the parts give the whole's result."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from .._runtime.base import (
    Args,
    Function,
    Inputs,
    Kwargs,
    map_distinct,
    no_dispatch,
    tensors_in,
    user_line,
)
from .._runtime.pipeline import Joining
from .._runtime.state import current
from .._runtime.step import part_bounds, rows_of
from .._runtime.tensor import global_shape

_CACHES = "cache", "past_key_values", "cache_params"
_IGNORED = -100  # the label that counts for nothing, in transformers as in torch
_COUNT = "num_items_in_batch"


def _is_hugging_face(module: nn.Module) -> bool:
    return hasattr(module, "config") and hasattr(module, "can_generate")


def changed_by_parts(model: nn.Module, given: Kwargs) -> str | None:
    """What a model would compute otherwise on micro-batches, if that shows."""
    if any(vars(module).get("batch_first") is False for module in model.modules()):
        return "sequences, if their length comes first"
    for module in (module for module in model.modules() if module.training):
        if any("BatchNorm" in kind.__name__ for kind in type(module).__mro__):
            return "batch statistics"
        is_dropout = "Drop" in type(module).__name__
        rates = (v for n, v in vars(module).items() if "drop" in n or (is_dropout and n == "p"))
        if any(isinstance(rate, float) and 0 < rate < 1 for rate in rates):
            return "dropout masks"
    return "contrastive loss" if given.get("return_loss") else None


def balancing_loss_of(model: Any, given: Kwargs) -> Function | None:
    """The routers' auxiliary loss, if the call asks for it. It is no mean of the parts'."""
    if not hasattr(model, "router_aux_loss_coef"):
        return None
    wanted = given.get("output_router_logits")
    if not (model.config.get_text_config().output_router_logits if wanted is None else wanted):
        return None
    homes = (sys.modules[kind.__module__] for kind in type(model).__mro__)
    return next(filter(None, (getattr(m, "load_balancing_loss_func", None) for m in homes)), None)


def collected_outputs() -> list[object]:
    """The lists in which transformers' hooks collect attentions and router logits."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    return [found] if collector and (found := collector.get()) else []


@dataclass
class Division:
    """How one call's inputs are divided into micro-batches."""

    model: Any
    args: Args
    kwargs: dict[str, Any]
    given: Kwargs  # both, by name
    rows: int
    count: int = 1
    factors: Sequence[float] = (1.0,)
    averages: bool = False  # whether the factors are shares of 1, or all 1 for a sum

    @staticmethod
    def of(model: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Division:
        names = inspect.signature(forward).parameters if args[1:] else ()
        shapes = (tensor.shape for tensor in tensors_in((args, kwargs)))
        rows = next((shape[0] for shape in shapes if shape), 1)
        return Division(model, args, dict(kwargs), {**dict(zip(names, args)), **kwargs}, rows)

    def _wants_cache(self) -> bool:
        if not _is_hugging_face(self.model):
            return False
        if any(self.given.get(name) is not None for name in _CACHES):
            return True
        if (wanted := self.given.get("use_cache")) is not None:
            return bool(wanted)
        if not getattr(self.model.config.get_text_config(), "use_cache", False):
            return False
        if self.model.training or self.given.get("labels") is not None:
            self.kwargs["use_cache"] = False
        return "use_cache" not in self.kwargs

    def _has_loose_images(self) -> bool:
        """Only the model knows to which rows they belong."""
        images = (v for name, v in self.given.items() if name.startswith("pixel_values"))
        return any(tensor.shape[0] != self.rows for tensor in tensors_in(list(images)))

    def choose(self, wanted: int | None, usual: int, reduction: str) -> None:
        """A cache is filled for the whole batch at once."""
        count = min(wanted or usual, self.rows)
        if count <= 1 or self._wants_cache():
            return
        if self._has_loose_images():
            self._warn("it cannot tell to which rows the images belong")
        elif wanted is None and (what := changed_by_parts(self.model, self.given)):
            self._warn(f"more would change the model's {what}. Give parallelize micro_batches")
        else:
            self.count, self.averages = count, reduction == "mean" and not self._has_summed_loss()
            self.factors = self._shares() if self.averages else [1.0] * count

    def _has_summed_loss(self) -> bool:
        return getattr(getattr(self.model, "config", None), "ctc_loss_reduction", "") == "sum"

    def _warn(self, why: str) -> None:
        said = (
            f"The call at {user_line()} runs as one micro-batch, so its stages take turns: {why}."
        )
        warnings.warn(said, stacklevel=1)

    def _shares(self) -> list[float]:
        """By the labels that count for a Hugging Face loss, and otherwise by rows."""
        counts = [1] * self.rows
        if (labels := self._labels()) is not None and not current().is_dry_run:
            counts = (labels != _IGNORED).reshape(self.rows, -1).sum(1).tolist()
        counts = counts if any(counts) else [1] * self.rows
        bounds = pairwise(part_bounds(self.rows, self.count))
        return [sum(counts[start:stop]) / sum(counts) for start, stop in bounds]

    def _labels(self) -> Tensor | None:
        model, shifted = self.model, self.given.get("shift_labels")
        labels = self.given.get("labels") if shifted is None else shifted
        if not (_is_hugging_face(model) and isinstance(labels, Tensor)):
            return None
        if labels.shape[:1] != (self.rows,) or hasattr(model.config, "ctc_loss_reduction"):
            return None
        is_causal = model.can_generate() and not model.config.is_encoder_decoder
        is_shifted_here = is_causal and shifted is None and labels.ndim > 1
        return labels[..., 1:] if is_shifted_here else labels

    @property
    def joining(self) -> Joining:
        bounds = pairwise(part_bounds(self.rows, self.count))
        return Joining(self.factors, [stop - start for start, stop in bounds])

    def parts(self, inputs: Inputs) -> list[Inputs]:
        """Tensors that are as long as the first are divided, and the others go to each part."""
        if self.count == 1:
            return [inputs]
        with no_dispatch():
            parts = [map_distinct(partial(self._rows, i), inputs) for i in range(self.count)]
        if (total := inputs[1].get(_COUNT)) is None or not self.averages:
            return parts
        # A model may divide by this count or ignore it. Either way, the factors are then right.
        return [(a, {**k, _COUNT: total * (f or 1.0)}) for (a, k), f in zip(parts, self.factors)]

    def _rows(self, index: int, tensor: Tensor) -> Tensor:
        is_batch = global_shape(tensor)[:1] == (self.rows,) and not isinstance(tensor, nn.Parameter)
        return rows_of(tensor, index, self.count) if is_batch else tensor

    @property
    def balancing_loss(self) -> Function | None:
        return balancing_loss_of(self.model, self.given) if self.count > 1 else None

    def completed(self, result: Any) -> Any:
        model, balancing = self.model, self.balancing_loss
        if not balancing or getattr(result, "aux_loss", None) is None:
            return result
        facts = model.num_experts, model.num_experts_per_tok, self.given.get("attention_mask")
        whole = balancing(result.router_logits, *facts)
        if result.loss is not None:
            result.loss = result.loss + model.router_aux_loss_coef * (whole - result.aux_loss)
        result.aux_loss = whole
        return result
