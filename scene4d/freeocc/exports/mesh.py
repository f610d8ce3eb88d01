"""A coloured, labelled triangle mesh of a map: marching cubes on the fused depth of its keyframes."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float64, Int32, UInt8, UInt16
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from scene4d.freeocc.exports.tsdf import BLOCK_SIDE, fuse_keyframes
from scene4d.freeocc.mapping.bounding_boxes import Box, expand_aabb, find_points_in_aabb
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap, find_first_occurrences
from scene4d.freeocc.projection.projector import compute_class_scores, validate_voxel_size
from scene4d.io.mesh import Mesh
from scene4d.utils.errors import UserError
from scene4d.utils.threads import map_in_threads

MAX_BLOCKS = 2_000_000  # about 250 million triangles
_FUSION_BATCH_SIZE = 16384  # blocks, which take 6 kB each
_MARCHING_BATCH_SIZE = 1024  # blocks that are stacked into one volume, within which float32 resolves 0.001 voxels
_MIN_DISTANCE_VOXELS = 0.02  # keeps each vertex off the voxel corners, so that its position identifies its edge
_MAX_SUPPORT_DISTANCE = 1.5  # from a vertex to the nearest Gaussian, in voxels or in spacings
_LABEL_BATCH_SIZE = 65536
_CHANGE_MARGIN_BLOCKS = 3  # beyond its frustum, within which a keyframe affects the fused distances


class _Patch(NamedTuple):
    """The triangles of some blocks. A vertex on the boundary of two blocks occurs in both."""

    vertices: Float64[np.ndarray, "n 3"]  # in voxels from the world origin
    blocks: Float64[np.ndarray, "n 3"]  # the index of each vertex's block
    colours: UInt8[np.ndarray, "n 3"]
    labels: UInt16[np.ndarray, " n"]
    faces: Int32[np.ndarray, "m 3"]

    @classmethod
    def concatenate(cls, patches: Sequence[Self]) -> Self:
        offsets = np.cumsum([0, *(len(patch.vertices) for patch in patches[:-1])], dtype=np.int32)
        shifted = [patch._replace(faces=patch.faces + offset) for patch, offset in zip(patches, offsets, strict=True)]
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))

    def keep_vertices(self, keep_mask: Bool[np.ndarray, " n"]) -> Self:
        """Return the faces whose vertices are all in `keep_mask`, with only the vertices that they use."""
        faces = self.faces.compress(
            keep_mask[self.faces[:, 0]] & keep_mask[self.faces[:, 1]] & keep_mask[self.faces[:, 2]], 0
        )
        is_used = np.zeros(len(keep_mask), bool)
        is_used[faces] = True
        vertices, blocks, colours, labels = (column.compress(is_used, 0) for column in self[:-1])
        return type(self)(vertices, blocks, colours, labels, (is_used.cumsum(dtype=np.int32) - 1)[faces])


_EMPTY_PATCH = _Patch(
    np.zeros((0, 3)),
    np.zeros((0, 3)),
    np.zeros((0, 3), np.uint8),
    np.zeros(0, np.uint16),
    np.zeros((0, 3), np.int32),
)


def build_mesh(scene_map: SceneMap, voxel_size: float | None = None, names: Sequence[str] | None = None) -> Mesh:
    """Return the mesh of the surfaces that the map has observed, in its world frame.

    Args:
        scene_map: The map. Each vertex takes the colour and the class of the nearest Gaussian.
        voxel_size: Of marching cubes, in metres; None is the map's spacing.
        names: The classes to label with; None is the map's vocabulary.
    """
    return IncrementalMesher(scene_map, voxel_size, names).build_mesh()


class IncrementalMesher:
    """Caches the mesh of one changing map, and meshes again only the region that has changed."""

    def __init__(
        self, scene_map: SceneMap, voxel_size: float | None = None, names: Sequence[str] | None = None
    ) -> None:
        """The arguments are those of `build_mesh`."""
        self._scene_map = scene_map
        self._voxel_size = scene_map.spacing if voxel_size is None else validate_voxel_size(voxel_size)
        self._block_size = BLOCK_SIDE * self._voxel_size
        self._support_distance = _MAX_SUPPORT_DISTANCE * max(self._voxel_size, scene_map.spacing)
        self._names = names
        self._patches: list[_Patch] = []
        self._revision: int | None = None

    def build_mesh(self) -> Mesh:
        """Return the map's current mesh, in arrays that the caller owns."""
        scene_map = self._scene_map
        names, scores = compute_class_scores(scene_map, self._names)
        if self._revision != scene_map.revision:
            self._update_patches(None if self._revision is None else scene_map.get_changed_box(self._revision), scores)
            self._revision = scene_map.revision
        edge_indices = VoxelHashMap(1.0)
        parts = [_weld_patch(patch, edge_indices) for patch in (_EMPTY_PATCH, *self._patches)]
        vertices, faces, colours, labels = map(np.concatenate, zip(*parts, strict=True))
        vertices *= self._voxel_size
        return Mesh(vertices, faces, colours, labels, names)

    def _update_patches(self, changed_box: Box | None, scores: torch.Tensor) -> None:
        """Mesh the blocks around `changed_box` again, or all if it is None."""
        scene_map = self._scene_map
        box = np.array([[-np.inf] * 3, [np.inf] * 3]) if changed_box is None else changed_box
        block_box = np.floor(expand_aabb(box, _CHANGE_MARGIN_BLOCKS * self._block_size) / self._block_size)
        centres = scene_map.gaussians.compute_centres(scene_map.world_from_cameras)
        support_box = expand_aabb(block_box * self._block_size, self._block_size + self._support_distance)
        gaussian_indices = find_points_in_aabb(centres, support_box).nonzero()[0]
        centres = centres.take(gaussian_indices, 0)
        blocks = self._find_blocks(centres)
        blocks = blocks[find_points_in_aabb(blocks, block_box)]
        tree = KDTree(centres, balanced_tree=False, compact_nodes=False)

        def mesh_blocks(batch: np.ndarray) -> _Patch:
            origins = batch * self._block_size
            keyframe_indices = scene_map.find_keyframes_near(
                expand_aabb(np.stack([origins.min(0), origins.max(0)]), 4 * self._block_size)
            )
            distances = fuse_keyframes(
                [scene_map.keyframes[index] for index in keyframe_indices], origins, self._voxel_size
            )
            patches = [_EMPTY_PATCH]
            for start in range(0, len(batch), _MARCHING_BATCH_SIZE):
                rows = slice(start, start + _MARCHING_BATCH_SIZE)
                patches.append(_run_marching_cubes(distances[rows], batch[rows]))
            patch = _Patch.concatenate(patches)
            _, nearest = tree.query(patch.vertices * self._voxel_size, distance_upper_bound=self._support_distance)
            is_supported = nearest < len(centres)
            sources = gaussian_indices[nearest * is_supported]
            colours = (scene_map.buffer.columns.colours[sources].clip(0, 1) * 255).round().astype(np.uint8)
            labels = _label_gaussians(scene_map, sources, scores)
            return patch._replace(colours=colours, labels=labels).keep_vertices(is_supported)

        batches = [blocks[start : start + _FUSION_BATCH_SIZE] for start in range(0, len(blocks), _FUSION_BATCH_SIZE)]
        patches = list(map_in_threads(mesh_blocks, batches))
        for patch in self._patches:
            is_stale = find_points_in_aabb(patch.blocks, block_box)
            patches.append(patch.keep_vertices(~is_stale) if is_stale.any() else patch)
        self._patches = [patch for patch in patches if len(patch.faces)]

    def _find_blocks(self, centres: np.ndarray) -> Float64[np.ndarray, "n 3"]:
        """Return the indices of the blocks that have one of `centres` within a voxel, sorted."""
        blocks = VoxelHashMap(self._block_size)
        new_blocks = []
        for offset in product((-self._voxel_size, self._voxel_size), repeat=3):
            shifted_from_world = np.eye(4)
            shifted_from_world[:3, 3] = offset
            known_count = blocks.count
            block_indices = blocks.insert_points(centres, shifted_from_world)
            positions = find_first_occurrences(block_indices - known_count)
            new_blocks.append(np.floor((centres[positions] + offset) / self._block_size))
        if blocks.count > MAX_BLOCKS:
            raise UserError(
                f"A mesh with voxels of {self._voxel_size:g} m would have {blocks.count:,} blocks; the limit is "
                f"{MAX_BLOCKS:,}. Choose a larger mesh_voxel_size."
            )
        indices = np.concatenate(new_blocks)
        return indices[np.lexsort(indices.T[::-1])]


