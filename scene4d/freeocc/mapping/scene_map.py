"""The map: keyframes, the Gaussians anchored to them, and the table of embeddings that the Gaussians index."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Float16, Float32, Float64, Int32, Int64, UInt8
from torch import Tensor

from scene4d.freeocc.mapping.bounding_boxes import Box, compute_aabb, intersect_aabbs, merge_aabbs
from scene4d.freeocc.mapping.camera_path import CameraPath
from scene4d.freeocc.mapping.embedding_fusion import assign_embeddings, count_weakly_labelled_points
from scene4d.freeocc.mapping.gaussian_buffer import GaussianBuffer
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap, find_first_occurrences
from scene4d.freeocc.semantics.interface import Segments
from scene4d.freeocc.semantics.language import SOFTMAX_TEMPERATURE, Language
from scene4d.geometry.alignment import Similarity
from scene4d.geometry.se3 import transform_points
from scene4d.utils.errors import UserError
from scene4d.utils.threads import map_in_threads

MAX_GAUSSIANS = 50_000_000
_DECODE_BATCH_SIZE = 64  # keyframes whose images are decoded at a time
_CHANGE_LOG_LENGTH = 1024  # revisions for which the changed region is known


class _GaussiansField:
    """A dataclass field that reads and replaces the map's `buffer` as tensors. Its default, None, is no Gaussians."""

    def __get__(self, scene_map: "SceneMap | None", owner: type) -> AnchoredGaussians:
        return scene_map.buffer.to_tensors() if scene_map else None  # type: ignore[return-value]

    def __set__(self, scene_map: "SceneMap", gaussians: AnchoredGaussians | None) -> None:
        scene_map.buffer = GaussianBuffer(AnchoredGaussians.empty() if gaussians is None else gaussians)


