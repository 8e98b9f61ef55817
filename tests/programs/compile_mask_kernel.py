"""Compile dropout's kernel for an H100, which takes no GPU. The interpreter forgives more."""

import triton
from triton.backends.compiler import GPUTarget

from mstorch._runtime.tensor import rng
from mstorch._runtime.tensor.mask_kernel import BLOCK, write_mask

for out, dims, wide in (("*i16", 1, False), ("*i32", 3, False), ("*i64", 4, True)):
    steps = dict.fromkeys(["lengths", "strides"], ("i64" if wide else "i32",) * dims)
    constants = {"HASH": (rng._STEP, rng._M1, rng._M2), "IS_WIDE": wide, "BLOCK": BLOCK}
    types = dict.fromkeys(write_mask.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(write_mask, types | steps | {"out": out}, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
print("passed")
