"""Operators that treat each element of a batch alone: one rule, and tables of its entries."""
