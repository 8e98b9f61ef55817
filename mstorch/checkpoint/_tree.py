"""Nested Python values as JSON, with a key in place of each tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._runtime.base import user_line

Path = tuple[str | int, ...]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Encoder:
    """Collects the tensors that it meets. One that it meets twice keeps its first key."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self.keys: dict[int, str] = {}

    def _key(self, tensor: torch.Tensor, path: Path) -> str:
        key = self.keys.setdefault(id(tensor), dotted(path))
        if self.tensors.setdefault(key, tensor) is not tensor:
            raise ValueError(f"At {user_line()}, two tensors would be saved as {key!r}.")
        return key

    def encode(self, value: Any, path: Path) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": self._key(value, path)}
        if isinstance(value, np.ndarray):
            return {"array": self._key(torch.from_numpy(np.array(value)), path)}
        if isinstance(value, np.generic):
            return self.encode(value.item(), path)
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Mapping):
            pairs = [[self.encode(x, (*path, str(k))) for x in (k, v)] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, (*path, i)) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        raise TypeError(
            f"At {user_line()}, {dotted(path)} is a {type(value).__name__}. A checkpoint holds "
            "only tensors, arrays, numbers and strings, in dicts, lists and tuples."
        )


def decode(tree: Any, tensor: Callable[[str], Any]) -> Any:
    """The value, with `tensor(key)` for each tensor."""
    if isinstance(tree, list):
        return [decode(item, tensor) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensor(content)
    if kind == "array":
        return tensor(content).numpy()
    if kind == "bytes":
        return bytes.fromhex(content)
    items = decode(content, tensor)
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)


def entries(tree: Any) -> dict[Any, Any]:
    """The top level of an encoded dict."""
    return dict(tree["dict"])


def key_of(tree: Any) -> str | None:
    return tree.get("tensor") or tree.get("array") if isinstance(tree, dict) else None


def leaves(tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """As DCP flattens: into every dict, and into the sequences that hold a dict or a tensor."""
    content = tree if isinstance(tree, dict) else {"tuple": tree if isinstance(tree, list) else []}
    if "dict" in content:
        for name, item in content["dict"]:
            yield from leaves(item, (*path, str(name)))
        return
    inner = [x for i, item in enumerate(content.get("tuple", ())) for x in leaves(item, (*path, i))]
    if any(key_of(leaf) or str in map(type, at[len(path) :]) for at, leaf in inner):
        yield from inner
    else:
        yield path, tree
