"""A hash map from the voxels of an unbounded lattice to consecutive indices, in order of insertion."""

import numpy as np
from jaxtyping import Bool, Float, Float64, Int64

from scene4d.geometry.voxel_hash import KEY_BITS, append_key_axis
from scene4d.utils.jit import jit

_BLOCK_VOXEL_COUNT = 64  # 4 x 4 x 4
_OFFSET_MASK = 3 << 2 * KEY_BITS | 3 << KEY_BITS | 3  # the bits of a key that locate a voxel within its block
_CHUNK_SIZE = 1024  # points whose keys are computed at a time
_IDENTITY = np.eye(4)
NEIGHBOUR_OFFSETS = np.argwhere(np.ones((3, 3, 3))) - 1  # [27, 3]: a voxel and those that touch it


class VoxelHashMap:
    """Hashes blocks of 4 x 4 x 4 voxels with linear probing, so that neighbouring points hit the CPU's cache."""

    def __init__(self, voxel_size: float, expected_count: int = 0) -> None:
        """Reserve capacity for about `expected_count` voxels of a surface. The capacity grows as needed."""
        self.voxel_size = float(voxel_size)
        self.count = 0
        self._block_count = 0
        slot_count = 1024 << (expected_count >> 12).bit_length()
        self._table = np.full((slot_count, 2), -1, np.int64)  # a block's key, and its row in `_blocks`
        self._blocks = np.empty((slot_count // 2, _BLOCK_VOXEL_COUNT), np.int32)  # each voxel's index, or -1

    def insert_points(
        self, points: Float[np.ndarray, "n 3"], world_from_points: Float64[np.ndarray, "4 4"] = _IDENTITY
    ) -> Int64[np.ndarray, " n"]:
        """Insert the voxel of each point, and return its index. Indices from the previous `count` on are new."""
        indices = np.empty(len(points), np.int64)
        done_count = 0
        while True:
            done_count, self._block_count, self.count = _insert_points(
                self._table,
                self._blocks,
                points,
                world_from_points,
                self.voxel_size,
                indices,
                done_count,
                self._block_count,
                self.count,
            )
            if done_count == len(points):
                return indices
            full_blocks = self._blocks
            self._table = _double_table(self._table)
            self._blocks = np.empty((len(self._table) // 2, _BLOCK_VOXEL_COUNT), np.int32)
            self._blocks[: len(full_blocks)] = full_blocks

    def find_points(
        self, points: Float[np.ndarray, "n 3"], world_from_points: Float64[np.ndarray, "4 4"] = _IDENTITY
    ) -> Int64[np.ndarray, " n"]:
        """Return the index of each point's voxel, or -1 if that voxel is not in the map."""
        return _find_points(self._table, self._blocks, points, world_from_points, self.voxel_size)

    def keep_voxels(self, keep_mask: Bool[np.ndarray, " count"]) -> None:
        """Remove the voxels whose `keep_mask` is False. The others keep their order, with consecutive indices."""
        self.count = _compact_indices(self._blocks[: self._block_count].ravel(), keep_mask)


@jit(nogil=True, error_model="numpy")
def _compute_keys(points: np.ndarray, world_from_points: np.ndarray, voxel_size: float) -> np.ndarray:
    keys = np.zeros(len(points), np.int64)
    coordinates = points.ravel()
    for axis in range(3):
        a = world_from_points[axis, 0]
        b = world_from_points[axis, 1]
        c = world_from_points[axis, 2]
        d = world_from_points[axis, 3]
        for index in range(len(keys)):
            world = a * coordinates[3 * index] + b * coordinates[3 * index + 1] + c * coordinates[3 * index + 2] + d
            keys[index] = append_key_axis(keys[index], np.int32(np.floor(world / voxel_size)), KEY_BITS)
    return keys


@jit(inline="always")
def _find_slot(table: np.ndarray, block_key: int) -> int:
    """Return the slot that holds `block_key`, or else the empty slot for it."""
    slot = ((block_key ^ block_key >> 29) * 0x2545F4914F6CDD1D >> 32) & (len(table) - 1)
    while table[slot, 0] != block_key and table[slot, 0] >= 0:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@jit(inline="always")
def _get_block_offset(key: int) -> np.uint64:
    """Return the index of a voxel within its block: the low two bits of each axis."""
    return np.uint64(key >> 2 * KEY_BITS - 4 & 48 | key >> KEY_BITS - 2 & 12 | key & 3)


@jit(nogil=True)
def _double_table(table: np.ndarray) -> np.ndarray:
    doubled = np.full((2 * len(table), 2), -1, np.int64)
    for old_slot in range(len(table)):
        if table[old_slot, 0] >= 0:
            slot = _find_slot(doubled, table[old_slot, 0])
            doubled[slot, 0] = table[old_slot, 0]
            doubled[slot, 1] = table[old_slot, 1]
    return doubled


@jit(nogil=True)
def _find_points(
    table: np.ndarray, blocks: np.ndarray, points: np.ndarray, world_from_points: np.ndarray, voxel_size: float
) -> np.ndarray:
    keys = _compute_keys(points, world_from_points, voxel_size)
    block_key = block_row = -1
    for index in range(len(keys)):
        if keys[index] & ~_OFFSET_MASK != block_key:
            block_key = keys[index] & ~_OFFSET_MASK
            block_row = table[_find_slot(table, block_key), 1]
        keys[index] = blocks[block_row, _get_block_offset(keys[index])] if block_row >= 0 else -1
    return keys  # overwritten with the voxel indices


@jit(nogil=True)
def _insert_points(
    table: np.ndarray,
    blocks: np.ndarray,
    points: np.ndarray,
    world_from_points: np.ndarray,
    voxel_size: float,
    voxel_indices: np.ndarray,
    first_point: int,
    block_count: int,
    voxel_count: int,
) -> tuple[int, int, int]:
    """Fill `voxel_indices` from `first_point` on until `blocks` is full. Return the point, block and voxel counts."""
    block_key = block_row = -1
    for start in range(first_point, len(points), _CHUNK_SIZE):
        keys = _compute_keys(points[start : start + _CHUNK_SIZE], world_from_points, voxel_size)
        for index, key in enumerate(keys, start):
            if key & ~_OFFSET_MASK != block_key:
                block_key = key & ~_OFFSET_MASK
                slot = _find_slot(table, block_key)
                if table[slot, 0] < 0:
                    if block_count == len(blocks):
                        return index, block_count, voxel_count
                    table[slot, 0] = block_key
                    table[slot, 1] = block_count
                    blocks[block_count] = -1
                    block_count += 1
                block_row = table[slot, 1]
            offset = _get_block_offset(key)
            if blocks[np.uint64(block_row), offset] < 0:
                blocks[np.uint64(block_row), offset] = voxel_count
                voxel_count += 1
            voxel_indices[np.uint64(index)] = blocks[np.uint64(block_row), offset]
    return len(points), block_count, voxel_count


@jit(nogil=True)
def _compact_indices(voxel_indices: np.ndarray, keep_mask: np.ndarray) -> int:
    """Replace each of `voxel_indices` by its rank among the kept ones, or by -1. Return the number kept."""
    first_removed = 0
    while first_removed < len(keep_mask) and keep_mask[first_removed]:
        first_removed += 1
    new_indices = np.empty(len(keep_mask) - first_removed, np.int32)
    kept_count = first_removed
    for offset in range(len(new_indices)):
        is_kept = keep_mask[first_removed + offset]
        new_indices[offset] = kept_count if is_kept else -1
        kept_count += is_kept
    for position in range(len(voxel_indices)):
        if voxel_indices[position] >= first_removed:
            voxel_indices[position] = new_indices[np.uint64(voxel_indices[position] - first_removed)]
    return kept_count


@jit(nogil=True)
def find_first_occurrences(voxel_indices: np.ndarray) -> np.ndarray:
    """Return the position of each voxel's first point, given every index that `insert_points` has returned."""
    positions = np.empty(len(voxel_indices), np.int64)
    count = 0
    for position in range(len(voxel_indices)):
        positions[count] = position
        count += voxel_indices[position] == count
    return positions[:count]


@jit(nogil=True)
def compute_group_means(groups: np.ndarray, values: np.ndarray, group_count: int, first_group: int = 0) -> np.ndarray:
    """Return the mean row of `values` [N, C] for `group_count` groups from `first_group` on, as [group_count, C]."""
    sums = np.zeros((group_count, values.shape[1]))
    sizes = np.zeros(group_count)
    for index in range(len(groups)):
        group = groups[index] - first_group
        if group >= 0:
            sizes[group] += 1
            for column in range(values.shape[1]):
                sums[group, column] += values[index, column]
    for group in range(group_count):
        for column in range(values.shape[1]):
            sums[group, column] /= sizes[group]
    return sums


def label_connected_components(points: Float64[np.ndarray, "n 3"], voxel_size: float) -> Int64[np.ndarray, " n"]:
    """Label the points by the 26-connected components of their voxels, from 0 in order of first occurrence."""
    voxels = VoxelHashMap(voxel_size)
    voxel_indices = voxels.insert_points(points)
    centres = (np.floor(points[find_first_occurrences(voxel_indices)] / voxel_size) + 0.5) * voxel_size
    half_neighbourhood = NEIGHBOUR_OFFSETS[:13] * voxel_size  # the other half gives the same edges reversed
    neighbours = voxels.find_points((centres[:, None] + half_neighbourhood).reshape(-1, 3))
    return _run_union_find(neighbours.reshape(len(centres), len(half_neighbourhood)))[voxel_indices]


@jit
def _run_union_find(neighbours: np.ndarray) -> np.ndarray:
    """Return each node's component label, given its `neighbours` [N, K] (-1 for none)."""
    parents = np.arange(len(neighbours))
    for node in range(len(neighbours)):
        for neighbour in neighbours[node]:
            if neighbour >= 0:
                first_root = _find_root(parents, node)
                second_root = _find_root(parents, neighbour)
                parents[max(first_root, second_root)] = min(first_root, second_root)
    labels = np.empty(len(parents), np.int64)
    label_count = 0
    for node in range(len(parents)):  # a parent precedes its children
        labels[node] = label_count if parents[node] == node else labels[parents[node]]
        label_count += parents[node] == node
    return labels


@jit(inline="always")
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]  # path halving
        node = parents[node]
    return node
