"""The engine, in rooms. Each imports only earlier ones, and only through their `__init__`.

base, comm, state, tensor, redistribute, data_parallel, dispatch, manual, step
"""
