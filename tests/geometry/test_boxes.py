import numpy as np
import torch
from nuscenes.utils.data_classes import Box
from nuscenes.utils.geometry_utils import points_in_box
from pyquaternion import Quaternion

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import make_pose, yaw_to_rotation


def make_box():
    one = torch.ones(1, dtype=torch.int64)
    return Boxes(
        centre=torch.tensor([[3.0, -1, 0.5]]),
        size=torch.tensor([[4.0, 2, 1.5]]),
        yaw=torch.tensor([0.7]),
        velocity=torch.tensor([[2.0, 1]]),
        label=one,
        attribute=one,
        track=one,
        score=torch.ones(1),
    )


def test_transformed_box_equals_the_devkit():
    expected = Box([3, -1, 0.5], [2, 4, 1.5], Quaternion(axis=[0, 0, 1], angle=0.7), velocity=(2, 1, 0))
    expected.rotate(Quaternion(axis=[0, 0, 1], angle=2.9))
    expected.translate(np.array([1, 2, 3]))

    actual = make_box().transform(make_pose(yaw_to_rotation(torch.tensor(2.9)), torch.tensor([1.0, 2, 3])))

    corner_distances = torch.cdist(actual.compute_corners()[0].double(), torch.from_numpy(expected.corners().T))
    assert corner_distances.amin(0).max() < 1e-5
    np.testing.assert_allclose(actual.velocity[0], expected.velocity[:2], atol=1e-6)
    points = actual.centre + torch.randn(500, 3, generator=torch.manual_seed(0))
    assert actual.contains(points)[:, 0].tolist() == points_in_box(expected, points.numpy().T).tolist()


def test_padding_contains_no_point():
    stacked = Boxes.stack([make_box(), Boxes.empty()])
    assert stacked.valid.tolist() == [[True], [False]]
    assert stacked.contains(stacked.centre).tolist() == [[[True]], [[False]]]
