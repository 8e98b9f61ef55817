"""Where MindSpore keeps operators before it makes them public."""

from .._paths import offer_operators

offer_operators(__name__)
