"""MindSpore generates a class, an instance and a function for each operator."""

from __future__ import annotations

import sys
from importlib import import_module
from inspect import signature

from ... import ops
from ..._missing import explain_missing


def offer_generated(module: str) -> None:
    """`AddExt` gives `add_ext_op` and `add_ext`. Every name of `ops` is found too."""

    def find(name: str) -> object:
        names = vars(ops) | vars(sys.modules[__package__])
        if name in ("gen_ops_prim", "gen_ops_def") and module == __package__:
            return import_module(f"{module}.{name}")
        if name in names:
            return names[name]
        wanted = name.removesuffix("_op").replace("_", "")
        kind = next((names[n] for n in names if n != wanted == n.lower()), None)
        if not (isinstance(kind, type) and issubclass(kind, ops.Primitive)):
            return None
        # A function takes a primitive's attributes as arguments, so an instance is not enough.
        return None if signature(kind).parameters.keys() - {"name"} else kind()

    explain_missing(module, find)
