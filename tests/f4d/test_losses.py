import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.f4d.heads.denoising import BACKGROUND_INDEX, make_denoising_queries
from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.detection import Detections, encode_boxes
from scene4d.f4d.heads.poses import PoseEstimates
from scene4d.f4d.losses.depth import compute_confidence_loss
from scene4d.f4d.losses.detection import compute_detection_losses, match_queries
from scene4d.f4d.losses.geometry import compute_geometry_losses
from scene4d.f4d.losses.occupancy import compute_lovasz_hinge
from scene4d.f4d.losses.weights import LossWeights
from scene4d.geometry.se3_torch import invert_pose, transform_points
from tests.support import models


def test_geometry_losses_are_zero_for_the_ground_truth_and_positive_for_a_wrong_scale():
    batch = models.make_batch(4)
    start_from_camera = invert_pose(batch.world_from_camera[:, :1, :1]) @ batch.world_from_camera
    camera_points = batch.dense_camera.compute_rays()[:, None] * batch.depth[..., None]
    points = transform_points(start_from_camera[..., None, None, :, :], camera_points)
    rig = invert_pose(batch.vehicle_from_camera[:, :1]) @ batch.vehicle_from_camera

    def compute_terms(scale):
        depth = (scale * batch.depth).clamp(min=1e-3)
        confidence = torch.ones_like(depth)
        estimates = PoseEstimates(rig[:, None], start_from_camera[:, None, None, :, 0].clone())
        estimates.start_from_moving[..., :3, 3] *= scale
        dense = DensePrediction(depth, confidence, scale * points, confidence)
        return compute_geometry_losses(dense, estimates, batch, LossWeights(log_depth=1))

    exact = compute_terms(1)
    doubled = compute_terms(2)

    assert set(exact) == {"depth", "log_depth", "points", "ego", "relative", "rig"}
    assert max(exact.values()) < 1e-5
    assert min(doubled["depth"], doubled["points"], doubled["relative"]) > 0.01
    assert doubled["log_depth"].item() == pytest.approx(np.log(2))
    mean_translation = start_from_camera[:, :, 0, :3, 3].abs().mean().item()
    assert doubled["ego"].item() == pytest.approx(10 * mean_translation / 40, rel=1e-3)


@given(st.integers(0, 1000))
def test_confidence_loss_equals_the_trimmed_equation(seed):
    rng = np.random.default_rng(seed)
    error = rng.exponential(size=400)
    confidence = 1 + rng.exponential(size=400)
    valid_mask = rng.random(400) < 0.7
    inlier_mask = valid_mask & (error <= np.quantile(error[valid_mask], 0.98))
    expected = (confidence * error - 0.2 * np.log(confidence))[inlier_mask].mean() + error[inlier_mask].mean()

    actual = compute_confidence_loss(*map(torch.from_numpy, (error, confidence, valid_mask)))

    assert actual.item() == pytest.approx(expected)


@given(st.integers(0, 1000))
def test_lovasz_hinge_equals_one_minus_iou_for_binary_errors(seed):
    target, predicted, is_labelled = torch.rand(3, 1, 60, generator=torch.Generator().manual_seed(seed)) < 0.6
    logits = torch.where(predicted == target, target * 2.0 - 1, 0)  # hinge errors of exactly 0 and 1
    iou = (predicted & target & is_labelled).sum() / ((predicted | target) & is_labelled).sum()

    actual = compute_lovasz_hinge(logits, target & is_labelled, is_labelled)

    assert actual.item() == pytest.approx(1 - iou.item(), abs=1e-6)


def test_matching_has_the_minimum_cost_of_all_assignments():
    boxes = models.make_batch().boxes[0, :1, :4]
    boxes.label[0, 1] = -1
    codes = encode_boxes(boxes)[:, None, [0, 0, 2, 2, 3, 3]] + torch.randn(1, 1, 6, 10, generator=torch.manual_seed(1))
    code_weights = torch.tensor([2, 2, 1, 1, 1, 1, 1, 1, 0, 0])
    costs = ((codes[0, 0, :, None] - encode_boxes(boxes)[0]).abs() * code_weights).sum(-1)
    best_queries = min(itertools.permutations(range(6), 3), key=lambda queries: costs[list(queries), [0, 2, 3]].sum())

    box_indices = match_queries(Detections(torch.zeros(1, 1, 6, 3), codes, codes[..., :0]), boxes, LossWeights())[0, 0]

    assert box_indices[list(best_queries)].tolist() == [0, 2, 3]
    assert (box_indices >= 0).sum() == 3


def test_unknown_velocities_and_unlabelled_timestamps_and_classes_give_no_gradient():
    batch = models.make_batch()
    batch.boxes.velocity[:] = torch.nan
    batch.boxes.label[:, 1] = -1
    batch.has_boxes[:, 1] = False
    batch.has_class = torch.tensor([[True, True, False]])
    outputs = Detections(*(torch.randn(1, 2, 1, 50, width, requires_grad=True) for width in (3, 10, 2)))

    sum(compute_detection_losses(outputs, None, batch, LossWeights()).values()).backward()

    assert outputs.codes.grad[..., :8].any() and not outputs.codes.grad[..., 8:].any()
    assert outputs.logits.grad[:, 0, ..., :2].all()
    assert not outputs.logits.grad[:, 1].any() and not outputs.logits.grad[..., 2].any()


@pytest.mark.parametrize("image_queries", [0, 10])
@torch.no_grad()
def test_denoising_queries_do_not_affect_the_object_queries(image_queries):
    model = models.make_model(["det"], image_queries=image_queries).train()
    batch = models.make_batch()
    query_count = 100 + image_queries

    with_denoising = model(batch).detections.codes
    without_denoising = model(batch.replace(boxes=None)).detections.codes

    assert with_denoising.shape[3] > without_denoising.shape[3] == query_count
    torch.testing.assert_close(with_denoising[:, :, :, :query_count], without_denoising, atol=1e-5, rtol=0)


def test_positive_denoising_queries_are_nearer_to_their_box_than_negative_ones():
    boxes = models.make_batch().boxes[0]

    queries = make_denoising_queries(boxes, 3)

    distances = (queries.points - boxes.centre.repeat(1, 2, 1)[:, None]).norm(dim=-1)
    assert distances[queries.box_index >= 0].max() < 2.55
    assert distances[queries.box_index == BACKGROUND_INDEX].min() > 2.49
