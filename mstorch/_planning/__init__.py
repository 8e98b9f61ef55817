"""Running a network without a cluster: dry runs, plans, the search and verification."""
