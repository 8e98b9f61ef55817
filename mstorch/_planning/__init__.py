"""Running a network without a cluster: dry runs, plans, the search and verification."""

from . import steering  # noqa: F401  It hooks into the boundary.
