import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from scene4d.freeocc.exports.esdf import compute_esdf
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.esdf import DistanceField, read_esdf, write_esdf
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN, Occupancy
from tests.support.rooms import create_mapper
from tests.support.shapes import FLOOR, make_orbit, render_frames


@settings(max_examples=60, deadline=None)
@given(st.tuples(*[st.integers(1, 14)] * 3), st.sampled_from([0, 0.01, 0.3, 0.9, 1]), st.integers(0, 1000))
def test_field_equals_the_nearest_neighbour_distances(shape, occupied_fraction, seed):
    probabilities = np.array([0.2, 0.8, 0]) * (1 - occupied_fraction) + np.array([0, 0, occupied_fraction])
    state = np.random.default_rng(seed).choice(np.uint8([UNKNOWN, FREE, OCCUPIED]), shape, p=probabilities)
    expected = np.full(shape, np.nan)
    for mask, targets, sign in ((state == FREE, state == OCCUPIED, 1), (state == OCCUPIED, state != OCCUPIED, -1)):
        expected[mask] = sign * 0.1 * (KDTree(np.argwhere(targets)).query(np.argwhere(mask))[0] - 0.5)

    field = compute_esdf(Occupancy(VoxelGrid((0, 0, 0), 0.1, shape), state, 0 * state, ()))

    assert field.distance.dtype == np.float32
    np.testing.assert_allclose(field.distance, expected, atol=1e-6)


def test_online_field_is_the_height_above_a_floor_within_one_voxel(tmp_path):
    with create_mapper(semantics=None, max_depth=3.0) as mapper:
        assert np.isnan(mapper.esdf().distance).all()
        for frame in render_frames([FLOOR], make_orbit(1.0, 1.5, (0, 0, 0), 4)):
            mapper.add(frame)
        write_esdf(tmp_path / "esdf.npz", mapper.esdf())
        field = read_esdf(tmp_path / "esdf.npz")
        assert field.grid == mapper.occupancy().grid
    points = np.random.default_rng(0).uniform((-0.2, -0.2, 0.1), (0.2, 0.2, 0.8), (200, 3))
    np.testing.assert_allclose(field.sample_distances(points), points[:, 2], atol=field.grid.voxel_size + 1e-6)


def test_sampling_is_linear_between_known_voxels_and_nan_elsewhere():
    distance = np.float32([1, 3, np.nan, np.inf]).reshape(4, 1, 1)
    points = np.full((7, 3), 0.5)
    points[:, 0] = [10.5, 10.75, 11.9, 12.1, 13.5, 9.9, np.nan]
    actual = DistanceField(VoxelGrid((10, 0, 0), 1.0, (4, 1, 1)), distance).sample_distances(points)
    np.testing.assert_allclose(actual, [1, 1.5, 3, np.nan, np.inf, np.nan, np.nan])
