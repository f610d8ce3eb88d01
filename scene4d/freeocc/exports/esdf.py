"""The Euclidean signed distance field of an occupancy grid."""

import numpy as np

from scene4d.io.esdf import DistanceField
from scene4d.io.occupancy import OCCUPIED, UNKNOWN, Occupancy
from scene4d.utils.jit import jit


def compute_esdf(occupancy: Occupancy) -> DistanceField:
    """Return the exact Euclidean distance transform on the grid of `occupancy`.

    A free voxel gets the distance to the centre of the nearest occupied voxel, and an occupied one minus that to the
    nearest other voxel. Half a voxel is subtracted from both magnitudes, which puts 0 on the faces between the two.
    Unknown voxels are NaN, and are no obstacles.
    """
    state = np.ascontiguousarray(occupancy.state)
    return DistanceField(occupancy.grid, _compute_signed_distances(state, occupancy.grid.voxel_size))


@jit(nogil=True, error_model="numpy")
def _compute_signed_distances(state: np.ndarray, voxel_size: float) -> np.ndarray:
    """Transform each axis in turn (Felzenszwalb and Huttenlocher, 2012), in one array for both signs.

    A voxel holds its squared distance to the other class, and is negative if it is occupied.
    """
    size_x, size_y, size_z = state.shape
    field = np.empty(state.shape, np.float32)
    flat_field = field.ravel()
    flat_state = state.ravel()
    for index in range(state.size):
        flat_field[index] = -np.inf if flat_state[index] == OCCUPIED else np.inf
    scratch = np.empty((4, max(state.shape) + 3))
    for line in range(size_x * size_y):
        _transform_line(flat_field, line * size_z, 1, size_z, scratch)
    for line in range(size_x * size_z):
        _transform_line(flat_field, line // size_z * size_y * size_z + line % size_z, size_z, size_y, scratch)
    for line in range(size_y * size_z):
        _transform_line(flat_field, line, size_y * size_z, size_x, scratch)
    for index in range(state.size):
        distance = np.copysign((np.sqrt(abs(flat_field[index])) - 0.5) * voxel_size, flat_field[index])
        flat_field[index] = np.nan if flat_state[index] == UNKNOWN else distance
    return field


@jit(nogil=True, error_model="numpy", no_cpython_wrapper=True, _nrt=False)
def _transform_line(field: np.ndarray, offset: int, stride: int, length: int, scratch: np.ndarray) -> None:
    """Set f(q) = min_p (q - p)² + f(p) within each run of one sign, with f = 0 just beyond the run's ends."""
    values = scratch[0]
    # The lower envelope of the parabolas: each one's p, f(p) + p², and the q from which it is the lowest.
    apexes = scratch[1]
    heights = scratch[2]
    boundaries = scratch[3]
    for position in range(length):
        values[position] = field[np.uint64(offset + position * stride)]
    start = 0
    while start < length:
        stop = start + 1
        while stop < length and (values[stop] < 0) == (values[start] < 0):
            stop += 1
        count = 0
        for position in range(max(start - 1, 0), min(stop + 1, length)):
            height = (abs(values[position]) if start <= position < stop else 0.0) + position * position
            if height == np.inf:
                continue
            boundary = -np.inf
            while count:
                boundary = (height - heights[count - 1]) / (2 * (position - apexes[count - 1]))
                if boundary > boundaries[count - 1]:
                    break
                count -= 1
            apexes[count] = position
            heights[count] = height
            boundaries[count] = boundary
            count += 1
        lowest = 0
        for position in range(start, stop if count else start):
            while lowest + 1 < count and boundaries[lowest + 1] < position:
                lowest += 1
            squared_distance = heights[lowest] + position * (position - 2 * apexes[lowest])
            field[np.uint64(offset + position * stride)] = np.copysign(squared_distance, values[start])
        start = stop
