import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from scene4d.kernels import resize_features
from tests.support.kernels import assert_close, compute_gradients, make_leaf_tensors, requires_interpreter


def assert_matches_interpolate(shape, size, device, dtype, tolerance):
    torch.manual_seed(0)
    inputs = make_leaf_tensors([torch.randn(shape)], device, dtype)
    inputs_float64 = make_leaf_tensors(inputs, device, torch.float64)

    actual = resize_features(inputs[0], size, backend="triton")
    expected = F.interpolate(inputs_float64[0], size, mode="bilinear", align_corners=True)

    assert actual.dtype == dtype
    assert_close([actual], [expected], tolerance)
    assert_close(compute_gradients([actual], inputs), compute_gradients([expected], inputs_float64), tolerance)


@requires_interpreter
@settings(max_examples=12)
@given(st.tuples(*[st.integers(1, 6)] * 2), st.tuples(*[st.integers(2, 9)] * 2))
def test_arbitrary_sizes_match_float64(source_size, target_size):
    assert_matches_interpolate((2, 3, *source_size), target_size, "cpu", torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source_size", "target_size"), [((19, 19), (37, 37)), ((148, 74), (296, 148)), ((296, 80), (518, 140))]
)
def test_decoder_sizes_match_float64_in_bfloat16(source_size, target_size):
    assert_matches_interpolate((2, 128, *source_size), target_size, "cuda", torch.bfloat16, 1e-2)
