"""Scattering and in-place updates."""

__all__: list[str] = []
