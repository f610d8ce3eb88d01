"""Object ids. Each Gaussian stores its object's, so that they follow pose corrections and are saved with the map."""

import numpy as np
import scipy.sparse
from jaxtyping import Int64

from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap

_NEXT_ID_KEY = "next_id"
_MIN_OVERLAP = 0.25  # of the smaller of an earlier and a current object, for them to be the same
_INHERITANCE_VOXEL_RATIO = 3  # to the map's spacing


def assign_object_ids(scene_map: SceneMap, object_indices: Int64[np.ndarray, " gaussians"]) -> list[int]:
    """Return an id for each object, and store it in the object's Gaussians.

    Each earlier id passes to the object that has most of its Gaussians. Any other object gets an id that the map has
    never used.

    Args:
        scene_map: Modified in place.
        object_indices: The object of each Gaussian, consecutive from 0, or -1 for none.
    """
    stored_ids = scene_map.buffer.columns.object_ids
    sizes = np.bincount(object_indices + 1, minlength=1)[1:]
    earlier_ids, earlier_indices, earlier_sizes = np.unique(stored_ids, return_inverse=True, return_counts=True)
    is_shared = (object_indices >= 0) & (stored_ids > 0)
    pairs = (object_indices[is_shared], earlier_indices[is_shared])
    overlaps = scipy.sparse.coo_array((np.ones(is_shared.sum()), pairs), (len(sizes), len(earlier_ids)))
    overlaps.sum_duplicates()
    ids = np.zeros(len(sizes), np.int32)
    is_taken = np.zeros(len(earlier_ids), bool)
    for entry in np.argsort(-overlaps.data, kind="stable"):
        index = overlaps.row[entry]
        earlier_index = overlaps.col[entry]
        is_same = overlaps.data[entry] >= _MIN_OVERLAP * min(sizes[index], earlier_sizes[earlier_index])
        if is_same and not ids[index] and not is_taken[earlier_index]:
            ids[index] = earlier_ids[earlier_index]
            is_taken[earlier_index] = True
    next_id = max(int(scene_map.object_arrays.get(_NEXT_ID_KEY, [1])[0]), int(stored_ids.max(initial=0)) + 1)
    new_count = np.count_nonzero(ids == 0)
    ids[ids == 0] = next_id + np.arange(new_count)
    scene_map.object_arrays = {**scene_map.object_arrays, _NEXT_ID_KEY: np.array([next_id + new_count], np.int64)}
    stored_ids[:] = np.append(ids, 0)[object_indices]
    return ids.tolist()


def inherit_objects(scene_map: SceneMap, previous_map: SceneMap) -> None:
    """Give `scene_map` the object ids and embeddings of an earlier copy of it in the same world frame, by position."""
    voxels = VoxelHashMap(_INHERITANCE_VOXEL_RATIO * scene_map.spacing)
    previous_ids = previous_map.buffer.columns.object_ids
    indices = previous_ids.nonzero()[0]
    voxel_indices = voxels.insert_points(previous_map.buffer.compute_centres(previous_map.world_from_cameras, indices))
    voxel_ids = np.zeros(voxels.count + 1, np.int32)  # the last entry is for points in no voxel
    voxel_ids[voxel_indices] = previous_ids[indices]
    centres = scene_map.gaussians.compute_centres(scene_map.world_from_cameras)
    scene_map.buffer.columns.object_ids[:] = voxel_ids[voxels.find_points(centres)]
    scene_map.object_arrays = previous_map.object_arrays
