"""The collectives that a program in the local view calls by hand."""

from . import collectives, messages, neighbors, torch_collectives
from .collectives import ManualCollective
