"""`ep_size`: a model's experts stay on their ranks, and tokens travel to them."""

from .placement import Placement
from .replicas import Lender, lenders

__all__ = ["Lender", "Placement", "lenders"]