@dataclass(eq=False)
class SceneMap:
    """Each voxel of side `spacing` holds at most one Gaussian, so the map grows with the surface and not with time."""

    spacing: float = 0.02
    elongation: float = 3.0
    metric: bool = True  # False if lengths are in an arbitrary unit
    language: Language | None = None
    keyframes: list[MapKeyframe] = field(default_factory=list)  # in order of insertion
    gaussians: _GaussiansField = _GaussiansField()
    embeddings: Float16[Tensor, "embeddings channels"] = field(default_factory=lambda: torch.zeros(0, 0).half())
    confidence: Float32[Tensor, " embeddings"] = field(default_factory=lambda: torch.zeros(0))
    given_frame: bool = False  # True if the world frame is that of poses which came with the recording
    is_floor_aligned: bool = False  # True if the world frame's z is up, and 0 on the floor
    camera_path: CameraPath = field(default_factory=CameraPath.empty)
    object_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # of `freeocc.objects`; only ever replaced

    def __post_init__(self) -> None:
        self.buffer: GaussianBuffer
        self.world_from_cameras = np.array([each.world_from_camera for each in self.keyframes]).reshape(-1, 4, 4)
        self.frustum_boxes = np.array([each.compute_frustum_box() for each in self.keyframes]).reshape(-1, 2, 3)
        self.revision = 0  # incremented by every change
        self.observation_count = 0  # frames that have been compared with the map since it was created or loaded
        self.departure_times: set[int] = set()  # the `observation_count`s at which cleared objects were last hit
        self.has_moved_keyframes = False  # since the last `merge_and_refill`
        self._changed_boxes: deque[Box] = deque(maxlen=_CHANGE_LOG_LENGTH)  # of the latest revisions
        self._voxels: VoxelHashMap | None = None  # a voxel's index is its Gaussian's; None after moves
        self._max_displacement = 0.0  # of any Gaussian since `_voxels` was built
        self._embedding_buffer = self.embeddings

    def copy(self) -> Self:
        """Return a copy that later changes to this map do not affect."""
        return dataclasses.replace(self, keyframes=[dataclasses.replace(keyframe) for keyframe in self.keyframes])

    def transform(self, new_from_old: Similarity) -> Self:
        """Return a copy of the map in another world frame and scale."""
        scale = new_from_old.scale
        new_from_cameras = new_from_old.transform_poses(torch.from_numpy(self.world_from_cameras)).numpy()
        keyframes = [
            dataclasses.replace(keyframe, world_from_camera=new_from_camera, depth_scale=keyframe.depth_scale * scale)
            for keyframe, new_from_camera in zip(self.keyframes, new_from_cameras, strict=True)
        ]
        gaussians = self.gaussians.replace(means=self.gaussians.means * scale, scales=self.gaussians.scales * scale)
        return dataclasses.replace(
            self,
            keyframes=keyframes,
            gaussians=gaussians,
            spacing=self.spacing * scale,
            is_floor_aligned=False,
            camera_path=CameraPath(self.camera_path.keyframe_indices, self.camera_path.points * np.float32(scale)),
        )

    def get_camera_path(self) -> Float64[np.ndarray, "n 3"]:
        """Return the world-frame positions that the camera passed through in all sessions, in order, 5 cm apart.

        A longer step is a gap in tracking or the start of a session, and was not travelled in a straight line. A map
        of release 0.1.0 has no `camera_path`, and gives its keyframes' positions.
        """
        if not self.camera_path:
            return self.world_from_cameras[:, :3, 3].copy()
        return self.camera_path.compute_positions(self.world_from_cameras)

    def extent(self) -> Box:
        """Return the world-frame box, [minimum, maximum], of all Gaussians and cameras."""
        boxes = [compute_aabb(centres, np.eye(4)) for centres in self.buffer.iterate_centres(self.world_from_cameras)]
        return compute_aabb(np.concatenate([*boxes, self.world_from_cameras[:, :3, 3]]), np.eye(4))

    def get_world_gaussians(
        self, origin: Float[np.ndarray, "3"] | None = None, box: Box | None = None
    ) -> AnchoredGaussians:
        """Return the Gaussians in the world's axes.

        Args:
            origin: Subtracted from the means in float64, which keeps georeferenced maps exact in float32.
            box: If given, only Gaussians whose keyframe's frustum reaches this world-frame box are returned.
        """
        target_from_cameras = self.world_from_cameras.copy()
        if origin is not None:
            target_from_cameras[:, :3, 3] -= origin
        gaussians = self.gaussians
        if box is not None and not (is_nearby := intersect_aabbs(self.frustum_boxes, box)).all():
            gaussians = gaussians.take(torch.from_numpy(is_nearby[gaussians.keyframe_indices.numpy()].nonzero()[0]))
        return gaussians.transform_from_anchors(target_from_cameras)

    def find_keyframes_near(self, box: Box) -> Int64[np.ndarray, " n"]:
        """Return the ascending indices of the keyframes whose frustum's box intersects the world-frame `box`."""
        return intersect_aabbs(self.frustum_boxes, box).nonzero()[0]

    def find_gaussians(
        self, points: Float[np.ndarray, "n 3"], world_from_points: Float64[np.ndarray, "4 4"]
    ) -> Int64[np.ndarray, " n"]:
        """Return the index of the Gaussian in each point's voxel, or -1. Needs `merge_duplicates` after a move."""
        if self._voxels is None:
            raise RuntimeError("The voxel hash is out of date. Call SceneMap.merge_duplicates() first.")
        return self._voxels.find_points(points, world_from_points)

    def count_unlabelled_points(
        self, keyframe_index: int, points: Float32[np.ndarray, "n 3"], min_quality: float
    ) -> int:
        """Count a keyframe's camera-frame `points` with no embedding above `min_quality` of the best weight."""
        gaussian_indices = self.find_gaussians(points, self.world_from_cameras[keyframe_index])
        return count_weakly_labelled_points(self.buffer.columns.weights, gaussian_indices, points, float(min_quality))

    def compute_similarities(self, texts: Float[Tensor, "texts channels"]) -> Float32[Tensor, "embeddings texts"]:
        """Return the cosine of each of the map's embeddings with each of the unit text embeddings `texts`."""
        chunks = [chunk.float() @ texts.T for chunk in self.embeddings.split(4096) if len(chunk)]
        return torch.cat([torch.zeros(0, len(texts)), *chunks])

    def get_changed_box(self, since_revision: int) -> Box | None:
        """Return the world-frame box of all changes after an earlier `since_revision`, or None if it is unbounded."""
        change_count = self.revision - since_revision
        if change_count > len(self._changed_boxes):
            return None
        return merge_aabbs(np.array(list(self._changed_boxes)[-change_count:]))

    def record_change(self, box: Box | None = None) -> None:
        """Increment `revision` for a change within the world-frame `box`, or anywhere if that is None."""
        self.revision += 1
        if box is None:
            self._changed_boxes.clear()
        else:
            self._changed_boxes.append(box.copy())

    def add_keyframe(
        self, keyframe: MapKeyframe, image: UInt8[np.ndarray, "height width 3"], hit_count: int = 1
    ) -> Int64[np.ndarray, " points"]:
        """Create a Gaussian in each empty voxel that the keyframe's depth reaches.

        Args:
            keyframe: Appended to `keyframes`.
            image: Its RGB image at any size, which gives the colours.
            hit_count: The number of frames that have shown this depth.

        Returns:
            The index of the Gaussian of each pixel that has depth.
        """
        self.merge_duplicates()
        box = keyframe.compute_frustum_box()
        self.keyframes.append(keyframe)
        self.world_from_cameras = np.concatenate([self.world_from_cameras, keyframe.world_from_camera[None]])
        self.frustum_boxes = np.concatenate([self.frustum_boxes, box[None]])
        self.record_change(box)
        first_new_gaussian = self.buffer.count
        points, _ = keyframe.unproject()
        gaussian_indices = self.insert_points(len(self.keyframes) - 1, points, image, hit_count=hit_count)
        self.assign_embeddings(first_new_gaussian, self.find_keyframes_near(box).tolist())
        return gaussian_indices

    def insert_points(
        self,
        keyframe_index: int,
        points: Float32[np.ndarray, "n 3"],
        image: UInt8[np.ndarray, "height width 3"],
        focal_length: float | None = None,
        hit_count: int = 1,
    ) -> Int64[np.ndarray, " n"]:
        """Create Gaussians for those of a keyframe's camera-frame `points` that lie in empty voxels.

        `focal_length` is that of the depth map that gave the points, by default the keyframe's. Returns the index of
        each point's Gaussian.
        """
        keyframe = self.keyframes[keyframe_index]
        voxels = self.merge_duplicates()
        gaussian_indices = voxels.insert_points(points, self.world_from_cameras[keyframe_index])
        if voxels.count > MAX_GAUSSIANS:
            self._voxels = None
            raise UserError(
                f"The map has reached the limit of {MAX_GAUSSIANS:,} Gaussians. "
                f"Raise mapper.spacing, which is {self.spacing:g}."
            )
        self.buffer.append_gaussians(
            voxels.count,
            gaussian_indices,
            points,
            keyframe,
            keyframe_index,
            image,
            focal_length=focal_length or keyframe.intrinsics[0],
            spacing=self.spacing,
            elongation=self.elongation,
            hit_count=hit_count,
            time=self.observation_count,
        )
        return gaussian_indices

    def add_segments(self, keyframe_index: int, segments: Segments) -> None:
        """Store the embeddings of one keyframe's segments, and assign them to the Gaussians that it observes."""
        assert self.language is not None
        keyframe = self.keyframes[keyframe_index]
        height, width = keyframe.depth_uint16.shape
        segment_ids = np.where(keyframe.depth_uint16 > 0, segments.resize(width, height).ids, -1)
        is_used = np.bincount(segment_ids.ravel() + 1, minlength=len(segments.embeddings) + 1)[1:] > 0
        embeddings = segments.embeddings[torch.from_numpy(is_used)]
        compact_ids = np.append(is_used.cumsum() - 1, -1).astype(np.int16)  # the last entry maps -1 to itself
        offset = len(self.embeddings)
        keyframe.segments = compact_ids[segment_ids]
        keyframe.embedding_offset = offset
        self._embedding_buffer = _append_rows(self._embedding_buffer, offset, embeddings.half())
        self.embeddings = self._embedding_buffer[: offset + len(embeddings)]
        # An embedding that resembles no word of the vocabulary gets as little as half the confidence.
        best_probability = (embeddings @ self.language.embeddings.T / SOFTMAX_TEMPERATURE).softmax(1).amax(1)
        self.confidence = torch.cat([self.confidence, (1 + best_probability) / 2])
        self.assign_embeddings(0, [keyframe_index])
        self.record_change(self.frustum_boxes[keyframe_index])

    def assign_embeddings(self, first_gaussian: int, keyframe_indices: Iterable[int]) -> None:
        """Offer the Gaussians from `first_gaussian` on the segments of those of the keyframes that are segmented."""
        keyframes = [self.keyframes[index] for index in keyframe_indices if self.keyframes[index].segments is not None]
        if keyframes:
            gaussians = self.buffer.columns.get_rows(first_gaussian, self.buffer.count)
            confidence = self.confidence.numpy()
            assign_embeddings(gaussians, keyframes, self.world_from_cameras, self.frustum_boxes, confidence)

    def move_keyframes(self, world_from_cameras: Mapping[int, Float[np.ndarray, "4 4"]]) -> None:
        """Set the poses of keyframes, by index into `keyframes`. Their Gaussians follow."""
        displacement = 0.0
        for index, world_from_camera in world_from_cameras.items():
            keyframe = self.keyframes[index]
            corner_offsets = transform_points(world_from_camera - keyframe.world_from_camera, keyframe.frustum_corners)
            displacement = max(displacement, np.abs(corner_offsets).max())
            keyframe.world_from_camera = np.array(world_from_camera, np.float64)
            self.world_from_cameras[index] = keyframe.world_from_camera
            self.frustum_boxes[index] = keyframe.compute_frustum_box()
        if displacement > 0:
            self.record_change()
            self.has_moved_keyframes = True
            self._max_displacement += displacement
        if self._max_displacement > self.spacing:
            self._voxels = None

    def merge_duplicates(self) -> VoxelHashMap:
        """Rebuild the voxel hash if it is out of date, and then remove all but the oldest Gaussian of each voxel.

        This changes the indices of Gaussians, so no other thread may read the map meanwhile. Returns the hash.
        """
        if self._voxels is None:
            voxels = VoxelHashMap(self.spacing, self.buffer.count)
            chunks = [voxels.insert_points(centres) for centres in self.buffer.iterate_centres(self.world_from_cameras)]
            if voxels.count < self.buffer.count:
                keep_mask = np.zeros(self.buffer.count, bool)
                keep_mask[find_first_occurrences(np.concatenate(chunks))] = True
                self.buffer.keep_gaussians(keep_mask)
                self.record_change()
            self._voxels = voxels
            self._max_displacement = 0.0
        return self._voxels

    def merge_and_refill(self) -> None:
        """Merge the Gaussians that pose corrections have brought together, and fill the gaps that they have opened."""
        if not self.has_moved_keyframes:
            return
        self.has_moved_keyframes = False
        self._voxels = None
        self.record_change()
        first_new_gaussian = self.merge_duplicates().count

        def find_gap_points(keyframe: MapKeyframe) -> tuple[np.ndarray, np.ndarray]:
            points, _ = keyframe.unproject()
            is_gap = self.find_gaussians(points, keyframe.world_from_camera) < 0
            return points.compress(is_gap, 0), keyframe.decode_image()

        for start in range(0, len(self.keyframes), _DECODE_BATCH_SIZE):
            # The whole batch is searched before any insertion, because the hash is not thread-safe.
            batch = list(map_in_threads(find_gap_points, self.keyframes[start : start + _DECODE_BATCH_SIZE]))
            for keyframe_index, (points, image) in enumerate(batch, start):
                self.insert_points(keyframe_index, points, image)
        self.assign_embeddings(first_new_gaussian, range(len(self.keyframes)))

    def remove_gaussians(self, indices: Int64[np.ndarray, " n"]) -> None:
        """Remove the Gaussians at `indices`. The depth that created them stays in the keyframes."""
        if not len(indices):
            return
        anchors = np.unique(self.buffer.columns.keyframe_indices[indices])
        self.record_change(merge_aabbs(self.frustum_boxes[anchors]))
        keep_mask = np.ones(self.buffer.count, bool)
        keep_mask[indices] = False
        self.buffer.keep_gaussians(keep_mask)
        if self._voxels is not None:
            self._voxels.keep_voxels(keep_mask)

    def set_anchors(self, keyframe_indices: Int32[np.ndarray, " gaussians"]) -> None:
        """Anchor each Gaussian to a keyframe whose frustum contains it. This reorders them, but moves none."""
        columns = self.buffer.columns
        keyframe_count = len(self.keyframes)
        changed = (keyframe_indices != columns.keyframe_indices).nonzero()[0]
        pair_keys = keyframe_indices[changed].astype(np.int64) * keyframe_count + columns.keyframe_indices[changed]
        pair_keys, pair_indices = np.unique(pair_keys, return_inverse=True)
        new_poses, old_poses = self.world_from_cameras[np.array(np.divmod(pair_keys, keyframe_count))]
        gaussians = self.gaussians.take(torch.from_numpy(changed))
        gaussians = gaussians.replace(keyframe_indices=torch.from_numpy(pair_indices.astype(np.int32)))
        gaussians = gaussians.transform_from_anchors(np.linalg.inv(new_poses) @ old_poses)
        columns.means[changed] = gaussians.means.numpy()
        columns.rotations[changed] = gaussians.rotations.numpy()
        columns.keyframe_indices[:] = keyframe_indices
        self.buffer.sort_by_keyframe()
        self._voxels = None
        self.record_change()

    def replace_depth(self, keyframe_index: int, depth_uint16: np.ndarray) -> None:
        """Replace a keyframe's depth by a copy from which pixels have been erased."""
        self.keyframes[keyframe_index].depth_uint16 = depth_uint16
        self.record_change(self.frustum_boxes[keyframe_index])

    def remove_keyframes(self, remove_mask: Bool[np.ndarray, " keyframes"]) -> None:
        """Remove keyframes with their Gaussians and embeddings. The other keyframes keep their order."""
        if not remove_mask.any():
            return
        self.remove_gaussians(remove_mask[self.buffer.columns.keyframe_indices].nonzero()[0])
        self.record_change(merge_aabbs(self.frustum_boxes[remove_mask]))
        keep_mask = ~remove_mask
        keyframe_indices = self.buffer.columns.keyframe_indices
        keyframe_indices[:] = (keep_mask.cumsum(dtype=np.int32) - 1)[keyframe_indices]
        self.camera_path = self.camera_path.keep_keyframes(keep_mask, self.world_from_cameras)
        removed_keyframes = list(compress(self.keyframes, remove_mask))
        self.keyframes = list(compress(self.keyframes, keep_mask))
        self.world_from_cameras = self.world_from_cameras[keep_mask]
        self.frustum_boxes = self.frustum_boxes[keep_mask]
        self._remove_embeddings(removed_keyframes)

    def _remove_embeddings(self, removed_keyframes: list[MapKeyframe]) -> None:
        keep_mask = np.ones(len(self.embeddings), bool)
        for keyframe in removed_keyframes:
            keep_mask[keyframe.embedding_offset : keyframe.embedding_offset + keyframe.embedding_count] = False
        if keep_mask.all():
            return
        new_indices = np.append(0, keep_mask.cumsum()).astype(np.int32)
        columns = self.buffer.columns
        is_kept = keep_mask[columns.embedding_indices]
        columns.weights[:] *= is_kept
        columns.embedding_indices[:] = new_indices[columns.embedding_indices] * is_kept
        for keyframe in self.keyframes:
            keyframe.embedding_offset = int(new_indices[keyframe.embedding_offset])
        self.embeddings = self._embedding_buffer = self.embeddings[torch.from_numpy(keep_mask)]
        self.confidence = self.confidence[torch.from_numpy(keep_mask)]


def _append_rows(buffer: Tensor, used_count: int, rows: Tensor) -> Tensor:
    """Write `rows` after the first `used_count` of `buffer`, or of a geometrically larger copy, and return that."""
    if used_count + len(rows) > len(buffer) or not used_count:
        full_buffer = buffer
        buffer = rows.new_empty((used_count + len(rows)) * 3 // 2, *rows.shape[1:])
        if used_count:
            buffer[:used_count] = full_buffer[:used_count]
    buffer.numpy()[used_count : used_count + len(rows)] = rows.numpy()
    return buffer
