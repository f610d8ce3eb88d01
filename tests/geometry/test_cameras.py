import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.geometry.cameras import Camera

DISTORTIONS = {
    "pinhole": [0, 0, 0, 0, 0],
    "radtan": [0.04, -0.33, 0.001, -0.002, 0.01],
    "ftheta": [0, -0.03, 0, 0.002, 0],  # with odd powers only, this is OpenCV's fisheye model
}
parametrize_lenses = pytest.mark.parametrize("lens", DISTORTIONS)


def make_camera(lens):
    intrinsics = torch.tensor([700, 710, 315.5, 242.0], dtype=torch.float64)
    return Camera(intrinsics, torch.tensor(DISTORTIONS[lens], dtype=torch.float64), 640, 480, lens)


@parametrize_lenses
def test_projection_equals_opencv(lens):
    camera = make_camera(lens)
    points = np.random.default_rng(0).uniform([-2, -1.5, 6], [2, 1.5, 9], (1, 50, 3))
    points[0, 0, :2] = 0  # on the optical axis
    arguments = (points, np.zeros(3), np.zeros(3), camera.compute_matrix().numpy())
    if lens == "ftheta":
        expected, _ = cv2.fisheye.projectPoints(*arguments, np.array([-0.03, 0.002, 0, 0]))
    else:
        expected, _ = cv2.projectPoints(*arguments, np.array(DISTORTIONS[lens], float))

    pixels, is_visible = camera.project(torch.from_numpy(points[0]))

    np.testing.assert_allclose(pixels, expected.reshape(-1, 2), atol=1e-6)
    assert is_visible.all()


@parametrize_lenses
@given(st.integers(1, 40), st.integers(1, 40))
def test_every_ray_projects_back_to_its_pixel(lens, width, height):
    camera = make_camera(lens).resize(width, height)
    pixels, is_visible = camera.project(3 * camera.compute_rays().flatten(0, 1))
    np.testing.assert_allclose(pixels, np.indices((height, width))[::-1].reshape(2, -1).T, atol=1e-6)
    assert is_visible.all()


@parametrize_lenses
def test_points_behind_or_far_outside_the_view_are_not_visible(lens):
    """The radial polynomial maps the third point, at 54 degrees, back into the image."""
    points = torch.tensor([[0, 0, -5], [0, 0, 0], [1.4, 0, 1], [50, 0, 1]]).double()
    assert not make_camera(lens).project(points)[1].any()


def test_resized_and_cropped_camera_matches_its_image():
    camera = make_camera("radtan")
    image = np.zeros((480, 640), np.float32)
    image[200:208, 400:408] = 1
    point = camera.unproject(torch.tensor([[403.5, 203.5]]).double())
    cropped_image = cv2.resize(image, (160, 60), interpolation=cv2.INTER_AREA)[10:, 30:]

    pixels, _ = camera.resize(160, 60).crop(30, 10, 130, 50).project(point)

    np.testing.assert_allclose(pixels[0], np.argwhere(cropped_image).mean(0)[::-1], atol=1e-6)
