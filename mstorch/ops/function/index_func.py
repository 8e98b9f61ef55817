"""Slicing, gathering and scattering as functions."""

from __future__ import annotations

__all__: list[str] = []
