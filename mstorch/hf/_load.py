"""`from_pretrained`: transformers decides where each stored tensor goes, and we read the shards.

Its own loading code runs unchanged, but on tensors that have not been read. That leaves a model on
the meta device in which each weight knows where its values are, and new heads have theirs.
"""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from .._runtime.base import ParallelError, no_dispatch, user_line
from .._runtime.state import Rank
from ..checkpoint._files import read_file
from ..checkpoint._live import assign
from ..checkpoint._named import some
from ..checkpoint._participants import Participants
from ..checkpoint._pretrained_keys import entries, with_model_keys
from ..checkpoint._state import connected
from ..checkpoint._stored import CheckpointError, StoredTensor
from ..checkpoint._unread import Unread, in_memory
from ..parallel import parallelize

_SOURCE = "_mstorch_source"  # the attribute of a meta weight that says where its values are
_is_ours = ContextVar("_is_ours", default=False)
_REFUSED = {
    "device_map": "Each rank keeps its shards on its own device; see cpu_offload.",
    "distributed_config": "Give tp_size and fsdp_size.",
    "tp_plan": "Give it as `plan`.",
    "device_mesh": "Give tp_size and fsdp_size.",
    "quantization_config": "Quantized weights cannot be sharded.",
    "gguf_file": "Convert it to safetensors first.",
    "use_kernels": "Call custom kernels through mstorch.local_map.",
}


def from_pretrained(
    cls: Any,
    name_or_folder: str | os.PathLike[str],
    plan: Mapping[str, Any] | str | None = None,
    **sizes: Any,
) -> Any:
    """Load a model already parallelized, reading only this rank's shards. Every rank calls this.

    Args:
        cls: A class of transformers, such as `AutoModelForCausalLM`.
        name_or_folder: As in transformers, also a PEFT adapter's folder.
        plan: As for `parallelize`; by default the model's own `tp_plan`.
        sizes: `parallelize`'s keywords, such as `tp_size` and `fsdp_size`. All others, such as
            `dtype` and `num_labels`, go to `cls.from_pretrained`.

    Example:
        >>> import tempfile, mstorch as ms
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from mstorch import hf
        >>> tiny = LlamaConfig(hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> def rank():
        ...     model = hf.from_pretrained(LlamaForCausalLM, folder, tp_size=2)
        ...     return model.model.layers[0].mlp.up_proj.weight.sharding
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     LlamaForCausalLM(tiny).save_pretrained(folder)
        ...     print(ms.simulate(rank, 2)[0])
        [8/2, 64]
    """
    if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
        raise TypeError(
            f"from_pretrained at {user_line()} takes a class such as AutoModelForCausalLM first, "
            f"and then the name or folder, not {cls!r:.80}."
        )
    for name in (name for name in _REFUSED if sizes.get(name)):
        raise ParallelError(f"from_pretrained at {user_line()} takes no {name}. {_REFUSED[name]}")
    known = inspect.signature(parallelize).parameters
    ours = {name: sizes.pop(name) for name in list(sizes) if name in known}
    ranks = Participants(connected(), "Loading", name_or_folder)
    with _drawing_alike(ranks):
        result = ranks.together(partial(_on_meta, cls, name_or_folder, sizes))
    model = result[0] if sizes.get("output_loading_info") else result
    if not isinstance(model, nn.Module):
        raise TypeError(f"from_pretrained at {user_line()} needs a model's class, not {cls}.")
    state = model.state_dict(keep_vars=True)
    sources = [(t, vars(t).pop(_SOURCE)) for t in state.values() if _SOURCE in vars(t)]
    filled = {id(tensor) for tensor, _ in sources}
    if lost := [name for name, t in state.items() if t.is_meta and id(t) not in filled]:
        raise CheckpointError(
            f"from_pretrained at {user_line()} cannot read {some(lost)} shard by shard. Load the "
            "model with transformers, and give it to mstorch.parallelize."
        )
    if plan == "auto":  # The first call shards the weights, and needs their values.
        ranks.together(partial(_fill, ranks.rank, sources))
    chosen: Any = model.tp_plan if plan is None else plan
    parallelize(model, chosen, **ours)
    if plan != "auto":
        ranks.together(partial(_fill, ranks.rank, sources))
    return result


def _fill(rank: Rank, sources: list[tuple[Tensor, StoredTensor]]) -> None:
    """It empties the list, since a source may hold on to the result of a conversion."""
    sources.reverse()
    with no_dispatch():
        while sources:
            assign(rank, *sources.pop(), False)


