import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from scene4d.io.depth_png import decode_depth, encode_depth


@given(st.floats(0.01, 255.9))
def test_round_trip_is_within_half_a_unit(depth):
    assert abs(float(decode_depth(encode_depth(np.array([depth])))[0]) - depth) <= 0.5 / 256


def test_unrepresentable_depth_becomes_zero_and_does_not_wrap():
    depth = np.array([1.0, 0, -1, 256, 300, np.inf, np.nan], np.float32)
    assert encode_depth(depth).tolist() == [256, 0, 0, 0, 0, 0, 0]
