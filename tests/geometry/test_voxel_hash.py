import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.geometry.voxel_hash import append_key_axis, compute_voxel_keys, pack_voxel_keys
from scene4d.utils.jit import jit

coordinates = st.integers(-2, 2) | st.integers(-(2**20), 2**20 - 1)


@jit
def pack_one_key(x, y, z):
    return append_key_axis(append_key_axis(append_key_axis(0, x), y), z)


@given(st.lists(st.tuples(coordinates, coordinates, coordinates), min_size=1, unique=True))
def test_keys_are_distinct_lexicographic_and_equal_in_numpy_torch_and_numba(voxels):
    voxels = sorted(voxels)

    keys = pack_voxel_keys(np.array(voxels))

    assert keys[0] >= 0
    assert (np.diff(keys) > 0).all()
    assert pack_voxel_keys(torch.tensor(voxels)).tolist() == keys.tolist()
    assert [pack_one_key(*voxel) for voxel in voxels] == keys.tolist()


def test_points_are_floored_and_distant_voxels_stay_distinct():
    utm_origin = np.array([500_000.0, 5_400_000.0, 0])
    offsets = np.array([[0.01, 0.01, 0.01], [0.09, 0.09, 0.09], [-0.01, 0.01, 0.01], [0.01, -0.01, 0.01]])
    for origin in (0, utm_origin):
        keys = compute_voxel_keys(origin + offsets, 0.1)
        assert keys[0] == keys[1]
        assert len(set(keys)) == 3


def test_too_many_bits_are_refused():
    with pytest.raises(ValueError, match="4 axes of bit_count=21"):
        pack_voxel_keys(np.zeros((1, 4), np.int64))
