"""A Hugging Face checkpoint's tensors under its model's names, by transformers' own conversions."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._stored import StoredTensor
from ._unread import Unread, unread


class _Unopened:
    """An entry of a checkpoint, which transformers opens with `[...]`."""

    def __init__(self, name: str, stored: StoredTensor) -> None:
        self.name, self.stored = name, stored

    def __getitem__(self, _: object) -> Tensor:
        return self.stored.read() if self.name.endswith("_extra_state") else unread(self.stored)


def entries(values: Mapping[str, object]) -> dict[str, Any]:
    """A `state_dict` that transformers can load without reading it."""
    return {name: _Unopened(name, s) for name, s in values.items() if isinstance(s, StoredTensor)}


def _skeleton(model: Any) -> Any:
    """A stand-in that transformers may load into: the model's names and shapes, and no data."""
    root: Any = nn.Module()
    root.config, root.base_model_prefix = model.config, model.base_model_prefix
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or name.endswith("_extra_state"):
            continue
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        module.register_parameter(leaf, nn.Parameter(twin, False))
    return root


def with_model_keys(model: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, and what a transformers model makes of them. Other nets get them as they are."""
    found, library = dict(values), sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return found
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model

    # A model saves its keys as it has loaded them, which may have been by a `key_mapping`.
    used = copy.deepcopy(getattr(model, "_weight_conversions", None))
    for mapping in filter(None, (get_model_conversion_mapping(model), used)):
        skeleton, options = _skeleton(model), library.LoadStateDictConfig(weight_mapping=mapping)
        convert_and_load_state_dict_in_model(skeleton, entries(values), options)
        found |= {k: t.stored for k, t in skeleton.named_parameters() if isinstance(t, Unread)}
    return found
