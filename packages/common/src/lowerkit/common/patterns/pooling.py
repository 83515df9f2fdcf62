"""Accessors for the arguments of pooling operators."""

from ..rewrite import Call
from ..rewrite.ops import expand_per_axis


def get_pool_geometry(pool: Call) -> list[list[int]]:
    """Return the kernel size, stride and padding of a 2-D pool, each with one value per axis."""
    return [expand_per_axis(sizes, 2) for sizes in (pool.kernel_size, pool.stride or pool.kernel_size, pool.padding)]
