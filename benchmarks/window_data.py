"""Windows as a model might predict them, cut from a known trajectory with seeded noise."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import roma
import torch
from torch import Tensor

from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.f4d.clips.assembly import Assembler, RigTrajectory
from scene4d.f4d.clips.window import DepthMaps, WindowPoses, plan_windows
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import interpolate_poses, invert_pose, make_pose, yaw_to_rotation
from scene4d.io.driving import SKY_CLASS

CAMERA_COUNT = 6
IMAGE_SIZE = 16
SKY_ROW_COUNT = 4
SKY_DEPTH_M = 80
CAMERA = Camera.stack([Camera.pinhole(12, 12, 7.5, 7.5, IMAGE_SIZE, IMAGE_SIZE)] * CAMERA_COUNT)
EXPOSURE_DELAYS = torch.arange(CAMERA_COUNT).double() * 0.008
_FORWARD_CAMERA_ROTATION = torch.tensor([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]]).double()
_CAMERA_YAW_ROTATIONS = yaw_to_rotation(torch.arange(CAMERA_COUNT).double() * torch.pi / 3)
VEHICLE_FROM_CAMERA = make_pose(
    _CAMERA_YAW_ROTATIONS @ _FORWARD_CAMERA_ROTATION, _CAMERA_YAW_ROTATIONS[..., 0] + torch.tensor([0.5, 0, 1.5])
)


@dataclass(frozen=True)
class Noise:
    """Standard deviations. Those without a unit are relative."""

    jitter_m: float = 0.0  # of each pose
    jitter_deg: float = 0.0
    drift: float = 0.0  # of each step, as a fraction of its length
    drift_deg: float = 0.0  # per square root of a second
    shared_scale: float = 0.0  # of a window's translations and depth together
    depth_scale: float = 0.0  # of a window's depth alone
    pixel_depth: float = 0.0
    sky_scale: float = 0.0  # of a window's sky, which has a tenth of the confidence


def make_winding_road(count: int = 60, rate: float = 10.0, speed: float = 8.0) -> tuple[Tensor, Tensor]:
    """Return the times [count] and `world_from_vehicle` [count, 4, 4] of a drive at `rate` Hz and `speed` m/s."""
    times = torch.arange(count).double() / rate
    yaw = 0.4 * (0.5 * times).sin()
    steps = torch.stack([yaw.cos(), yaw.sin(), 0.02 * times.cos()], -1) * speed / rate
    return times, make_pose(yaw_to_rotation(yaw), steps.cumsum(0))


def read_real_trajectories(data_directory: Path) -> dict[str, tuple[Tensor, Tensor, int]]:
    """Return the times, `world_from_vehicle` and window length of each recorded drive, by name."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(next((data_directory / "driving/waymo/vehicle_pose").glob("*.parquet")))
    table = table.sort_by("key.frame_timestamp_micros")
    poses = np.array(table["[VehiclePoseComponent].world_from_vehicle.transform"].to_pylist()).reshape(-1, 4, 4)
    drives = {"Waymo": (table["key.frame_timestamp_micros"].to_numpy(), poses, 48)}
    source = NuScenes(data_directory / "driving/nuscenes_mini_val", "mini_val")
    annotations = source.read_annotations()
    for index, clip in enumerate(source.clips):
        is_in_clip = annotations.clip == index
        drives[clip.name] = annotations.times_us[is_in_clip], annotations.global_from_vehicle[is_in_clip], 12
    return {
        name: (torch.from_numpy((times_us - times_us[0]) / 1e6), torch.from_numpy(poses), window_length)
        for name, (times_us, poses, window_length) in drives.items()
    }


