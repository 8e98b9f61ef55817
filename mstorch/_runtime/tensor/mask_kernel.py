"""`rng.random_bits` and a comparison in one Triton kernel. Importing this needs Triton."""

import triton
import triton.language as tl

BLOCK = 1024


# Its arguments are Triton's values, which Python's annotations cannot describe.
@triton.jit(do_not_specialize=["count", "top", "left", "seed", "key", "limit", "kept"])
def write_mask(  # type: ignore[no-untyped-def]
    out,
    count,
    lengths,
    strides,
    top,
    left,
    seed,
    key,
    limit,
    kept,
    HASH: tl.constexpr,
    IS_WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store `kept` where a draw is below `limit`, and 0 elsewhere.

    The shard has these `lengths`, innermost first. In the global tensor it has these `strides`, and
    starts `left` elements into the row at `top`. `HASH` holds the step and the two multipliers.
    """
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column, rest = at % lengths[0] + left, at // lengths[0]
    row = tl.zeros_like(at) + top
    for dim in tl.static_range(1, len(lengths)):
        row += rest % lengths[dim] * strides[dim]
        rest = rest // lengths[dim]
    x = (row + column).to(tl.int32) * HASH[0] + seed
    x ^= x >> 16 & 0xFFFF
    x ^= key
    if IS_WIDE:
        x ^= (row >> 32).to(tl.int32) * HASH[2]
    x *= HASH[1]
    x ^= x >> 15 & 0x1FFFF
    x *= HASH[2]
    tl.store(out + at, tl.where(x >> 8 < limit, kept, 0), at < count)
