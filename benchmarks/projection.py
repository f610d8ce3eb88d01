"""Holes and thickness of the default projection: python -m benchmarks.projection RECORDING [VOXEL_SIZE ...]

The recording is mapped with its own poses, and compared with the depth points of all its frames at full resolution.
"""

import sys

import numpy as np

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc import Mapper
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.geometry.se3 import transform_points
from scene4d.io.occupancy import FREE, OCCUPIED

DEFAULT_VOXEL_SIZES = (0.02, 0.04, 0.08, 0.16)
WELL_OBSERVED_THRESHOLDS = [(20, 3), (50, 5)]  # the minimum number of points, and of frames that they come from


def count_points(recording, grid):
    """Return for each voxel, flattened, the number of depth points in it and of frames that contribute to them."""
    point_counts = np.zeros(grid.voxel_count, np.int32)
    frame_counts = np.zeros(grid.voxel_count, np.uint16)
    rays = recording.camera.compute_rays().numpy()
    for frame in recording:
        if frame.depth is None or frame.world_from_camera is None:
            continue
        points = transform_points(frame.world_from_camera, (rays * frame.depth[..., None])[frame.depth > 0])
        voxel_indices = np.floor((points - grid.origin) / grid.voxel_size).astype(int)
        voxel_indices = voxel_indices[((voxel_indices >= 0) & (voxel_indices < grid.shape)).all(1)]
        flat_indices, counts = np.unique(np.ravel_multi_index(voxel_indices.T, grid.shape), return_counts=True)
        point_counts[flat_indices] += counts
        frame_counts[flat_indices] += 1
    return point_counts, frame_counts


def main(path, *voxel_sizes):
    recording = open_recording(path)
    with Mapper(GivenPoses()) as mapper:
        for frame in recording:
            mapper.add(frame)
        mapper.finish()
    for voxel_size in map(float, voxel_sizes or DEFAULT_VOXEL_SIZES):
        grid = grid_around(mapper.map.extent(), voxel_size)
        state = project(mapper.map, grid).state.ravel()
        point_counts, frame_counts = count_points(recording, grid)
        thickness = (state == OCCUPIED).sum() / (point_counts > 0).sum()
        line = f"{voxel_size:g} m: occupied / holding a point {thickness:.2f}"
        for min_point_count, min_frame_count in WELL_OBSERVED_THRESHOLDS:
            observed_state = state[(point_counts >= min_point_count) & (frame_counts >= min_frame_count)]
            line += f"; {min_point_count} points from {min_frame_count} frames: "
            line += f"{(observed_state == OCCUPIED).mean():.1%} occupied, {(observed_state == FREE).mean():.2%} free"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
