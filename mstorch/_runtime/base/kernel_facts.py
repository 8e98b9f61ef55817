"""What an ATen operator does besides computing, for those who record kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .pytree import Args, Kwargs, tensors_in
from .torch_private import Overload, QuietMode, no_dispatch, schema_of

STATISTICS = "running_mean", "running_var"  # Norms change these, and no schema says so.
_BLANKS = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
_FILLED_LIKE = "zeros_like ones_like full_like new_zeros new_ones new_full"
_READS = "_local_scalar_dense equal allclose is_nonzero"
_SIZED_BY_VALUES = "_unique _unique2 unique_dim unique_consecutive _pack_padded_sequence _ctc_loss"


class KernelRecorder(QuietMode):
    is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around the recorder's own work."""
        before, self.is_paused = self.is_paused, True
        try:
            with no_dispatch():
                yield
        finally:
            self.is_paused = before


class Kernel(NamedTuple):
    written: tuple[tuple[int, str], ...]  # the positions and names of what it changes
    is_blank: bool  # it only allocates
    takes_form: bool  # it reads the shape and type of its argument, and no value
    reads_value: bool  # into Python
    is_seeded: bool
    only_reshapes: bool  # in place


@cache
def kernel_of(op: Overload) -> Kernel:
    name, arguments = op.overloadpacket.__name__, schema_of(op).arguments
    written = tuple(
        (i, arg.name)
        for i, arg in enumerate(arguments)
        if (arg.alias_info and arg.alias_info.is_write)
        or (arg.name in STATISTICS and "backward" not in name)
    )
    return Kernel(
        written,
        is_blank=name in _BLANKS.split(),
        takes_form=name in (*_BLANKS.split(), *_FILLED_LIKE.split()),
        reads_value=name in _READS.split() or torch.Tag.data_dependent_output in op.tags,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
        only_reshapes=torch.Tag.inplace_view in op.tags,
    )


def written_by(op: Overload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    places = kernel_of(op).written
    if places and places[0][1] in STATISTICS:
        given = dict(zip((arg.name for arg in schema_of(op).arguments), args), **kwargs)
        places = places if given.get("training", given.get("use_input_stats", True)) else ()
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


def is_sized_by_values(op: Overload, args: Args, kwargs: Kwargs) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    is_tagged = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return is_tagged or op.overloadpacket.__name__ in _SIZED_BY_VALUES.split()
