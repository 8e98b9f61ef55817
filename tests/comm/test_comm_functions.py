"""Collectives and messages as functions."""

import pytest

import mstorch as ms
from mstorch.communication import comm_func, get_rank
from programs import comm_functions
from support import cut, normal, on_ranks


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_each_function_gives_numpys_result(world, transport):
    on_ranks(comm_functions.check, world, "data_parallel", transport)


def test_sizes_that_do_not_match_raise_on_every_rank():
    def run():
        x, sends = ms.Tensor(normal(4, 2)), [[1, 3], [2, 2]][get_rank()]
        with pytest.raises(ms.StrategyError, match=r"rank 0 sends .*\(1, 2\) to rank 0"):
            comm_func.all_to_all_single_with_output_shape((4, 2), x, None, sends)
        with pytest.raises(ms.ParallelError, match="needs another rank"):
            comm_func.send(x, get_rank())
        with pytest.raises(NotImplementedError, match="tag"):
            comm_func.send(x, 1 - get_rank(), tag=3)

    on_ranks(run, 2, "data_parallel")


def test_in_the_global_view_a_barrier_works_and_a_shard_is_refused():
    def run():
        comm_func.barrier()
        with pytest.raises(ms.ParallelError, match="one global value"):
            comm_func.all_reduce(cut(normal(4, 2), 2, 1))

    on_ranks(run, 2)
