"""AdaSum's hosts. Its worlds are powers of two, so a set of axes is a set of bits of the rank."""

from .layout import Axes, Axis, Layout, unordered

HOST_SIZE = 8  # consecutive ranks, as MindSpore assumes whatever the machines are


def has_hosts(world: int) -> bool:
    return world > HOST_SIZE and world.bit_count() == 1


def bits_of(axes: Axes) -> int:
    return sum(stride * (size - 1) for stride, size in axes)


def axes_of(bits: int) -> Axes:
    return unordered(Axis(1 << i, 2) for i in range(bits.bit_length()) if bits >> i & 1)


def across_hosts(layout: Layout) -> int:
    """The bits between hosts along which ranks hold different blocks or terms."""
    return bits_of(layout.axes + layout.partial) & -HOST_SIZE


def replica_bits(layout: Layout) -> int:
    """The bits between hosts along which ranks hold copies."""
    return (layout.world - HOST_SIZE) & ~across_hosts(layout)
