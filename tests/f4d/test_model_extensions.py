"""The architecture options that are not in the paper."""

import math

import pytest
import torch

from scene4d.f4d.backbone.motion import MOTION_FEATURES_PER_LEVEL, compute_motion_features
from scene4d.f4d.heads.depth_prior import compute_ground_inverse_depth
from scene4d.f4d.heads.image_detector import ImageDetections, ImageDetector, make_cell_centres
from scene4d.f4d.heads.pyramid import PyramidFeatures
from scene4d.f4d.losses.image_boxes import project_boxes
from scene4d.f4d.prediction import compute_ego_velocity
from scene4d.geometry.se3_torch import make_pose, yaw_to_rotation
from scene4d.io.driving import IMAGE_CLASSES
from scene4d.utils.errors import UserError
from tests.support import models


def test_every_parameter_gets_a_finite_gradient():
    module = models.make_module(models.make_model(["geo", "det", "occ"], **models.EXTENSIONS), "short", log_depth=1.0)

    module.balance(module.compute_losses(models.make_batch())).backward()

    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in module.parameters())
    assert module.model.detection.image_detector.regress_centre[1].weight.grad.any()


@pytest.mark.parametrize("time_embedding", [False, True])
@torch.no_grad()
def test_time_embedding_tells_earlier_frames_from_later_ones(time_embedding):
    """Swapping the frames before and after the middle one leaves the same set of images and intervals."""
    aggregator = models.make_model(["geo"], time_embedding=time_embedding).aggregator.eval()
    camera = models.make_batch().camera
    features = torch.randn(1, 4, 6, 2, 4, 64, generator=torch.manual_seed(0))
    motion = torch.zeros(1, 4, 6, 2, 2 * MOTION_FEATURES_PER_LEVEL)
    times = torch.arange(4.0)[None, :, None].expand(1, 4, 6)

    middle, swapped = (
        aggregator(features[:, order], motion, camera, times)[-1][:, 2] for order in ([0, 1, 2, 3], [0, 3, 2, 1])
    )

    assert ((middle - swapped).abs().max() > 1e-3) == time_embedding


def test_coarse_matching_level_finds_motion_beyond_the_fine_levels():
    texture = torch.nn.functional.interpolate(torch.rand(1, 3, 12, 48, generator=torch.manual_seed(0)), scale_factor=28)
    previous = (255 * texture).byte()
    images = torch.stack([previous, previous.roll(-280, -1)], 1)[:, :, None]

    features = compute_motion_features(images, 4)[0, 1, 0].view(12, 48, 4, -1)[4:8, 8:30]

    mean_x_displacement = 16 * 28 * features[..., 3, 33]  # level 3 has one pixel per 28
    torch.testing.assert_close(mean_x_displacement, torch.full_like(mean_x_displacement, 280), atol=1, rtol=0)


def test_ground_depth_equals_the_true_depth_of_road_pixels():
    window = models.make_batch(image_size=(56, 112))[0]
    is_road = (window.semantics[0] == IMAGE_CLASSES.index("road")) & (window.depth[0] > 0) & (window.depth[0] < 20)

    inverse_depth = compute_ground_inverse_depth(window.dense_camera, window.vehicle_from_camera)

    assert is_road.sum() > 500
    assert (inverse_depth * window.depth[0] - 1)[is_road].abs().median() < 0.02


@torch.no_grad()
def test_focal_parametrisation_scales_depth_with_the_focal_length():
    dense = models.make_model(["geo"], depth_parametrisation="focal").dense
    window = models.make_batch()[0]
    inputs = (list(torch.randn(4, 6, 1, 2, 128)), torch.randn(6, 2, 4, 64), window.images[0])
    zoomed = window.camera.replace(intrinsics=window.camera.intrinsics * torch.tensor([2, 2, 1, 1]))

    depth, zoomed_depth = (
        dense(*inputs, camera, window.vehicle_from_camera).depth for camera in (window.camera, zoomed)
    )

    torch.testing.assert_close(zoomed_depth, 2 * depth)


def test_proposal_from_a_true_projection_is_the_box_centre():
    batch = models.make_batch(1, lens="ftheta", image_size=(56, 112))
    _, centres, labels = project_boxes(batch)
    camera_index = (labels[0, :, 0] >= 0).nonzero()[-1].item()
    cell_count = len(make_cell_centres((56, 112), "cpu"))
    detections = ImageDetections(torch.full((1, 6, cell_count, 2), -9.0), None, torch.zeros(1, 6, cell_count, 3))
    x, y, depth = centres[0, camera_index, 0]
    detections.logits[0, camera_index, 11, 0] = 3
    detections.centres[0, camera_index, 11] = torch.stack([x, y, depth.log()])
    levels = [torch.zeros(1, 6, 56 // stride, 112 // stride, 8) for stride in (7, 14, 28)]

    points, _ = ImageDetector(8, 1, 3).make_proposals(
        detections, PyramidFeatures(levels, batch.camera, batch.vehicle_from_camera)
    )

    assert (batch.boxes.centre[0, 0] - points[0, 0]).norm(dim=-1).min() < 1e-3


def test_radial_heading_is_relative_to_the_line_of_sight():
    head = models.make_model(["det"], radial_heading=True).detection
    raw = torch.zeros(1, 1, 10)
    raw[..., 6:8] = torch.tensor([math.sin(0.3), math.cos(0.3)])

    codes = head._make_codes(raw, torch.tensor([[[10.0, 10.0, 0.0]]]))

    assert torch.atan2(codes[..., 6], codes[..., 7]).item() == pytest.approx(torch.pi / 4 + 0.3)


def test_ego_velocity_on_a_circle():
    times = torch.arange(3)[None] * 0.01
    yaw = 0.5 * times
    positions = 20 * torch.stack([yaw.sin(), 1 - yaw.cos(), 0 * yaw], -1)

    velocity = compute_ego_velocity(make_pose(yaw_to_rotation(yaw), positions), times)

    torch.testing.assert_close(velocity, torch.tensor([10, 0, 0.5]).expand(1, 3, 3), atol=0.03, rtol=0)


def test_ego_motion_without_the_geometry_task_is_refused():
    with pytest.raises(UserError, match="ego_motion"):
        models.make_model(["det"], ego_motion=True)
