import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from scene4d.freeocc.slam.corners import detect_corners
from scene4d.freeocc.slam.frame_pyramid import sample_inverse_depth
from scene4d.freeocc.slam.patch_matching import match_patches
from scene4d.freeocc.slam.place_recognition import compute_vlad
from scene4d.freeocc.surfels import SurfelMap
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.io.indoor import Frame


def make_texture(height, width):
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(height, width)), (0, 0), 2)
    return (128 + 300 * noise).clip(0, 255).astype(np.uint8)


def test_corners_are_the_cell_maxima_of_a_score_computed_with_opencv():
    image = make_texture(132, 132)  # 20 x 20 cells of 6 pixels inside the margin
    image[:, 70:] = 100
    du = cv2.Sobel(image, cv2.CV_64F, 1, 0, scale=1 / 8)
    dv = cv2.Sobel(image, cv2.CV_64F, 0, 1, scale=1 / 8)
    uu, uv, vv = (cv2.GaussianBlur(product, (5, 5), 0) for product in (du * du, du * dv, dv * dv))
    scores = (uu * vv - uv * uv) / (uu + vv + 1e-3) + 0.02 * (uu + vv)
    cell_maxima = scores[6:-6, 6:-6].reshape(20, 6, 20, 6).max((1, 3))

    x, y = (detect_corners(image, 2.0) / 2).astype(int).T

    np.testing.assert_allclose(scores[y, x], cell_maxima[cell_maxima > 0.15], rtol=1e-4)
    assert 200 < len(x) < 400


@pytest.mark.parametrize("shape", [(1, 1), (2, 40), (40, 2), (15, 15)])
def test_tiny_image_has_no_corners(shape):
    assert detect_corners(make_texture(*shape), 1.0).shape == (0, 2)


def test_klt_recovers_rotation_and_subpixel_translation():
    source = make_texture(120, 160)
    intrinsics = np.array([100.0, 100, 80, 60])
    affine = cv2.getRotationMatrix2D((80, 60), -10, 1) + np.array([[0, 0, 0.7], [0, 0, -0.4]])
    target = cv2.warpAffine(source, affine, (160, 120), flags=cv2.INTER_CUBIC)
    pixels = np.random.default_rng(0).uniform([30, 30], [130, 90], (50, 2))
    points = np.column_stack([(pixels - intrinsics[2:]) / 100, np.ones((50, 2))])
    target_from_source = make_pose_from_twist(np.array([0, 0, 0, 0, 0, np.radians(10)]))

    matches, visible_count = match_patches(
        (source,) * 4, (target,) * 4, intrinsics, target_from_source, points, np.zeros(50), 0, 0
    )

    expected_pixels = pixels @ affine[:, :2].T + affine[:, 2]
    assert visible_count == 50
    assert np.median(np.linalg.norm(matches[:, :2] - expected_pixels, axis=1)) < 0.1


def test_sampled_inverse_depth_is_the_median_and_range_of_valid_pixels():
    rng = np.random.default_rng(0)
    depth = (rng.uniform(1, 3, (30, 40)) * (rng.random((30, 40)) < np.linspace(0, 1, 40))).astype(np.float32)
    frame = Frame(0, 0.0, np.zeros((30, 40, 3), np.uint8), Camera.pinhole(50, 50, 20, 15, 40, 30), depth)
    pixels = rng.integers(0, [40, 30], (200, 2))
    padded_depth = np.pad(depth, 2, "edge")

    measurements = sample_inverse_depth(frame, (pixels - [20, 15]) / 50)

    for (x, y), measurement in zip(pixels, measurements, strict=True):
        window = padded_depth[y : y + 5, x : x + 5]
        inverse_depths = 1 / np.sort(window[window > 0])
        expected_median = inverse_depths[len(inverse_depths) // 2] if len(inverse_depths) >= 8 else 0
        expected_range = np.ptp(inverse_depths) if len(inverse_depths) else 0
        np.testing.assert_allclose(measurement, [expected_median, expected_range], atol=1e-6)


def test_surfel_samples_lie_on_the_observed_plane():
    normal = np.array([0.36, -0.48, 0.8])
    y, x = np.indices((240, 320))
    depth = (2 / (normal[0] * (x - 160) / 300 + normal[1] * (y - 120) / 300 + normal[2])).astype(np.float32)
    intrinsics = np.array([300.0, 300, 160, 120])

    samples = SurfelMap.from_depth(depth, intrinsics).samples

    assert len(np.unique(samples, axis=0)) == 600
    np.testing.assert_allclose(samples[:, :3] @ normal, 2, atol=1e-3)
    np.testing.assert_allclose(samples[:, 3:] @ normal, 1, atol=1e-3)
    assert SurfelMap.from_depth(depth * (x < 20) * (y < 20), intrinsics) is None


def test_vlad_is_the_normalised_sum_of_residuals_to_the_nearest_words():
    words, descriptors = np.split(np.random.default_rng(0).random((100, 128), np.float32), [32])
    nearest_words = cdist(descriptors, words).argmin(1)
    residuals = np.zeros((32, 128))
    np.add.at(residuals, nearest_words, descriptors - words[nearest_words])
    expected = residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(min=1e-6)

    np.testing.assert_allclose(compute_vlad(descriptors, words), expected.ravel(), atol=1e-5)
