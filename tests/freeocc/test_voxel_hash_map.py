import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from scene4d.freeocc.mapping.bounding_boxes import compute_aabb, intersect_aabbs
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap, find_first_occurrences, label_connected_components
from scene4d.geometry.se3 import make_pose_from_twist


@given(st.integers(0, 3000), st.floats(0.01, 1))
def test_voxels_are_indexed_in_order_of_insertion(point_count, voxel_size):
    points = np.random.default_rng(point_count).normal(size=(point_count, 3))
    queries = np.random.default_rng(0).normal(size=(500, 3))
    index_by_voxel = {}
    expected = [index_by_voxel.setdefault(tuple(voxel), len(index_by_voxel)) for voxel in np.floor(points / voxel_size)]
    voxels = VoxelHashMap(voxel_size)

    actual = np.concatenate([voxels.insert_points(chunk) for chunk in np.array_split(points, 3)])

    assert actual.tolist() == expected
    expected_found = [index_by_voxel.get(tuple(voxel), -1) for voxel in np.floor(queries / voxel_size)]
    assert voxels.find_points(queries).tolist() == expected_found


@given(st.integers(0, 1000), st.floats(0, 1))
def test_removing_voxels_equals_never_inserting_them(seed, keep_probability):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(500, 3))
    voxels = VoxelHashMap(0.3)
    indices = voxels.insert_points(points)
    keep_mask = rng.random(voxels.count) < keep_probability
    expected = VoxelHashMap(0.3)
    expected.insert_points(points[keep_mask[indices]])

    voxels.keep_voxels(keep_mask)

    np.testing.assert_array_equal(voxels.find_points(points), expected.find_points(points))
    np.testing.assert_array_equal(voxels.insert_points(points), expected.insert_points(points))


def test_first_occurrences_match_numpy_unique():
    points = np.random.default_rng(0).normal(size=(3000, 3))
    _, expected = np.unique(np.floor(points / 0.5) + 0.0, axis=0, return_index=True)
    np.testing.assert_array_equal(find_first_occurrences(VoxelHashMap(0.5).insert_points(points)), np.sort(expected))


@given(st.integers(0, 1000), st.floats(0, 0.2))
def test_connected_components_match_scipy(seed, density):
    is_occupied = np.random.default_rng(seed).random((12, 12, 12)) < density
    expected_labels, _ = ndimage.label(is_occupied, np.ones((3, 3, 3)))
    points = (np.argwhere(is_occupied) - 5.5) * 0.1
    np.testing.assert_array_equal(label_connected_components(points, 0.1), expected_labels[is_occupied] - 1)


def test_aabb_contains_transformed_points_and_intersects_touching_boxes():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20, 3))
    pose = make_pose_from_twist(rng.normal(size=6))
    transformed = points @ pose[:3, :3].T + pose[:3, 3]

    box = compute_aabb(points, pose)

    np.testing.assert_allclose(box, [transformed.min(0), transformed.max(0)])
    offsets = np.array([[0.0, 0, 0], [0.9, -0.9, 0.9], [0, 1.1, 0], [0, 0, -1.1]])[:, None] * (box[1] - box[0])
    assert intersect_aabbs(box + offsets, box).tolist() == [True, True, False, False]
