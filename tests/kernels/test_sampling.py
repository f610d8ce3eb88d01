import pytest
import torch

from scene4d.kernels import sample_cameras
from tests.support import equations
from tests.support.kernels import assert_close, compute_gradients, make_leaf_tensors, parametrize_backends


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "query_count", "point_count"),
    [((2, 3, 5, 7, 2, 32), 11, 3), ((1, 1, 1, 1, 1, 3), 1, 1), ((1, 2, 3, 2, 3, 5), 9, 2), ((1, 2, 3, 3, 2, 8), 0, 2)],
)
def test_values_and_gradients_match_the_equation(backend, device, dtype, shape, query_count, point_count):
    torch.manual_seed(0)
    sample_shape = (shape[0], query_count, shape[4], point_count)
    features = torch.randn(shape).to(dtype)
    camera_indices = torch.randint(-1, shape[1], sample_shape)
    positions = 2.4 * torch.rand(*sample_shape, 2) - 1.2  # some lie outside the image
    weights = torch.randn(sample_shape)
    inputs = make_leaf_tensors([features], device, dtype) + make_leaf_tensors([positions, weights], device)
    inputs_float64 = make_leaf_tensors(inputs, dtype=torch.float64)

    actual = sample_cameras(inputs[0], camera_indices.to(device), *inputs[1:], backend=backend)
    expected = equations.sample_features(inputs_float64[0], camera_indices, *inputs_float64[1:])

    tolerance = 1e-5 if dtype == torch.float32 else 1e-3
    assert_close([actual], [expected], tolerance)
    assert_close(compute_gradients([actual], inputs), compute_gradients([expected], inputs_float64), tolerance)