@contextmanager
def _drawing_alike(ranks: Participants) -> Iterator[None]:
    """New weights are drawn from rank 0's generator. A rank with another seed keeps its own."""
    own = torch.get_rng_state()
    first = torch.from_numpy(ranks.gather(own.numpy())[0])
    torch.set_rng_state(first.clone())
    try:
        yield
    finally:
        if not torch.equal(own, first):
            torch.set_rng_state(own)


def _on_meta(cls: Any, name_or_folder: Any, options: Mapping[str, Any]) -> Any:
    _intercept_loading()
    token = _is_ours.set(True)
    try:
        return cls.from_pretrained(name_or_folder, **{**options, "use_kernels": False})
    finally:
        _is_ours.reset(token)


@cache
def _intercept_loading() -> None:
    """An auto class finds the model's class itself, so we cannot hand it a subclass."""
    stock = PreTrainedModel._load_pretrained_model

    def load(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **more: Any
    ) -> Any:
        if not _is_ours.get():
            return stock(model, state_dict, checkpoint_files, load_config, **more)
        if load_config.hf_quantizer is not None:
            raise ParallelError(
                f"from_pretrained at {user_line()} finds a quantized model, whose weights cannot "
                "be sharded. Load one with floating-point weights."
            )
        state = _opened(checkpoint_files) if state_dict is None else state_dict
        info, offloaded = stock(model, state, checkpoint_files, load_config, **more)
        _note_sources(model)
        _compare_tied(model, info.missing_keys)
        return info, offloaded

    PreTrainedModel._load_pretrained_model = staticmethod(load)  # type: ignore[assignment]


def _opened(files: Sequence[str | Path]) -> dict[str, Any]:
    """Safetensors are read without mmap, whose pages would count as this rank's memory."""
    found: dict[str, Any] = {}
    for file in map(str, files):
        if file.endswith(".safetensors"):
            found |= read_file(file)
        else:
            found |= {name: in_memory(value) for name, value in load_state_dict(file).items()}
    return entries(found)


def _note_sources(model: nn.Module) -> None:
    """Make the unread tensors ordinary ones: weights stay on meta, and buffers are read."""
    for module in model.modules():
        for name, old in (*module.named_parameters("", False), *module.named_buffers("", False)):
            if not isinstance(old, Unread):
                continue
            if isinstance(old, nn.Parameter):
                room = torch.empty(old.stored.shape, dtype=old.stored.dtype, device="meta")
                new: Tensor = nn.Parameter(room, old.requires_grad)
                vars(new)[_SOURCE] = old.stored
            else:
                new = old.stored.copied().read()
            vars(new)["_is_hf_initialized"] = True
            setattr(module, name, new)


def _compare_tied(model: Any, missing: set[str]) -> None:
    """A file may hold both of two tied weights. transformers ties them only if they are equal."""
    for target, source in list(model.all_tied_weights_keys.items()):
        a, b = (vars(model.get_parameter_or_buffer(k)).get(_SOURCE) for k in (target, source))
        if a is None or b is None or a is b:
            continue
        if a.shape == b.shape and all(torch.equal(rows, b.read(box)) for box, rows in a.pieces()):
            missing.add(target)
        else:
            del model.all_tied_weights_keys[target]
            warnings.warn(
                f"The config ties {target} to {source}, but the checkpoint has different values "
                "for them, so they stay apart.",
                stacklevel=1,
            )


def load_weights(model: nn.Module, folder: str) -> None:
    """Fill a parallelized model's shards from what its `save_pretrained` wrote."""
    ranks, state = Participants(connected(), "Loading", folder), model.state_dict(keep_vars=True)

    def find() -> list[tuple[Tensor, StoredTensor]]:
        found = with_model_keys(model, read_file(folder))
        fitting = [k for k in state if k in found and found[k].shape == tuple(state[k].shape)]
        sources = {id(state[name]): (state[name], found[name]) for name in fitting}
        spared = getattr(model, "_keys_to_ignore_on_save", None) or ()
        if lost := [k for k in state if id(state[k]) not in sources and k not in spared]:
            raise CheckpointError(
                f"{folder}, read at {user_line()}, lacks {some(lost)}, or has other shapes."
            )
        return list(sources.values())

    ranks.together(partial(_fill, ranks.rank, ranks.together(find)))