def _weld_patch(patch: _Patch, edge_indices: VoxelHashMap) -> tuple[np.ndarray, ...]:
    """Return the vertices that are new to `edge_indices`, all faces, and the new vertices' colours and labels."""
    known_count = edge_indices.count
    # floor + ceil is odd along a vertex's edge and even along the other axes, so it identifies the edge.
    vertex_indices = edge_indices.insert_points(np.floor(patch.vertices) + np.ceil(patch.vertices) + 0.5)
    firsts = find_first_occurrences(vertex_indices - known_count)
    faces = vertex_indices.astype(np.int32).take(patch.faces)
    return patch.vertices.take(firsts, 0), faces, patch.colours.take(firsts, 0), patch.labels[firsts]


def _run_marching_cubes(distances: np.ndarray, blocks: np.ndarray) -> _Patch:
    """Return the triangles, without colours and labels, of the voxels whose eight corners were all observed."""
    is_positive = distances >= 0
    is_negative = distances < 0
    is_observed = is_positive | is_negative
    for axis in (1, 2, 3):
        lower, upper = ((slice(None),) * axis + (side,) for side in (slice(None, -1), slice(1, None)))
        is_observed = is_observed[lower] & is_observed[upper]
        is_positive = is_positive[lower] | is_positive[upper]
        is_negative = is_negative[lower] | is_negative[upper]
    mask = np.zeros(distances.shape, bool)
    mask[:, 1:, 1:, 1:] = is_observed & is_positive & is_negative  # scikit-image reads it at a voxel's last corner
    if not mask.any():
        return _EMPTY_PATCH
    volume = np.copysign(np.fmax(np.abs(distances), _MIN_DISTANCE_VOXELS), distances + np.float32(0))
    stacked_shape = (-1, BLOCK_SIDE + 1, BLOCK_SIDE + 1)
    vertices, faces, _, _ = marching_cubes(volume.reshape(stacked_shape), 0, mask=mask.reshape(stacked_shape))
    vertices = vertices.astype(np.float64)
    block_rows, vertices[:, 0] = np.divmod(vertices[:, 0], BLOCK_SIDE + 1)
    vertex_blocks = blocks.take(block_rows.astype(int), 0)
    return _EMPTY_PATCH._replace(
        vertices=vertices + vertex_blocks * BLOCK_SIDE, blocks=vertex_blocks, faces=faces.astype(np.int32)
    )


def _label_gaussians(scene_map: SceneMap, indices: np.ndarray, scores: torch.Tensor) -> UInt16[np.ndarray, " n"]:
    """Return the class index + 1 with the highest weighted score for each Gaussian; 0 if it has no embedding."""
    labels = np.zeros(len(indices), np.uint16)
    columns = scene_map.buffer.columns
    for start in range(0, len(indices) if scores.numel() else 0, _LABEL_BATCH_SIZE):
        batch = indices[start : start + _LABEL_BATCH_SIZE]
        weights = torch.from_numpy(columns.weights[batch])
        sums = F.embedding_bag(
            torch.from_numpy(columns.embedding_indices[batch]), scores, mode="sum", per_sample_weights=weights
        )
        labels[start : start + len(batch)] = (sums.numpy().argmax(1) + 1) * weights.any(1).numpy()
    return labels
