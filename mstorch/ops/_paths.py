"""MindSpore's many paths to one operator."""

from __future__ import annotations

import sys

from .._missing import explain_missing


def offer_operators(module: str) -> None:
    """Let a module give every name of `ops`, since MindSpore's releases move them about."""
    explain_missing(module, vars(sys.modules[__package__]).get)
