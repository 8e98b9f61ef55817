"""Slicing and gathering."""

__all__: list[str] = []
