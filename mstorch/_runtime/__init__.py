"""The engine: ranks, transports, operator dispatch, gradients and randomness."""
