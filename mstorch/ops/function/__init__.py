"""The operators as functions, by family. `ops.functional` gathers them."""
