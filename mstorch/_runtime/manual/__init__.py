"""The collectives that a program in the local view calls by hand."""

from . import collectives, neighbors
from .collectives import ManualCollective
