"""Resizing, regions and boxes."""

__all__: list[str] = []
