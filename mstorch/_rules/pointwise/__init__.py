"""Operators that treat each element alone, or make it from its position."""
