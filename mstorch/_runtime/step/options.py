"""Options that a wrapper brings with it, so that the program needs no context."""

from contextlib import suppress
from weakref import WeakKeyDictionary

import torch

from ..base import Kwargs
from .reachable import reachable

# What `options_of` has found. It is None until there is a wrapper, to spare others the search.
_found: WeakKeyDictionary[object, Kwargs] | None = None


def bring(module: torch.nn.Module, options: Kwargs) -> None:
    """Make a stand-alone root call or a dry run that contains `module` take its options."""
    global _found
    vars(module)["_own_options"], _found = options, WeakKeyDictionary()


def options_of(owner: object) -> Kwargs:
    """The options of the outermost wrapper that a module or function reaches, or none."""
    if _found is None:
        return {}
    with suppress(KeyError, TypeError):  # A built-in function has no weak references.
        return _found[owner]
    brought = (vars(module).get("_own_options") for module in reachable(owner).modules)
    options: Kwargs = next((found for found in brought if found is not None), {})
    with suppress(TypeError):
        _found[owner] = options
    return options
