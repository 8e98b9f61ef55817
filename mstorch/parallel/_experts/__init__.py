"""`ep_size`: a model's experts stay on their ranks, and tokens travel to them."""

from .placement import ExpertPlacement, Found
from .replicas import Lender, lenders

__all__ = ["ExpertPlacement", "Found", "Lender", "lenders"]
