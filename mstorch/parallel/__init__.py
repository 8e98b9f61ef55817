"""Layouts, and wrappers that make a network parallel."""

__all__: list[str] = []
