"""Generated streets as a driving dataset, with exact ground truth for every task."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float32, Float64, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.recorded import Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import (
    Split,
    describe_selection,
    describe_split,
    select_camera_names,
    validate_clip_names,
)
from scene4d.datamodules.driving.source import ALL_LABEL_KINDS, CameraSelectingSource, Clip, LabelKind
from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.street_world import CAMERAS, CAR, CLASSES, StreetWorld
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import IMAGE_CLASSES, SKY_CLASS, DrivingSample, LabelSpec
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.jit import jit

GRID = VoxelGrid((-25.6, -25.6, -0.6), 0.4, (128, 128, 12))
MAX_RANGE_M = 100.0  # of depth and LiDAR
_BOX_RANGE_M = 40.0
_FRAME_PERIOD_US = 100_000
_TRAILING_FRAME_COUNT = 4  # after the last keyframe, as targets for rendering beyond a window
_SPLITS = ("train", "val")
_SCENE_NAME = re.compile(r"(train|val)-(\d{6})")
_NATIVE_SIZE = (960, 1600)  # height and width in pixels
_LENSES = ("pinhole", "ftheta")
_MAX_SCENES = 10**6
_MAX_FRAMES = 10**4
_SCAN_RESOLUTION = (48, 1080)  # LiDAR beams and azimuth steps
_BOX_VISIBILITY_RESOLUTION = (24, 360)  # the same, for deciding which boxes a window has
_IMAGE_CLASS_INDICES = np.array([IMAGE_CLASSES.index(name) for name in CLASSES], np.uint8)


class Streets(CameraSelectingSource):
    """Six cameras and a LiDAR at 10 Hz. Every second frame is a keyframe, and a box counts if the LiDAR hits it.

    Args:
        split: `train` or `val`, which share no scene, or a list of scenes such as `val-000003`.
        train_scenes: The number of clips in `train`.
        val_scenes: The number of clips in `val`.
        frames: The number of frames per clip.
        lens: The cameras' lens model.
        seed: Selects another set of scenes.
        cameras: The cameras to render, the reference camera first; None renders all six.
    """

    spec = LabelSpec(
        box_classes=CLASSES[CAR:],
        box_range=(-_BOX_RANGE_M, -_BOX_RANGE_M, -1.0, _BOX_RANGE_M, _BOX_RANGE_M, 4.0),
        occupancy_classes=CLASSES,
        grid=GRID,
    )
    point_classes = CLASSES

    def __init__(
        self,
        split: Split = "train",
        train_scenes: int = 100_000,
        val_scenes: int = 16,
        frames: int = 27,
        lens: Literal["pinhole", "ftheta"] = "pinhole",
        seed: int = 0,
        cameras: Sequence[str] | None = None,
    ) -> None:
        if lens not in _LENSES:
            raise make_unknown_choice_error("lens", lens, _LENSES)
        self.scenes = _select_scenes(split, {"train": train_scenes, "val": val_scenes})
        if not 1 <= frames <= _MAX_FRAMES:
            raise UserError(f"data.frames must be between 1 and {_MAX_FRAMES:,}, got {frames}.")
        if seed < 0:
            raise UserError(f"data.seed must be >= 0, got {seed}.")
        self.lens = lens
        self.frames = frames
        self.seed = seed
        self.split = split
        frame_indices = np.arange(frames)
        times_us = frame_indices * _FRAME_PERIOD_US
        last_keyframe = max(frames - 1 - _TRAILING_FRAME_COUNT, frames // 2)
        is_keyframe = (frame_indices % 2 == 0) & (frame_indices <= last_keyframe)
        self.clips = [Clip(f"{name}-{index:06d}", times_us, is_keyframe, name) for name, index in self.scenes]
        self.open_clips(cameras)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        self.camera_names = select_camera_names(cameras, CAMERAS)
        self._camera_indices = [CAMERAS.index(name) for name in self.camera_names]
        self.protocol = {"dataset": "generated streets", **describe_split(self.split)}
        self.protocol |= {"lens": self.lens, "scene_seed": self.seed} | describe_selection(self.camera_names, [CAMERAS])

    def get_world(self, clip: int) -> StreetWorld:
        """Return the street of a clip."""
        split, index = self.scenes[clip]
        return _generate_world((self.seed, _SPLITS.index(split), index), self.frames)

    def get_image_sizes(self, clip: int) -> list[tuple[int, int]]:
        return [_NATIVE_SIZE] * len(self.camera_names)

    def load(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind] = ALL_LABEL_KINDS
    ) -> DrivingSample:
        """Render a window; see `DrivingSource.load`."""
        world = self.get_world(clip)
        label_times = np.asarray(frames) * _FRAME_PERIOD_US / 1e6
        exposure_times = label_times[:, None] + world.rig.exposure_delays[self._camera_indices]
        vehicle_from_camera = world.rig.vehicle_from_camera[self._camera_indices]
        cameras = self._make_cameras(world)[self._camera_indices]
        street_from_vehicle = np.array([world.compute_street_from_vehicle(time) for time in label_times])
        exposure_poses = np.array([[world.compute_street_from_vehicle(time) for time in row] for row in exposure_times])
        street_from_camera = exposure_poses @ vehicle_from_camera
        world_from_street = np.linalg.inv(street_from_vehicle[0])
        sample = DrivingSample(
            images=torch.empty(len(label_times), len(self.camera_names), 3, *size, dtype=torch.uint8),
            camera=cameras.resize(size[1], size[0]),
            vehicle_from_camera=_to_float32(vehicle_from_camera),
            times=_to_float32(exposure_times - exposure_times[0, 0]),
            label_times=_to_float32(label_times - exposure_times[0, 0]),
            start_us=torch.tensor(round(exposure_times[0, 0] * 1e6)),
            clip=torch.tensor(clip),
            frames=torch.tensor(list(frames)),
            world_from_camera=_to_float32(world_from_street @ street_from_camera),
            world_from_vehicle=_to_float32(world_from_street @ street_from_vehicle),
            global_from_world=torch.from_numpy(street_from_vehicle[0]),
        )
        _render_cameras(sample, world, exposure_times, street_from_camera, self._camera_indices, labels)
        if "boxes" in labels:
            frame_boxes = [_make_window_boxes(world, time) for time in label_times]
            if len(self.camera_names) < len(CAMERAS):
                rig = Rig(
                    [cameras[index] for index in range(len(self.camera_names))], torch.from_numpy(vehicle_from_camera)
                )
                frame_boxes = [boxes[find_boxes_in_view(boxes, rig)] for boxes in frame_boxes]
            sample.boxes = Boxes.stack(frame_boxes)
            sample.has_boxes = torch.ones(len(label_times), dtype=torch.bool)
        if "occupancy" in labels:
            sample.occupancy = torch.from_numpy(np.stack([_compute_occupancy(world, time) for time in label_times]))
        return sample

    def scan_times(self, clip: int) -> Int64[np.ndarray, " scans"]:
        """Return the time of each LiDAR scan, in microseconds."""
        return self.clips[clip].times_us

    def readout(self, clip: int) -> Tensor:
        """Return the rolling-shutter readout of each camera, which is zero."""
        return torch.zeros(len(self.camera_names), 2)

    def scan(self, clip: int, index: int) -> Scan:
        """Simulate one instantaneous LiDAR scan, with the class of each point."""
        world = self.get_world(clip)
        time = index * _FRAME_PERIOD_US / 1e6
        hits, rays = _cast_lidar_rays(world, time, *_SCAN_RESOLUTION)
        has_return = (hits.shape_index >= 0) & (hits.distance < MAX_RANGE_M)
        point_classes = world.build_scene(time)[hits.shape_index[has_return], raycast.LABEL]
        return Scan(
            time_us=index * _FRAME_PERIOD_US,
            global_from_vehicle=torch.from_numpy(world.compute_street_from_vehicle(time)),
            origin=_to_float32(world.rig.lidar_position),
            points=_to_float32(world.rig.lidar_position + (rays * hits.distance[..., None])[has_return]),
            boxes=_make_visible_boxes(world, time, hits, MAX_RANGE_M),
            classes=torch.from_numpy(point_classes.astype(np.uint8)),
        )

    def _make_cameras(self, world: StreetWorld) -> Camera:
        """Return the six cameras at `_NATIVE_SIZE`."""
        if self.lens == "ftheta":
            edge_radius = np.radians([55] * 6)  # of the image's left and right edges, in focal lengths
            distortion = [0.01, -0.03, 0.004, 0, 0]
        else:
            edge_radius = np.tan(np.radians([36, 36, 36, 48, 36, 36]))
            distortion = [0.0] * 5
        focal_lengths = world.rig.focal_scales * 800 / edge_radius
        intrinsics = np.c_[focal_lengths, focal_lengths, np.full(6, 799.5), np.full(6, 479.5)]
        return Camera(_to_float32(intrinsics), torch.tensor(distortion).repeat(6, 1), *_NATIVE_SIZE[::-1], self.lens)


def _select_scenes(split: Split, scene_counts: dict[str, int]) -> list[tuple[str, int]]:
    """Return the split and the index of each scene."""
    if isinstance(split, str):
        if split not in _SPLITS:
            raise make_unknown_choice_error("street split", split, _SPLITS)
        if not 1 <= scene_counts[split] <= _MAX_SCENES:
            raise UserError(f"data.{split}_scenes must be between 1 and {_MAX_SCENES:,}, got {scene_counts[split]}.")
        return [(split, index) for index in range(scene_counts[split])]
    scenes = []
    for name in validate_clip_names(split):
        match = _SCENE_NAME.fullmatch(name)
        if match is None:
            raise UserError(f"A generated street is named like train-000012 or val-000003, got '{name}'.")
        scenes.append((match[1], int(match[2])))
    return scenes


@lru_cache(maxsize=2)
def _generate_world(seed: tuple[int, ...], frame_count: int) -> StreetWorld:
    return StreetWorld(np.random.default_rng(seed), frame_count * _FRAME_PERIOD_US / 1e6)


def _to_float32(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


def _render_cameras(
    sample: DrivingSample,
    world: StreetWorld,
    exposure_times: Float64[np.ndarray, "t c"],
    street_from_camera: Float64[np.ndarray, "t c 4 4"],
    camera_indices: list[int],
    labels: Collection[LabelKind],
) -> None:
    """Fill in the images and the dense labels of `sample`. Each camera sees the street at its own exposure time."""
    dense_camera = sample.dense_camera
    rays = sample.camera.compute_rays().numpy()
    dense_rays = dense_camera.compute_rays().numpy()
    depth = np.zeros((*exposure_times.shape, dense_camera.height, dense_camera.width), np.float32)
    semantics = np.empty(depth.shape, np.uint8)
    for (frame, camera), time in np.ndenumerate(exposure_times):
        scene = world.build_scene(time)
        pose = street_from_camera[frame, camera]
        hits = raycast.cast_rays(scene, pose, rays[camera])
        _composite_image(
            hits.colour,
            hits.shape_index,
            rays[camera],
            pose[2, :3].copy(),
            world.horizon_colour,
            world.zenith_colour,
            world.rig.colour_gains[camera_indices[camera]],
            sample.images[frame, camera].numpy(),
        )
        if "depth" in labels or "semantics" in labels:
            hits = raycast.cast_rays(scene, pose, dense_rays[camera], coloured=False)
            depth[frame, camera] = hits.distance * (hits.distance < MAX_RANGE_M)
            shape_classes = np.append(_IMAGE_CLASS_INDICES[scene[:, raycast.LABEL].astype(int)], SKY_CLASS)
            semantics[frame, camera] = shape_classes[hits.shape_index]
    sample.depth = torch.from_numpy(depth) if "depth" in labels else None
    sample.semantics = torch.from_numpy(semantics) if "semantics" in labels else None


@jit(fastmath=True, nogil=True)
def _composite_image(
    colours: np.ndarray,
    shape_indices: np.ndarray,
    rays: np.ndarray,
    up: np.ndarray,
    horizon: np.ndarray,
    zenith: np.ndarray,
    gains: np.ndarray,
    image: np.ndarray,
) -> None:
    """Fill the misses with a sky gradient, apply the colour `gains`, and quantise into uint8 `image` [3, h, w].

    `up` is the street's z axis in the camera frame, and `horizon` and `zenith` are the sky's colours.
    """
    for i in range(shape_indices.shape[0]):
        for j in range(shape_indices.shape[1]):
            if shape_indices[i, j] < 0:
                x = rays[i, j, 0]
                y = rays[i, j, 1]
                alpha = min(max(1.5 * (up[0] * x + up[1] * y + up[2]) / math.sqrt(x * x + y * y + 1), 0.0), 1.0)
                for channel in range(3):
                    colours[i, j, channel] = horizon[channel] + alpha * (zenith[channel] - horizon[channel])
            for channel in range(3):
                image[channel, i, j] = min(colours[i, j, channel] * gains[channel] * 255 + 0.5, 255.0)


@lru_cache(maxsize=2)
def _make_lidar_rays(beam_count: int, azimuth_count: int) -> Float32[np.ndarray, "beams azimuths 3"]:
    elevation, azimuth = np.meshgrid(
        np.radians(np.linspace(12, -25, beam_count)),
        np.linspace(0, 2 * np.pi, azimuth_count, endpoint=False),
        indexing="ij",
    )
    components = [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    return np.stack(components, -1).astype(np.float32)


def _cast_lidar_rays(
    world: StreetWorld, time: float, beam_count: int, azimuth_count: int
) -> tuple[raycast.RayHits, np.ndarray]:
    """Return the hits of the LiDAR's unit rays, and those rays in the vehicle's axes."""
    rays = _make_lidar_rays(beam_count, azimuth_count)
    street_from_lidar = world.compute_street_from_vehicle(time)
    street_from_lidar[:3, 3] += street_from_lidar[:3, :3] @ world.rig.lidar_position
    return raycast.cast_rays(world.build_scene(time), street_from_lidar, rays, coloured=False), rays


def _make_window_boxes(world: StreetWorld, time: float) -> Boxes:
    hits, _ = _cast_lidar_rays(world, time, *_BOX_VISIBILITY_RESOLUTION)
    return _make_visible_boxes(world, time, hits, _BOX_RANGE_M)


def _make_visible_boxes(world: StreetWorld, time: float, hits: raycast.RayHits, max_range: float) -> Boxes:
    """Return, in the vehicle frame, the actors in `hits` whose x and y are within `max_range` metres."""
    actors = world.compute_actor_states(time)
    track_ids = torch.arange(len(actors.label))
    street_boxes = Boxes(
        centre=torch.from_numpy(actors.centre),
        size=torch.from_numpy(actors.size),
        yaw=torch.from_numpy(actors.yaw),
        velocity=torch.from_numpy(actors.velocity),
        label=torch.from_numpy(actors.label - CAR),
        attribute=torch.full_like(track_ids, -1),
        track=track_ids,
        score=torch.ones(len(track_ids)),
    )
    boxes = street_boxes.transform(torch.from_numpy(np.linalg.inv(world.compute_street_from_vehicle(time))))
    is_hit = torch.from_numpy(np.isin(track_ids.numpy(), hits.shape_index // 2, kind="table"))
    boxes = boxes[is_hit & (boxes.centre[:, :2].abs().amax(-1) < max_range)]
    return boxes.map(lambda field: field.float() if field.is_floating_point() else field)


def _compute_occupancy(world: StreetWorld, time: float) -> UInt8[np.ndarray, "x y z"]:
    scene = world.build_scene(time)
    street_from_vehicle = world.compute_street_from_vehicle(time)
    shape_indices = raycast.voxelise_scene(scene, street_from_vehicle, GRID.origin, GRID.voxel_size, GRID.shape)
    return np.append(scene[:, raycast.LABEL] + 1, 0).astype(np.uint8)[shape_indices]
