"""Reductions, scans and orderings."""

__all__: list[str] = []
