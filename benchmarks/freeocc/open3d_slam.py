"""Open3D's dense RGB-D SLAM, as a baseline on the same frames."""

from contextlib import suppress

import numpy as np

_VOXEL_SIZE_M = 0.02
_BLOCK_RESOLUTION = 16
_BLOCK_COUNT = 10_000
_DEPTH_UNITS_PER_METRE = 1000
_MIN_DEPTH_M = 0.1
_MAX_DEPTH_M = 4.0
_MAX_DEPTH_DIFFERENCE_M = 0.07


def run_open3d_slam(recording):
    """Track, integrate and ray-cast as Open3D's example does. Return `world_from_camera` by frame index."""
    from open3d import core, t

    slam = t.pipelines.slam
    device = core.Device("CPU:0")
    camera = recording.camera
    world_from_camera = core.Tensor(np.eye(4))
    model = slam.Model(_VOXEL_SIZE_M, _BLOCK_RESOLUTION, _BLOCK_COUNT, world_from_camera, device)
    intrinsic_matrix = core.Tensor(camera.compute_matrix().double().numpy())
    input_frame = slam.Frame(camera.height, camera.width, intrinsic_matrix, device)
    model_frame = slam.Frame(camera.height, camera.width, intrinsic_matrix, device)
    poses = {}
    for frame in recording:
        if frame.depth is None:
            continue
        depth_uint16 = np.rint(frame.depth * _DEPTH_UNITS_PER_METRE).astype(np.uint16)
        input_frame.set_data_from_image("depth", t.geometry.Image(core.Tensor(depth_uint16)))
        input_frame.set_data_from_image("color", t.geometry.Image(core.Tensor(frame.image)))
        if poses:
            with suppress(RuntimeError):  # its normal equations were singular, so it keeps the last pose
                result = model.track_frame_to_model(
                    input_frame, model_frame, _DEPTH_UNITS_PER_METRE, _MAX_DEPTH_M, _MAX_DEPTH_DIFFERENCE_M
                )
                world_from_camera = world_from_camera @ result.transformation
        model.update_frame_pose(len(poses), world_from_camera)
        model.integrate(input_frame, _DEPTH_UNITS_PER_METRE, _MAX_DEPTH_M)
        model.synthesize_model_frame(
            model_frame, _DEPTH_UNITS_PER_METRE, _MIN_DEPTH_M, _MAX_DEPTH_M, enable_color=False
        )
        poses[frame.index] = world_from_camera.numpy().copy()
    return poses
