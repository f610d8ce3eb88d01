"""Growable storage for a map's Gaussians. It uses NumPy arrays, because each torch call releases the GIL."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float32, Float64, Int64, UInt8

from scene4d.freeocc.mapping.bounding_boxes import Box
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.visibility import Intrinsics
from scene4d.freeocc.mapping.voxel_hash_map import compute_group_means
from scene4d.geometry.se3 import transform_points_by_index
from scene4d.utils.jit import jit

# The columns of `evidence`. A hit is a frame whose depth agrees with the Gaussian, a miss one that sees through it.
HIT_COUNT = 0
CONSECUTIVE_MISS_COUNT = 1
LAST_HIT_TIME = 2  # the map's `observation_count` at that frame
CONFIRMED_HIT_COUNT = 3  # from this many hits on, a Gaussian is a surface and not a sensor artefact
SUSPECT_HIT_COUNT = 0  # replaces the count of a Gaussian that belonged to an object which has gone

_INITIAL_OPACITY = 0.95
_CHUNK_SIZE = 2**15  # Gaussians whose centres fit in the CPU's cache
_MAX_RUN_LENGTH = 512
_MIN_CAPACITY = 2**19  # pages that are never written take no memory


class GaussianColumns(NamedTuple):
    """The fields of `AnchoredGaussians`, and the int32 [N, 3] `evidence`."""

    means: np.ndarray
    scales: np.ndarray
    rotations: np.ndarray
    opacities: np.ndarray
    colours: np.ndarray
    keyframe_indices: np.ndarray
    embedding_indices: np.ndarray
    weights: np.ndarray
    object_ids: np.ndarray
    evidence: np.ndarray

    def get_rows(self, start: int, stop: int) -> "GaussianColumns":
        """Return views of the rows from `start` up to `stop`."""
        return GaussianColumns(*(column[start:stop] for column in self))

    def copy_with_capacity(self, capacity: int) -> "GaussianColumns":
        """Return a copy with `capacity` rows, of which the additional ones are uninitialised."""
        copy = GaussianColumns(*(np.empty((capacity, *column.shape[1:]), column.dtype) for column in self))
        for source, target in zip(self, copy, strict=True):
            target[: len(source)] = source
        return copy


class GaussianBuffer:
    """Gaussians in order of creation, so that those of one keyframe form long, spatially compact runs."""

    def __init__(self, gaussians: AnchoredGaussians) -> None:
        """Copy `gaussians`, which count as confirmed."""
        self.count = len(gaussians)
        evidence = np.zeros((self.count, 3), np.int32)
        evidence[:, HIT_COUNT] = CONFIRMED_HIT_COUNT
        columns = GaussianColumns(
            means=gaussians.means.numpy(),
            scales=gaussians.scales.numpy(),
            rotations=gaussians.rotations.numpy(),
            opacities=gaussians.opacities.numpy(),
            colours=gaussians.colours.numpy(),
            keyframe_indices=gaussians.keyframe_indices.numpy(),
            embedding_indices=gaussians.embedding_indices.numpy(),
            weights=gaussians.weights.numpy(),
            object_ids=gaussians.object_ids.numpy(),
            evidence=evidence,
        )
        self._storage = columns.copy_with_capacity(self.count)
        # Run i spans `run_bounds[i]` up to `run_bounds[i + 1]`. Its Gaussians share a keyframe, and lie within
        # `run_boxes[i]` in that camera frame, which allows frustum culling.
        self.run_bounds = np.zeros(1, np.int64)
        self.run_boxes = np.zeros((0, 2, 3), np.float32)
        self._append_runs()

    @property
    def columns(self) -> GaussianColumns:
        """Views of the rows in use."""
        return self._storage.get_rows(0, self.count)

    def to_tensors(self) -> AnchoredGaussians:
        """Return tensors that share the buffer's memory, and so change with the map."""
        columns = self.columns
        return AnchoredGaussians(
            means=torch.from_numpy(columns.means),
            scales=torch.from_numpy(columns.scales),
            rotations=torch.from_numpy(columns.rotations),
            opacities=torch.from_numpy(columns.opacities),
            colours=torch.from_numpy(columns.colours),
            keyframe_indices=torch.from_numpy(columns.keyframe_indices),
            embedding_indices=torch.from_numpy(columns.embedding_indices),
            weights=torch.from_numpy(columns.weights),
            object_ids=torch.from_numpy(columns.object_ids),
        )

    def iterate_centres(
        self, world_from_cameras: Float64[np.ndarray, "keyframes 4 4"]
    ) -> Iterator[Float64[np.ndarray, "n 3"]]:
        """Yield the world-frame means of all Gaussians, `_CHUNK_SIZE` at a time."""
        for start in range(0, self.count, _CHUNK_SIZE):
            chunk = self._storage.get_rows(start, min(start + _CHUNK_SIZE, self.count))
            output = np.empty(chunk.means.shape)
            yield transform_points_by_index(world_from_cameras, chunk.keyframe_indices, chunk.means, output)

    def compute_centres(
        self, world_from_cameras: Float64[np.ndarray, "keyframes 4 4"], indices: Int64[np.ndarray, " n"]
    ) -> Float64[np.ndarray, "n 3"]:
        """Return the world-frame means of the Gaussians at `indices`."""
        keyframe_indices = self._storage.keyframe_indices.take(indices)
        means = self._storage.means.take(indices, 0)
        return transform_points_by_index(world_from_cameras, keyframe_indices, means, np.empty(means.shape))

    def find_near_box(
        self, world_from_cameras: Float64[np.ndarray, "keyframes 4 4"], box: Box
    ) -> Int64[np.ndarray, " n"]:
        """Return the ascending indices of the Gaussians whose run may intersect the world-frame `box`."""
        poses = world_from_cameras[self._storage.keyframe_indices[self.run_bounds[:-1]]]
        centres = (poses[:, :3, :3] @ self.run_boxes.mean(1)[..., None])[..., 0] + poses[:, :3, 3]
        half_sizes = (np.abs(poses[:, :3, :3]) @ np.diff(self.run_boxes, axis=1).transpose(0, 2, 1))[..., 0] / 2
        is_near = ((centres + half_sizes >= box[0]) & (centres - half_sizes <= box[1])).all(1)
        return is_near.repeat(np.diff(self.run_bounds)).nonzero()[0]

    def find_by_keyframe(self, keyframe_index: int) -> Int64[np.ndarray, " n"]:
        """Return the ascending indices of the Gaussians that are anchored to one keyframe."""
        runs = (self._storage.keyframe_indices[self.run_bounds[:-1]] == keyframe_index).nonzero()[0]
        return np.concatenate([runs[:0], *(np.arange(self.run_bounds[run], self.run_bounds[run + 1]) for run in runs)])

    def append_gaussians(
        self,
        new_count: int,
        gaussian_indices: Int64[np.ndarray, " n"],
        points: Float32[np.ndarray, "n 3"],
        keyframe: MapKeyframe,
        keyframe_index: int,
        image: UInt8[np.ndarray, "height width 3"],
        *,
        focal_length: float,
        spacing: float,
        elongation: float,
        hit_count: int = 1,
        time: int = 0,
    ) -> None:
        """Grow to `new_count` Gaussians. Each new one is at the mean of the `points` that have its index.

        Args:
            new_count: The number of Gaussians afterwards.
            gaussian_indices: The Gaussian of each point; indices below the current `count` are ignored.
            points: In the camera frame of `keyframe`.
            keyframe: The anchor.
            keyframe_index: Its index in the map.
            image: The anchor's RGB image, at any size.
            focal_length: Of the depth map that gave `points`, in pixels. A Gaussian is at least one pixel wide.
            spacing: The least width of a Gaussian, in metres.
            elongation: A Gaussian's length along its ray, over its width.
            hit_count: The number of frames that have observed `points`.
            time: The map's `observation_count`.
        """
        if new_count == self.count:
            return
        if new_count > len(self._storage.means):
            self._storage = self.columns.copy_with_capacity(max(2 * new_count, _MIN_CAPACITY))
        rows = self._storage.get_rows(self.count, new_count)
        image = np.ascontiguousarray(image)
        _initialise_gaussians(
            *rows,
            self.count,
            gaussian_indices,
            points,
            image,
            keyframe.intrinsics,
            keyframe.depth_uint16.shape,
            keyframe_index,
            (float(focal_length), float(spacing), float(elongation)),
            (hit_count, time),
        )
        self.count = new_count
        self._append_runs()

    def keep_gaussians(self, keep_mask: Bool[np.ndarray, " count"]) -> None:
        """Remove the others, in place: newly allocated pages cost more than the copy."""
        edges = np.flatnonzero(np.diff(keep_mask, prepend=False, append=False))
        starts, stops = edges.reshape(-1, 2).T.copy()
        for column in self.columns:
            _compact_rows(column.ravel().view(np.uint32), math.prod(column.shape[1:]), starts, stops)
        run_bounds = self.run_bounds - np.searchsorted(np.flatnonzero(~keep_mask), self.run_bounds)
        self.count = int(run_bounds[-1])
        self.run_boxes = self.run_boxes[np.diff(run_bounds) > 0]
        self.run_bounds = np.unique(run_bounds)

    def sort_by_keyframe(self) -> None:
        """Restore long runs after `keyframe_indices` and `means` have been changed. The sort is stable."""
        columns = self.columns
        order = columns.keyframe_indices.argsort(kind="stable")
        for column in columns:
            column[:] = column.take(order, 0)
        self.run_bounds = self.run_bounds[:1]
        self.run_boxes = self.run_boxes[:0]
        self._append_runs()

    def _append_runs(self) -> None:
        """Split the Gaussians after the last run into runs."""
        stops, boxes = _split_into_runs(
            self._storage.means, self._storage.keyframe_indices, self.run_bounds[-1], self.count
        )
        self.run_bounds = np.concatenate([self.run_bounds, stops])
        self.run_boxes = np.concatenate([self.run_boxes, boxes])


