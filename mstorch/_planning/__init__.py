"""Running a network without a cluster: dry runs, plans and verification."""
