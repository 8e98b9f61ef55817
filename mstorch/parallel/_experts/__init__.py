"""`ep_size`: a model's experts stay on their ranks, and tokens travel to them."""

from .placement import Found, Placement
from .replicas import Lender, lenders

__all__ = ["Found", "Lender", "Placement", "lenders"]
