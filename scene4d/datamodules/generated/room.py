"""A generated, furnished room and a camera trajectory, with exact depth, poses, labels and occupancy. Up is +z."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float32, Float64
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.indoor.benchmarks import Truth
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3 import transform_points
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError
from scene4d.utils.threads import READER_COUNT, map_in_threads

CLASSES = (
    *("ceiling", "floor", "wall", "window", "door", "picture", "chair", "table"),
    *("sofa", "bed", "cabinet", "television", "plant", "red cup", "yellow cup"),
)
_FRAME_RATE_HZ = 30.0
_FOCAL_LENGTH_RATIO = 0.8  # to the image width
_NO_LABEL = 255
_MAX_GROUND_TRUTH_VIEWS = 80  # approximately
_Part = tuple[str, Sequence[float], Sequence[float]]  # class, centre and size; x runs along the wall, y into the room

_CHAIR: list[_Part] = [
    ("chair", (0, 0, 0.44), (0.44, 0.44, 0.06)),
    ("chair", (0, -0.2, 0.68), (0.44, 0.05, 0.45)),
    *(("chair", (x, y, 0.21), (0.05, 0.05, 0.42)) for x in (-0.19, 0.19) for y in (-0.19, 0.19)),
]
_TABLE: list[_Part] = [
    ("table", (0, 0, 0.72), (1.3, 0.8, 0.06)),
    *(("table", (x, y, 0.35), (0.07, 0.07, 0.7)) for x in (-0.58, 0.58) for y in (-0.33, 0.33)),
    ("red cup", (-0.07, 0.1, 0.805), (0.08, 0.08, 0.11)),
    ("yellow cup", (0.07, 0.1, 0.805), (0.08, 0.08, 0.11)),
]
_WALL_GROUPS: list[list[_Part]] = [
    [
        ("sofa", (0, 0.47, 0.22), (1.9, 0.85, 0.44)),
        ("sofa", (0, 0.16, 0.64), (1.9, 0.24, 0.42)),
        *(("sofa", (x, 0.48, 0.31), (0.2, 0.88, 0.62)) for x in (-1.0, 1.0)),
        ("picture", (0, 0, 1.6), (1.2, 0.08, 0.7)),
    ],
    [
        ("bed", (0, 0.55, 0.25), (2.0, 1.0, 0.5)),
        ("bed", (-1.03, 0.55, 0.45), (0.08, 1.0, 0.9)),
        ("window", (0, 0, 1.65), (1.6, 0.06, 1.1)),
    ],
    [
        ("cabinet", (0, 0.25, 0.28), (1.6, 0.45, 0.56)),
        ("television", (0, 0.2, 0.92), (1.15, 0.07, 0.72)),
        ("plant", (1.2, 0.35, 0.18), (0.3, 0.3, 0.36)),
        ("plant", (1.2, 0.35, 0.85), (0.6, 0.6, 1.05)),
    ],
    [("door", (-0.7, 0, 1.02), (0.9, 0.08, 2.04)), ("cabinet", (0.6, 0.3, 0.95), (1.1, 0.55, 1.9))],
]
_FIXED_COLOURS = {
    "red cup": (0.85, 0.08, 0.08),
    "yellow cup": (0.95, 0.85, 0.1),
    "plant": (0.2, 0.5, 0.2),
    "window": (0.6, 0.8, 0.95),
    "television": (0.15, 0.15, 0.2),
}
_TEXTURE_CONTRASTS = {"red cup": 0.05, "yellow cup": 0.05, "picture": 0.6}  # otherwise 0.3


class Room:
    """A recording whose frames carry ground truth labels. The camera circles the table once, facing across the room.

    Args:
        seed: Determines the room and the trajectory.
        frames: The number of frames.
        width: The image width in pixels. The aspect ratio is 4:3.
    """

    layout = "generated room"
    has_depth = True

    def __init__(self, seed: int = 0, frames: int = 240, width: int = 480) -> None:
        for name, value, minimum in (("seed", seed, 0), ("frames", frames, 1), ("width", width, 16)):
            if not isinstance(value, int) or value < minimum:
                raise UserError(f"A generated room's {name} must be an integer >= {minimum}, got {value!r}.")
        rng = np.random.default_rng(seed)
        self.size = rng.uniform((5.0, 4.6, 2.5), (6.5, 5.6, 2.9))
        self._origin = rng.uniform(0, 0.3, 3)  # so that no surface is aligned with a voxel lattice
        self.scene = _generate_scene(rng, self.size)
        self.scene[:, :3] += self._origin
        height = width * 3 // 4
        focal_length = _FOCAL_LENGTH_RATIO * width
        self.camera = Camera.pinhole(focal_length, focal_length, (width - 1) / 2, (height - 1) / 2, width, height)
        self.poses = dict(enumerate(_generate_trajectory(rng, self.size, self._origin, frames)))  # world_from_camera
        self.times = [index / _FRAME_RATE_HZ for index in range(frames)]
        self._rays = self.camera.compute_rays().numpy()
        self._labels = np.append(self.scene[:, raycast.LABEL], _NO_LABEL).astype(np.uint8)  # by shape; -1 is a miss

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: int) -> Frame:
        hits = raycast.cast_rays(self.scene, self.poses[index], self._rays)
        image = (hits.colour * 255).astype(np.uint8)
        labels = self._labels[hits.shape_index]
        return Frame(index, self.times[index], image, self.camera, hits.distance, self.poses[index], labels)

    def __iter__(self) -> Iterator[Frame]:
        return map_in_threads(self.__getitem__, range(len(self)), READER_COUNT)

    def make_grid(self, voxel_size: float) -> VoxelGrid:
        """Make a grid that covers the room with a margin of two voxels."""
        shape = np.ceil((self._origin + self.size) / voxel_size).astype(int) + 4
        return VoxelGrid((-2 * voxel_size,) * 3, voxel_size, tuple(shape.tolist()))

    def compute_observed_ground_truth(self, voxel_size: float = 0.08) -> Truth:
        """Label each voxel that contains a surface visible from the trajectory, with that surface's majority class."""
        grid = self.make_grid(voxel_size)
        view_keys = []  # voxel index * class count + class
        view_counts = []
        for world_from_camera in list(self.poses.values())[:: max(len(self) // _MAX_GROUND_TRUTH_VIEWS, 1)]:
            hits = raycast.cast_rays(self.scene, world_from_camera, self._rays, coloured=False)
            points = transform_points(world_from_camera, self._rays * hits.distance[..., None])
            voxel_indices = grid.flatten(grid.locate_points(torch.from_numpy(points))[0])
            pixel_keys = voxel_indices * len(CLASSES) + torch.from_numpy(self._labels[hits.shape_index])
            keys, counts = pixel_keys.unique(return_counts=True)
            view_keys.append(keys)
            view_counts.append(counts)
        unique_keys, inverse = np.unique(np.concatenate(view_keys), return_inverse=True)
        total_counts = np.bincount(inverse, np.concatenate(view_counts))
        voxels, classes = np.divmod(unique_keys[total_counts.argsort()], len(CLASSES))
        labels = np.zeros(grid.shape, np.uint8)
        labels.flat[voxels] = classes + 1  # the most frequent class is written last
        return Truth(grid, labels)


def _generate_scene(rng: np.random.Generator, size: np.ndarray) -> Float32[np.ndarray, "shapes 15"]:
    """Generate the floor, the ceiling, four furnished walls, and a table with two chairs."""
    half_size = size / 2
    floor_centre = half_size * (1, 1, 0)
    slab_size = (size[0] + 0.4, size[1] + 0.4, 0.2)
    slabs: list[_Part] = [("floor", (0, 0, -0.1), slab_size), ("ceiling", (0, 0, size[2] + 0.1), slab_size)]
    shapes = _instantiate_parts(rng, slabs, floor_centre, 0)
    for side, group_index in enumerate(rng.permutation(4)):
        yaw = side * math.pi / 2
        length = size[side % 2]
        tangent = np.array([math.cos(yaw), math.sin(yaw), 0])
        inward_normal = np.array([-math.sin(yaw), math.cos(yaw), 0])
        wall_base = floor_centre - inward_normal * half_size[1 - side % 2]
        wall: _Part = ("wall", (0, -0.1, half_size[2]), (length + 0.4, 0.2, size[2]))
        shapes += _instantiate_parts(rng, [wall], wall_base, yaw)
        group_position = wall_base + tangent * rng.uniform(-1, 1) * (length / 2 - 2.1)
        shapes += _instantiate_parts(rng, _WALL_GROUPS[group_index], group_position, yaw)
    table_position = floor_centre + rng.uniform(-0.15, 0.15, 3) * (1, 1, 0)
    table_yaw = rng.uniform(0, math.pi)
    shapes += _instantiate_parts(rng, _TABLE, table_position, table_yaw)
    for chair_yaw in (table_yaw, table_yaw + math.pi):
        chair_position = table_position + Rotation.from_euler("z", chair_yaw).apply((0.2, -0.68, 0))
        shapes += _instantiate_parts(rng, _CHAIR, chair_position, chair_yaw + rng.uniform(-0.3, 0.3))
    return np.array(shapes, np.float32)


def _instantiate_parts(
    rng: np.random.Generator, parts: list[_Part], position: np.ndarray, yaw: float
) -> list[list[float]]:
    """Return the shapes of `parts` at `position` and `yaw`, with one random colour per class."""
    rotation = Rotation.from_euler("z", yaw)
    colours = {name: rng.uniform(0.25, 0.75, 3).tolist() for name, *_ in parts} | _FIXED_COLOURS
    shapes = []
    for name, offset, size in parts:
        kind = raycast.ELLIPSOID if name == "plant" and size[2] > 1 else raycast.BOX
        grain = rng.uniform(0.1, 0.22)
        contrast = _TEXTURE_CONTRASTS.get(name, 0.3)
        centre = position + rotation.apply(offset)
        shapes.append(raycast.make_shape(centre, size, CLASSES.index(name), colours[name], yaw, kind, grain, contrast))
    return shapes


def _generate_trajectory(
    rng: np.random.Generator, size: np.ndarray, origin: np.ndarray, frame_count: int
) -> Float64[np.ndarray, "frames 4 4"]:
    """Return `world_from_camera` along one lap of an ellipse, with sinusoidal height, yaw, pitch and roll."""
    start_angle, yaw_phase, pitch_phase, roll_phase = rng.uniform(0, 2 * math.pi, 4)
    angle = start_angle + rng.choice((-2, 2)) * math.pi * np.arange(frame_count) / frame_count
    offsets = [np.cos(angle) * (size[0] / 2 - 1.3), np.sin(angle) * (size[1] / 2 - 1.2), 0.08 * np.sin(2 * angle)]
    yaw = angle + math.pi + 0.35 * np.sin(2 * angle + yaw_phase)
    pitch = 0.2 + 0.3 * np.sin(3 * angle + pitch_phase)
    roll = 0.04 * np.sin(4 * angle + roll_phase)
    world_from_body = Rotation.from_euler("ZYX", np.stack([yaw, pitch, roll], 1)).as_matrix()
    body_from_camera = [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]  # forward, left, up from OpenCV's axes
    poses = np.tile(np.eye(4), (frame_count, 1, 1))
    poses[:, :3, :3] = world_from_body @ body_from_camera
    poses[:, :3, 3] = origin + np.array([size[0] / 2, size[1] / 2, 1.4]) + np.stack(offsets, 1)
    return poses


class Rooms:
    """One generated `Room` per seed, as a benchmark. The ground truth is the surfaces that each trajectory observes."""

    classes = CLASSES

    def __init__(self, seeds: Sequence[int], frames: int = 240, width: int = 480) -> None:
        self._rooms = {f"room{seed}": Room(seed, frames, width) for seed in seeds}
        self.scenes = list(self._rooms)

    def recording(self, scene: str) -> Room:
        """Return the recording of a scene."""
        return self._rooms[scene]

    def truth(self, scene: str) -> Truth:
        """Return the ground truth occupancy of a scene."""
        return self._rooms[scene].compute_observed_ground_truth()
