import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as numpy_strategies

from scene4d.io.array_compression import compress_array, decompress_array


@given(
    numpy_strategies.arrays(
        numpy_strategies.floating_dtypes(endianness="<") | numpy_strategies.integer_dtypes(endianness="<"),
        numpy_strategies.array_shapes(max_dims=2),
    )
)
def test_round_trip_keeps_every_bit(array):
    is_image = array.ndim == 2 and array.dtype.kind == "i"
    actual = decompress_array(*compress_array(array, is_image))
    assert (actual.dtype, actual.shape, actual.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_damaged_frame_is_refused():
    frame, layout = compress_array(np.random.default_rng(0).random((100, 3)))
    frame = frame.copy()
    frame[100] ^= 1
    with pytest.raises(ValueError, match="decompress"):
        decompress_array(frame, layout)
