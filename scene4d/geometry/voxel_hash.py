"""The int64 key of a voxel in an unbounded lattice, for hash tables, sorting and `unique`.

Each axis takes `KEY_BITS` bits, x in the highest. Keys are non-negative and sort lexicographically by (x, y, z) for
voxel indices in [-2^20, 2^20). Beyond that they wrap around: voxels 2^21 apart (42 km at 2 cm) share a key.
"""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from jaxtyping import Float, Int64
from numba.extending import register_jitable

if TYPE_CHECKING:
    from torch import Tensor

KEY_BITS = 21
IntArray = TypeVar("IntArray", np.ndarray, "Tensor")


@register_jitable(inline="always")
def append_key_axis(key: Any, voxel_index: Any, bit_count: int = KEY_BITS) -> Any:
    """Append one axis to `key`, which starts as 0. Takes int64 scalars (also in numba code), arrays or tensors."""
    return key << bit_count | (voxel_index + (1 << bit_count - 1)) & ((1 << bit_count) - 1)


def pack_voxel_keys(voxel_indices: IntArray, bit_count: int = KEY_BITS) -> IntArray:
    """Return the [...] keys of int64 `voxel_indices` [..., axes], an array or a tensor, with `bit_count` bits each."""
    axis_count = voxel_indices.shape[-1]
    if axis_count * bit_count > 63:
        raise ValueError(f"{axis_count} axes of bit_count={bit_count} do not fit in the 63 bits of a voxel key.")
    keys: Any = 0
    for axis in range(axis_count):
        keys = append_key_axis(keys, voxel_indices[..., axis], bit_count)
    return keys


def compute_voxel_keys(points: Float[np.ndarray, "n axes"], voxel_size: float) -> Int64[np.ndarray, " n"]:
    """Return the key of the voxel (or, with two axes, of the square) that contains each point."""
    return pack_voxel_keys(np.floor(points / voxel_size).astype(np.int64))
