"""The collectives that a program in the local view calls by hand."""

from . import collectives, neighbors, torch_collectives
from .collectives import ManualCollective
