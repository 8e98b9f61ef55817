"""Another path to the operators of `auto_generate`."""

from ._paths import offer_generated

__all__ = []

offer_generated(__name__)