@jit
def _split_into_runs(
    means: np.ndarray, keyframe_indices: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stop index and the box of each run of the Gaussians from `start` up to `stop`."""
    stops = np.empty(stop - start, np.int64)
    boxes = np.empty((stop - start, 2, 3), np.float32)
    run = -1
    run_start = start
    for index in range(start, stop):
        if run < 0 or keyframe_indices[index] != keyframe_indices[run_start] or index - run_start == _MAX_RUN_LENGTH:
            run += 1
            run_start = index
            for axis in range(3):
                boxes[run, 0, axis] = boxes[run, 1, axis] = means[index, axis]
        stops[run] = index + 1
        for axis in range(3):
            boxes[run, 0, axis] = min(boxes[run, 0, axis], means[index, axis])
            boxes[run, 1, axis] = max(boxes[run, 1, axis], means[index, axis])
    return stops[: run + 1], boxes[: run + 1]


@jit(nogil=True, error_model="numpy")
def _initialise_gaussians(
    means: np.ndarray,
    scales: np.ndarray,
    rotations: np.ndarray,
    opacities: np.ndarray,
    colours: np.ndarray,
    keyframe_indices: np.ndarray,
    embedding_indices: np.ndarray,
    weights: np.ndarray,
    object_ids: np.ndarray,
    evidence: np.ndarray,
    first_index: int,
    gaussian_indices: np.ndarray,
    points: np.ndarray,
    image: np.ndarray,
    intrinsics: Intrinsics,
    depth_shape: tuple[int, int],
    keyframe_index: int,
    shape_settings: tuple[float, float, float],
    hit_count_and_time: tuple[int, int],
) -> None:
    """Fill the columns with ray-aligned Gaussians. `intrinsics` are for `depth_shape`, not for `image`."""
    fx, fy, cx, cy = intrinsics
    focal_length, spacing, elongation = shape_settings
    image_height, image_width = image.shape[:2]
    centres = compute_group_means(gaussian_indices, points, len(means), first_index)
    for index in range(len(means)):
        for axis in range(3):
            means[index, axis] = centres[index, axis]
        x = means[index, 0]
        y = means[index, 1]
        z = means[index, 2]
        lateral_scale = max(z / np.float32(focal_length), np.float32(spacing)) / np.float32(2)
        scales[index, 0] = lateral_scale
        scales[index, 1] = lateral_scale
        scales[index, 2] = lateral_scale * np.float32(elongation)
        # The shortest rotation from +z to the ray p is the normalised quaternion (|p| + p_z, z x p).
        w = np.sqrt(x * x + y * y + z * z) + z
        norm = np.sqrt(w * w + x * x + y * y)
        rotations[index, 0] = w / norm
        rotations[index, 1] = -y / norm
        rotations[index, 2] = x / norm
        rotations[index, 3] = 0
        opacities[index] = _INITIAL_OPACITY
        column = min(max(int((x / z * fx + cx + 0.5) * image_width / depth_shape[1]), 0), image_width - 1)
        row = min(max(int((y / z * fy + cy + 0.5) * image_height / depth_shape[0]), 0), image_height - 1)
        for channel in range(3):
            colours[index, channel] = image[row, column, channel] / 255
        keyframe_indices[index] = keyframe_index
        for slot in range(weights.shape[1]):
            embedding_indices[index, slot] = 0
            weights[index, slot] = 0
        object_ids[index] = 0
        evidence[index, HIT_COUNT] = hit_count_and_time[0]
        evidence[index, CONSECUTIVE_MISS_COUNT] = 0
        evidence[index, LAST_HIT_TIME] = hit_count_and_time[1]


@jit(nogil=True)
def _compact_rows(flat_column: np.ndarray, row_length: int, starts: np.ndarray, stops: np.ndarray) -> None:
    """Move the ascending ranges of rows from `starts` up to `stops` to the front, without gaps."""
    target = 0
    for index in range(len(starts)):
        source = starts[index] * row_length
        length = (stops[index] - starts[index]) * row_length
        for word in range(length if source != target else 0):
            flat_column[np.uint64(target + word)] = flat_column[np.uint64(source + word)]
        target += length