def generate_windows(
    times: Tensor, world_from_vehicle: Tensor, length: int, overlap: int, noise: Noise | None = None, seed: int = 0
) -> tuple[list[WindowPoses], list[DepthMaps], Tensor]:
    """Return the poses and depth maps of each window, and the ground-truth `world_from_camera` [n, c, 4, 4]."""
    noise = noise or Noise()
    rng = np.random.default_rng(seed)

    def sample_normal(std: float | Tensor, *shape: int) -> Tensor:
        return torch.from_numpy(rng.normal(size=shape)) * std

    def sample_pose_errors(std_m: float | Tensor, std_deg: float | Tensor, count: int) -> Tensor:
        rotations = roma.rotvec_to_rotmat(sample_normal(std_deg, count, 3).deg2rad())
        return make_pose(rotations, sample_normal(std_m, count, 3))

    world_from_reference = world_from_vehicle @ VEHICLE_FROM_CAMERA[0]
    ground_truth = _compute_camera_poses(world_from_reference, times)
    true_depth = torch.from_numpy(rng.uniform(4, 50, (len(times), CAMERA_COUNT, IMAGE_SIZE, IMAGE_SIZE)))
    windows = []
    depth_maps = []
    for span in plan_windows(len(times), length, overlap):
        rows = slice(span.start, span.stop)
        scale = 1 + sample_normal(noise.shared_scale)
        steps = invert_pose(world_from_reference[rows][:-1]) @ world_from_reference[rows][1:]
        step_lengths = steps[:, :3, 3].norm(dim=-1, keepdim=True)
        intervals = times[rows].diff()[:, None]
        drift = sample_pose_errors(noise.drift * step_lengths, noise.drift_deg * intervals.sqrt(), len(steps))
        path = [VEHICLE_FROM_CAMERA[0]]
        for step in steps @ drift:
            path.append(path[-1] @ make_pose(step[:3, :3], step[:3, 3] * scale))
        window_from_reference = torch.stack(path) @ sample_pose_errors(noise.jitter_m, noise.jitter_deg, len(span))
        # The last timestamp's cameras are extrapolated within the window, but interpolated in the ground truth.
        corrections = invert_pose(_compute_camera_poses(world_from_reference[rows], times[rows])) @ ground_truth[rows]
        window_from_camera = _compute_camera_poses(window_from_reference, times[rows]) @ corrections
        windows.append(WindowPoses(span.start, times[rows, None] + EXPOSURE_DELAYS, window_from_camera))

        depth = true_depth[rows] * scale * (1 + sample_normal(noise.depth_scale))
        depth = depth * (1 + sample_normal(noise.pixel_depth, *depth.shape))
        confidence = torch.ones(depth.shape)
        semantics = torch.zeros(depth.shape, dtype=torch.uint8)
        depth[..., :SKY_ROW_COUNT, :] = SKY_DEPTH_M * sample_normal(noise.sky_scale).exp()
        confidence[..., :SKY_ROW_COUNT, :] = 0.1
        semantics[..., :SKY_ROW_COUNT, :] = SKY_CLASS
        depth_maps.append(DepthMaps(CAMERA, depth.float(), confidence, semantics))
    return windows, depth_maps, ground_truth


def make_assembler(
    method: str, windows: list[WindowPoses], depth_maps: list[DepthMaps], motion_weight: float | None = None
) -> Assembler:
    """Return an assembler to which all `windows` have been added."""

    def read_depth_maps(window_index: int, rows: slice) -> DepthMaps:
        maps = depth_maps[window_index]
        return DepthMaps(maps.camera, maps.depth[rows], maps.confidence[rows], maps.semantics[rows])

    assembler = Assembler(method, read_depth_maps, motion_weight)
    for window in windows:
        assembler.add_window(window)
    return assembler


def assemble_windows(*arguments: Any) -> RigTrajectory:
    """Return the trajectory of `make_assembler(*arguments)`."""
    return make_assembler(*arguments).finish()


def _compute_camera_poses(world_from_reference: Tensor, times: Tensor) -> Tensor:
    """Return every camera's pose at its own exposure time, from the trajectory of camera 0."""
    exposure_times = (times[:, None] + EXPOSURE_DELAYS).flatten()
    poses = interpolate_poses(world_from_reference, times, exposure_times).unflatten(0, (-1, CAMERA_COUNT))
    return poses @ invert_pose(VEHICLE_FROM_CAMERA[0]) @ VEHICLE_FROM_CAMERA
