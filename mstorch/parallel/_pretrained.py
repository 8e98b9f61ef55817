"""`save_pretrained` for a sharded Hugging Face model, or for PEFT's wrapper around one.

The ranks gather a few megabytes at a time, which rank 0 writes straight to the file.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._runtime.base import Kwargs, ParallelError, no_dispatch, user_line
from .._runtime.redistribute import redistribution
from .._runtime.state import Rank, current
from .._runtime.tensor import dtensor, is_sharded
from .._sharding.layout import Box, Cut, Layout, full_box
from ..checkpoint._disk import Draft, drafting
from ..checkpoint._live import held_by
from ..checkpoint._participants import Participants
from ..checkpoint._safetensors import header_entries
from ..checkpoint._state import connected
from ..checkpoint._stored import BLOCK, StoredTensor, blocks, bytes_of, shape_of, within
from ..checkpoint._unread import unread

Tensors = dict[str, StoredTensor]


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Every rank must call this, unless none of what is to be saved is sharded."""
    save = partial(type(model).save_pretrained, model)
    options = inspect.signature(save).bind(*args, **kwargs).arguments
    options |= options.pop("kwargs", {})
    state = options.get("state_dict")
    state = model.state_dict(keep_vars=True) if state is None else state
    if not any(map(_is_part, state.values())):
        return save(*args, **kwargs)
    if (names := _adapter_keys(model, state, options)) is not None:
        state = {name: state[name] for name in names}
        if not any(map(_is_part, state.values())):
            return save(**options | {"state_dict": _full(current(), state)})
    for name in filter(options.get, ("push_to_hub", "distributed_checkpoint")):
        raise ParallelError(
            f"save_pretrained at {user_line()} takes no {name} for a sharded model. Save it to a "
            "folder, and upload or convert that."
        )
    ranks = Participants(connected(), "Saving", f"to {options['save_directory']}")
    if not any(ranks.gather(bool(options.pop("is_main_process", True)))):
        return None
    if names is None:
        return _save_weights(ranks, model, state, options)
    options |= {"state_dict": _full(ranks.rank, state), "is_main_process": ranks.index == 0}
    return ranks.together(partial(save, **options))


def _full(rank: Rank, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with no_dispatch():
        return {name: _gathered(rank, tensor).read() for name, tensor in state.items()}


def _is_part(value: object) -> bool:
    return is_sharded(value) or (isinstance(value, Tensor) and dtensor.is_dtensor(value))


def _adapter_keys(model: Any, state: Mapping[str, Any], options: Kwargs) -> list[str] | None:
    """The entries that PEFT will save, or None for a model without adapters."""
    if hasattr(type(model), "_init_weights") and not model._hf_peft_config_loaded:
        return None
    from peft import get_peft_model_state_dict

    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    twins = {k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in tensors.items()}
    embeddings, picked = options.get("save_embedding_layers", "auto"), []
    for adapter in model.peft_config:
        picked += get_peft_model_state_dict(model, twins, adapter, False, embeddings).values()
    known, adapters = set(map(id, picked)), set(model.peft_config)
    return [name for name in twins if id(twins[name]) in known or adapters & {*name.split(".")}]


def _gathered(rank: Rank, tensor: Tensor) -> StoredTensor:
    """A tensor's global value. Every rank must read the same boxes of it, in the same order."""
    shard = held_by(rank, tensor)
    if shard.slice_of is None:
        return shard
    layout = shard.slice_of.layout

    def fetch(box: Box) -> Tensor:
        cuts = [
            Cut(cut.axes, tuple(min(max(at, s.start), s.stop) - s.start for at in cut.bounds))
            for cut, s in zip(layout.cuts, box)
        ]
        source, held = Layout(layout.world, cuts), layout.box(rank.index)
        data = torch.empty(source.local_shape(rank.index), dtype=shard.dtype, device=rank.device)
        if data.numel():
            common = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, held))
            data.copy_(shard.fetch(within(tuple(common), held)))
        return redistribution(rank, source, Layout.replicated(shape_of(box), rank.world))(data)

    return StoredTensor(shard.dtype, layout.shape, fetch)


def _as_stored(rank: Rank, model: Any, state: Mapping[str, Tensor], original: bool) -> Tensors:
    """What transformers would write: no tied copies, and the `original` checkpoint's keys."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    own, ignored = model.state_dict(keep_vars=True), model._keys_to_ignore_on_save or ()
    # It tells tied weights by their memory, so each gets a stand-in of one element.
    marks = {id(tensor): torch.empty(1, device="cpu") for tensor in own.values()}
    kept = {name: marks[id(own[name])] for name in state if name in own}
    kept = remove_tied_weights_from_state_dict(kept, model)
    names = [name for name in state if (name in kept or name not in own) and name not in ignored]
    with no_dispatch():
        values = {name: _gathered(rank, state[name]) for name in names}
    if not original:
        return values
    renamed = revert_weight_conversion(model, {k: unread(v) for k, v in values.items()})
    return {name: tensor.stored for name, tensor in renamed.items()}


def _contents(tensors: Tensors) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece."""
    entries = header_entries(tensors)
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in (tensors[name] for name in entries):
        for box in blocks(full_box(tensor.shape), tensor.row_bytes, BLOCK):
            yield bytes_of(tensor.read(box))


def _write(draft: Draft | None, pieces: Iterator[bytes | memoryview]) -> None:
    try:
        for piece in pieces:
            if draft:
                draft.file.write(piece)
    except OSError:
        for _ in pieces:  # The other ranks go on gathering, and hear of the error afterwards.
            pass
        raise
    if draft:
        draft.sync()


def _save_weights(
    ranks: Participants, model: Any, state: Mapping[str, Tensor], options: Kwargs
) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    folder, variant = Path(options["save_directory"]), options.get("variant")
    original, tag = options.get("save_original_format", True), f".{variant}" * bool(variant)
    tensors = ranks.together(partial(_as_stored, ranks.rank, model, state, original))
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"model{tag}{{suffix}}.safetensors",
        max_shard_size=options.get("max_shard_size", "50GB"),
    )
    index = folder / f"model.safetensors.index{tag}.json"
    with ExitStack() as stack:

        def open_draft(name: str) -> Draft | None:
            return None if ranks.index else stack.enter_context(drafting(folder / name))

        drafts = []
        for name, keys in split.filename_to_tensors.items():
            drafts.append(ranks.together(partial(open_draft, name)))
            with no_dispatch():
                pieces = _contents({key: tensors[key] for key in keys})
                ranks.together(partial(_write, drafts[-1], pieces))

        def commit() -> None:
            """transformers writes the configs, and removes the numbered files of an older save."""
            type(model).save_pretrained(model, **{**options, "state_dict": {}})
            index.unlink(missing_ok=True)
            for draft in filter(None, drafts):
                draft.commit()
            if split.is_sharded:
                (folder / f"model{tag}.safetensors").unlink(missing_ok=True)
                metadata = {"total_parameters": model.num_parameters(), **split.metadata}
                contents = {"metadata": metadata, "weight_map": split.tensor_to_filename}
                index.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", "utf-8")

        ranks.together(lambda: None if ranks.index else commit())
