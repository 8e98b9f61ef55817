"""From a name, folder or config to a model on the meta device, and a batch that trains it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from .request import Refusal

MOST_LAYERS = 1024
_LARGEST_FILE = 2**24  # bytes. Some configs list thousands of labels.
_HEADS = "MASKED_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC"
_ENCODER_DECODER_HEADS = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"


def brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def read_config(name: str) -> Any:
    """Code that comes with a model is never run."""
    path = Path(name)
    try:
        if path.is_dir() or path.is_file():
            return _from_file(path / "config.json" if path.is_dir() else path)
        if name.endswith(".json") or name.startswith((".", "/", "~")) or not name:
            raise Refusal("There is no such file or folder.")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each config class checks its values in its own way.
        raise Refusal(f"cannot read a config from {name!r}. {brief(error)}") from None


def _from_file(path: Path) -> Any:
    if not path.is_file():
        raise Refusal("The folder has no config.json.")
    if path.stat().st_size > _LARGEST_FILE:
        raise Refusal("It is too large for a config. Give the model's folder, or its config.json.")
    try:
        values = json.loads(path.read_bytes(), object_hook=_with_infinities)
    except ValueError as error:
        raise Refusal(f"It is not JSON: {error}.") from None
    kind = values.pop("model_type", None) if isinstance(values, dict) else None
    if not isinstance(kind, str):
        raise Refusal('It has no "model_type", such as "llama".')
    if kind not in transformers.CONFIG_MAPPING:
        raise Refusal(f"transformers {transformers.__version__} has no model_type {kind!r}.")
    _check_depth(values)
    return transformers.CONFIG_MAPPING[kind].from_dict(values)


def _with_infinities(values: dict[str, Any]) -> object:
    """JSON has none, so transformers writes an object."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _check_depth(values: dict[str, Any]) -> None:
    if isinstance(depth := values.get("num_hidden_layers"), int) and depth < 0:
        raise Refusal(f"Its num_hidden_layers is {depth}.")
    for key, value in values.items():
        if isinstance(value, dict):
            _check_depth(value)
        is_depth = str(key).endswith(("_layers", "n_layer")) or key == "depth"
        if is_depth and isinstance(value, int) and value > MOST_LAYERS:
            raise Refusal(f"Its {key} is {value}, and the most that are planned is {MOST_LAYERS}.")


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _configs(value)


def _has_loss(kind: object) -> bool:
    """Some models without a head take labels all the same."""
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return False
    takes, name = inspect.signature(kind.forward).parameters, kind.__name__
    has_head = not name.endswith("Model") or "Head" in name
    return "return_loss" in takes or ("labels" in takes and has_head)


def _model_class(config: Any) -> Any:
    """The one that the config names, if that has a loss, and otherwise the usual one to train."""
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    heads = (*_ENCODER_DECODER_HEADS * bool(config.is_encoder_decoder), *_HEADS)
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in heads]
    usual = (m[type(config)] for m in (transformers.MODEL_MAPPING, *mappings) if type(config) in m)
    for found in chain(named, usual):
        if _has_loss(kind := found[0] if isinstance(found, tuple) else found):
            return kind
    raise Refusal(f"finds no class for {config.model_type!r} that computes a loss.")


def build(config: Any) -> Any:
    """In float32, as it is to be stored, and with every layer in use."""
    _check_depth(config.to_dict())
    kind = _model_class(config)
    if kind.config_class is type(text := config.get_text_config()):
        config = text
    for each in _configs(config):
        vars(each).update({key: 0.0 for key in vars(each) if key.endswith("layerdrop")})
        each.dtype = torch.float32
    try:
        with torch.device("meta"):
            return kind(config).float().train()
    except Exception as error:
        raise Refusal(f"cannot build a {kind.__name__} of this config. {brief(error)}") from None


def tensor_plan(model: Any) -> tuple[dict[str, str], dict[str, str]]:
    """The model's own plan, and a change to it: gathered logits would often be the peak."""
    own, head = dict(model.tp_plan or {}), model.get_output_embeddings()
    names = (name for name, module in model.named_modules() if module is head)
    changes = {name: "colwise" for name in names if own.get(name, "").startswith("colwise_")}
    return own, changes


def check_length(model: Any, length: int) -> None:
    """A table of positions ends, which a run on shapes would not notice."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = (m for n, m in model.named_modules() if "posit" in n or n.endswith("wpe"))
    sizes = [m.num_embeddings for m in tables if isinstance(m, torch.nn.Embedding)]
    if most and any(most <= size < length for size in sizes):
        raise Refusal(f"finds a table of {most} positions, too few for --length {length}.")


def batch_for(model: Any, rows: int, length: int, dtype: torch.dtype) -> dict[str, Any]:
    """Full rows with no padding. A model of text and images that can do without them gets text."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.ones(rows, length, dtype=torch.int64)
    is_contrastive, first = "return_loss" in takes, model.main_input_name

    def data(*shape: int) -> Tensor:
        return torch.empty(rows, *shape, dtype=dtype, device="meta")

    batch: dict[str, Any] = {"use_cache": False} if "use_cache" in takes else {}
    if first == "input_ids" or is_contrastive:
        batch["input_ids"] = ids
    if first == "pixel_values" or is_contrastive:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        batch["pixel_values"] = data(getattr(vision, "num_channels", 3), *sides)
    elif first == "input_features" and hasattr(config, "max_source_positions"):
        batch[first] = data(config.num_mel_bins, 2 * config.max_source_positions)
    elif first == "input_values":
        batch[first] = data(length)
    elif first != "input_ids":
        raise Refusal(f"cannot make up the {first} that a {type(model).__name__} takes.")
    if is_contrastive:
        return batch | {"return_loss": True}
    name = type(model).__name__
    has_one_label = name.endswith("Classification") and "Token" not in name
    return batch | {"labels": ids[:, 0].clone() if has_one_label else ids.clone()}
