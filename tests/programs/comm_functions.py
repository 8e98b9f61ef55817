"""Each of `comm_func` and `mint.distributed`, on any number of ranks above one."""

import numpy as np

import mstorch as ms
from mstorch.communication import comm_func as C
from mstorch.communication import create_group, get_group_size, get_rank
from mstorch.mint import distributed as D
from support import close, normal


def check():
    own, size = get_rank(), get_group_size()
    last, every = size - 1, [normal(2 * size, 3, seed=i) for i in range(size)]
    x, total, mine = ms.Tensor(every[own]), sum(every), slice(2 * own, 2 * own + 2)
    close(C.all_reduce(x)[0], total)
    result, handle = C.all_reduce(x, "max", async_op=True)
    handle.wait()
    close(result, np.max(every, 0))
    close(C.all_gather_into_tensor(x)[0], np.concatenate(every))
    close(C.reduce_scatter_tensor(x)[0], total[mine])
    close(C.broadcast(x, last), every[last])
    close(C.reduce(x, last), total if own == last else np.zeros(1))
    close(C.gather_into_tensor(x, last), np.concatenate(every) if own == last else np.zeros(1))
    close(C.scatter_tensor(x, last), every[last][mine])
    swapped = np.concatenate([rows[mine] for rows in every])
    close(C.all_to_all_single_with_output_shape(x.shape, x)[0], swapped)
    parts = [x[:i] for i in range(size)]
    close(C.all_to_all_with_output_shape([(own, 3)] * size, parts)[0], [r[:own] for r in every])

    def through_the_root(x):
        return C.gather_into_tensor(C.scatter_tensor(x, last), 0).square().sum()

    close(ms.grad(through_the_root)(x), 2 * every[own] * (own == last))

    after, before = (own + 1) % size, (own - 1) % size
    ring = [C.P2POp("isend", x, after), C.P2POp(C.irecv, x.shape, before, recv_dtype=x.dtype)]
    close(C.batch_isend_irecv(ring)[1], every[before])
    create_group("ends", [0, last])
    if own == 0:
        C.isend(x, last, "ends")
        C.send(2 * x, last)
    elif own == last:
        (first, early), (second, late) = C.irecv(x, 0, "ends"), C.irecv(x, 0)
        late.wait()
        early.wait()
        close([first, second], [every[0], 2 * every[0]])
    if own in (0, last):
        close(C.broadcast(x, last, "ends"), every[last])
        C.barrier("ends")
    C.barrier()

    y, rows = x.copy(), [ms.ops.zeros((i, 3)) for i in range(size)]
    assert D.all_reduce(y) is None
    close(y, total)
    D.all_gather(rows, x[:own])
    close(rows, [every[i][:i] for i in range(size)])
    D.all_to_all_single(y, x, async_op=True).wait()
    close(y, swapped)
    D.batch_isend_irecv([D.P2POp(D.irecv, y, before), D.P2POp(D.isend, x, after)])
    close(y, every[before])
    D.reduce_scatter(y := ms.ops.zeros((2, 3)), x.split(2))
    close(y, total[mine])
    D.broadcast_object_list(values := [own, "a"], last)
    assert values == [last, "a"]
