"""Mixtures of experts, whose weights stay where they are."""
