"""The names that cells give to their parameters.

A name is the attribute path, with one exception. MindSpore's containers do not know where they
stand, and guess it from the names of the parameters that they hold. So what is appended to an empty
`self.layers` is `0.weight` until an outer cell renames it. Version 0.1 named it `layers.0.weight`,
which the parameter remembers: files of that version still load, and it takes that name again if
another parameter has the shorter one.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from itertools import islice

import torch

from ..common.parameter import Parameter, keep_names_apart

# Neither pickles nor copies must take the parent along, so it is no attribute.
_parents = weakref.WeakKeyDictionary[torch.nn.Module, "weakref.ref[torch.nn.Module]"]()
_with_guesses = weakref.WeakSet[torch.nn.Module]()  # outermost cells that hold a guessed name
_with_paths = weakref.WeakSet[torch.nn.Module]()  # those in which guessed names have collided


def prefix_names(module: torch.nn.Module, prefix: str, recurse: bool = True) -> None:
    """Name each parameter of `module` by `prefix` and its attribute path."""
    for path, child in module.named_modules():
        if hasattr(child, "_is_cell") and (recurse or not path):
            vars(child)["_prefix"] = f"{prefix}{path}." if path else prefix
    for path, parameter in module.named_parameters(recurse=recurse):
        if isinstance(parameter, Parameter):
            parameter.name = prefix + path
            vars(parameter).pop("_spellings", None)


def guessed_prefix(cells: Mapping[str, torch.nn.Module]) -> str:
    """What precedes the first cell's key in its parameter's name.

    A key that occurs twice in the name counts at its last place, unless the next cell's key stands
    at an earlier one. That guess can be wrong, but MindSpore's files have the names that it gives.
    """
    named = (
        (key, first.name.split("."))
        for key, cell in cells.items()
        for _, first in islice(cell.named_parameters(), 1)
        if isinstance(first, Parameter)
    )
    (key, words), (next_key, next_words) = next(named, ("", [])), next(named, ("", []))
    places = [i for i, word in enumerate(words) if word == key]
    shared = [i for i in places if next_words[i : i + 1] == [next_key]]
    return "".join(f"{word}." for word in words[: (shared or places[::-1] or [0])[0]])


def _outermost(module: torch.nn.Module) -> torch.nn.Module:
    seen = [module]
    while (link := _parents.get(seen[-1])) and (parent := link()) is not None:
        if any(parent is other for other in seen):
            break
        seen.append(parent)
    return seen[-1]


def name_child(
    parent: torch.nn.Module, child: torch.nn.Module, prefix: str, guess: str | None = None
) -> None:
    """Name a new child's parameters by `prefix`, or by a container's `guess` at it."""
    _parents[child] = weakref.ref(parent)
    prefix_names(child, prefix)
    if guess in (None, prefix) or (root := _outermost(parent)) in _with_paths:
        return
    _with_guesses.add(root)
    for path, parameter in child.named_parameters():
        if isinstance(parameter, Parameter):
            parameter.name = f"{guess}{path}"
            parameter._spellings = parameter.name, prefix + path


def check_guesses(cell: torch.nn.Module) -> None:
    """After `cell` has got new parameters: if two names collide, give up all the guessed ones."""
    if not _with_guesses or (root := _outermost(cell)) not in _with_guesses:
        return
    if keep_names_apart([parameter for _, parameter in root.named_parameters()]):
        _with_guesses.discard(root)
        _with_paths.add(root)
